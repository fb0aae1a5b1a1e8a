//! The period's history, point by point.

use anyhow::Result;
use brim_display::{Chart, Drawing};
use brim_ledger::{Activity, Outcomes};
use brim_meter::{Basis, Histogram, TokenKind, ratio};

use crate::view::View;

/// A point's height, from its activity and its recorded seconds.
type Height<'a> = &'a dyn Fn(&Activity, f64) -> Option<f64>;

/// With less time in the point that is still filling, a rate is mostly noise.
const LEAST_SECONDS: f64 = 2.0;

pub fn history(view: &View) -> Result<Vec<Drawing>> {
    let is_tenant = view.tenant().is_some();
    let has_output = view.whole().sums.completion_tokens + view.whole().time.output_seconds > 0.0;
    let kind = match has_output {
        true => TokenKind::Output,
        false => TokenKind::Prompt,
    };
    let name = kind.in_words();
    let cost = match is_tenant {
        true => draw(
            view,
            [
                &view.priced("Cost of its requests"),
                "Their device time, booked as each ends.",
            ],
            ("dollars an hour", None),
            &[("", &|point, seconds| {
                ratio(3600.0 * point.sums.cost, seconds)
            })],
        ),
        false => draw(
            view,
            [
                &view.priced(&format!("A million {name} tokens")),
                "All-in adds idle time, so it rises when traffic falls.",
            ],
            ("dollars", None),
            &[
                ("all-in", &|point, _| {
                    point.time.usd_per_million(kind, Basis::AllIn)
                }),
                ("while busy", &|point, _| {
                    point.time.usd_per_million(kind, Basis::Busy)
                }),
            ],
        ),
    };
    let gain = |point: &Activity, _| match is_tenant {
        true => ratio(point.sums.serial_seconds, point.sums.device_seconds),
        false => point.time.batching_gain(),
    };
    let tokens = |point: &Activity, seconds| {
        let (sums, t) = (&point.sums, &point.time);
        let both = match is_tenant {
            true => [
                sums.prompt_tokens - sums.cached_tokens,
                sums.completion_tokens,
            ],
            false => [t.prompt_tokens, t.output_tokens],
        };
        ratio(both[kind as usize].max(0.0), seconds)
    };
    let latency = |words, target, times: fn(&Outcomes) -> &Histogram| {
        let at = |percent| move |point: &Activity, _| times(&point.outcomes).percentile(percent);
        draw(
            view,
            words,
            ("ms", target),
            &[
                ("half are within", &at(50)),
                ("9 in 10 are within", &at(90)),
            ],
        )
    };
    let charts = [
        cost,
        draw(
            view,
            [
                "Throughput",
                &format!("The {name} tokens that were served."),
            ],
            ("tokens a second", None),
            &[("", &tokens)],
        ),
        draw(
            view,
            [
                "Gain from batching (estimate)",
                "Against serving one request at a time.",
            ],
            ("times", None),
            &[("", &gain)],
        ),
        latency(
            [
                "Time to the first token (TTFT)",
                "From a request's arrival. Flex is left out.",
            ],
            view.target(|targets| targets.ttft),
            |outcomes| &outcomes.ttft,
        ),
        latency(
            [
                "Time between tokens (TPOT)",
                "Each answer's mean. Flex is left out.",
            ],
            view.target(|targets| targets.tpot),
            |outcomes| &outcomes.tpot,
        ),
        draw(
            view,
            [
                "Batch size",
                "The mean number of requests in a step, of all tenants.",
            ],
            ("requests", None),
            &[("", &|point, _| point.time.mean_batch())],
        ),
    ];
    charts.into_iter().filter_map(Result::transpose).collect()
}

fn draw(
    view: &View,
    [title, note]: [&str; 2],
    (y_label, target): (&'static str, Option<f64>),
    lines: &[(&str, Height)],
) -> Result<Option<Drawing>> {
    let (history, (x_label, unit)) = (&view.history, view.period.axis);
    let line = |height: Height| {
        let points = history.points.iter().enumerate().map(|(index, point)| {
            let steps_ago = (history.points.len() - 1 - index) as f64;
            let seconds = history.recorded_seconds(index);
            let is_early = steps_ago == 0.0 && seconds < LEAST_SECONDS;
            let height = height(point, if is_early { 0.0 } else { seconds });
            (
                -steps_ago * history.step_ms as f64 / 1e3 / unit,
                height.unwrap_or(f64::NAN),
            )
        });
        points.collect()
    };
    let chart = Chart {
        x_label,
        y_label,
        lines: lines.iter().map(|(_, height)| line(height)).collect(),
        target,
        dots: false,
    };
    Ok(chart.draw(title)?.map(|mut drawing| {
        drawing.note = note.into();
        let names = lines.iter().map(|(name, _)| name.to_string());
        drawing.legend = names.filter(|name| !name.is_empty()).collect();
        drawing
    }))
}
