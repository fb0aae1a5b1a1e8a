//! Where the money and the device's time go.

use anyhow::Result;
use brim_accounting::ModelStatus;
use brim_display::{Bar, Bars, Drawing, WHOLE_BILL, count, number, percent, usd};
use brim_meter::{Basis, Diagnosis, JOULES_A_KWH, TokenKind, Totals, ratio};
use brim_step::{Ceilings, Counter};

use crate::answer::Figure;
use crate::targets::ENDINGS;
use crate::view::View;

/// Sums of floats may pass a peak that they equal.
const ROUNDING: f64 = 1.0 + 1e-6;

pub fn panels(view: &View) -> Vec<Bars> {
    let mut panels = Vec::from_iter(
        TokenKind::ALL
            .into_iter()
            .rev()
            .filter_map(|kind| costs(view, kind)),
    );
    panels.extend([waterfall(view), endings(view), limits(view)]);
    panels
}

/// Idle time is in none of the bars, so that they compare.
fn costs(view: &View, kind: TokenKind) -> Option<Bars> {
    let cost = |basis| view.whole().time.usd_per_million(kind, basis);
    let all_in = cost(Basis::AllIn).filter(|cost| *cost > 0.0)?;
    let bases = [Basis::Serial, Basis::Busy, Basis::FullBatch];
    let bars = bases.map(|basis| {
        Bar::new(
            basis.in_words(),
            cost(basis),
            usd,
            2 * usize::from(basis == Basis::Busy),
        )
    });
    let name = kind.in_words();
    let note = format!(
        "The bars leave out idle time. With it, the all-in cost is {}.",
        usd(all_in)
    );
    Some(Bars::new(view.priced(&format!("A million {name} tokens")), 0.0, bars).noted(note))
}

fn waterfall(view: &View) -> Bars {
    let parts = Diagnosis::of(&view.whole().time)
        .waterfall
        .into_iter()
        .map(|part| {
            let colour = if part.part == "useful_flops" { 2 } else { 1 };
            Bar::new(part.in_words, Some(part.share), percent, colour)
        });
    Bars::waterfall("Where the money goes (estimate)", parts)
        .noted("Shares of the whole bill. All but the last are losses, which Terms explains.")
}

fn endings(view: &View) -> Bars {
    let (outcomes, requests) = (&view.whole().outcomes, view.whole().sums.requests);
    let counts = (ENDINGS
        .iter()
        .map(|&(ending, words)| (outcomes.count(&[ending]), words)))
    .chain([(requests - outcomes.total(), "not recorded")]);
    let bars = counts
        .filter(|(number, _)| *number > 0.0)
        .map(|(number, words)| {
            Bar::new(
                words[..1].to_uppercase() + &words[1..],
                Some(number),
                count,
                0,
            )
        });
    Bars::new("How requests ended", requests, bars)
}

fn limits(view: &View) -> Bars {
    let mut limits: Vec<(&str, f64)> = Vec::new();
    for &(name, steps) in view.models().flat_map(|model| &model.limits) {
        match limits.iter_mut().find(|(other, _)| *other == name) {
            Some((_, sum)) => *sum += steps,
            None => limits.push((name, steps)),
        }
    }
    let all = limits.iter().map(|(_, steps)| steps).sum();
    let seen = limits.into_iter().filter(|(_, steps)| *steps > 0.0);
    let bars = seen.map(|(name, steps)| Bar::new(name, ratio(steps, all), percent, 4));
    Bars::new("What limits the batch", 1.0, bars)
        .noted("Why steps took no more work, in the last 5 minutes.")
}

/// The model, if there is only one, with its device's peaks.
fn only_model(view: &View) -> Option<(&ModelStatus, Ceilings, &str)> {
    let mut models = view.models();
    let model = models.next().filter(|_| models.next().is_none())?;
    let (peaks, source) = model.deployment.peaks?;
    (model.time.has_flops() && model.time.flops > 0.0).then_some((model, peaks, source))
}

pub fn figures(view: &View) -> Vec<Figure> {
    let t = &view.whole().time;
    let mut figures = vec![
        Figure::new(
            "Busy",
            t.busy_share(),
            percent,
            "The time when a step was running. One request is enough to keep it busy.",
        ),
        Figure::new(
            "Capacity used",
            t.capacity_used(),
            percent,
            match t.capacity_used() > 1.0 {
                true => {
                    "In batches that meet the TPOT target, this work would need more than all of the time (estimate)."
                }
                false => {
                    "The time that this work would need in full batches (estimate). The rest is headroom."
                }
            },
        ),
        Figure::new(
            "Energy",
            t.joules() / JOULES_A_KWH,
            |kwh| format!("{} kWh", number(kwh)),
            format!("The devices' own ({}).", t.energy_source().name()),
        ),
    ];
    if let Some(cost) = ratio(1e6 * t.own_usd(), t.output_tokens) {
        let meaning = view.priced(
            "With prompts and idle time, as in brim load. The tokens of running requests count too",
        ) + ".";
        figures.push(Figure::new(WHOLE_BILL, cost, usd, meaning));
    }
    if let Some((ModelStatus { time, .. }, peaks, _)) = only_model(view) {
        let of_peaks = [
            (
                "MFU",
                time.mfu(&peaks),
                "Useful arithmetic as a share of the device's peak, in the last 5 minutes.",
            ),
            (
                "MBU",
                time.mbu(&peaks),
                "Memory traffic as a share of the device's peak, in the last 5 minutes.",
            ),
        ];
        let possible = of_peaks.into_iter().filter(|figure| figure.1 <= ROUNDING);
        figures.extend(
            possible.map(|(name, share, meaning)| Figure::new(name, share, percent, meaning)),
        );
    }
    let occupancy = view
        .models()
        .filter_map(|model| model.counters[Counter::SmOccupancy as usize]);
    if let Some(highest) = occupancy.map(|reading| reading.value).reduce(f64::max) {
        let meaning = "How full the fullest GPU's multiprocessors are now.";
        figures.push(Figure::new("SM occupancy", highest, percent, meaning));
    }
    figures
}

pub fn roofline(view: &View) -> Result<Option<Drawing>> {
    let Some((ModelStatus { time: t, .. }, peaks, source)) = only_model(view) else {
        return Ok(None);
    };
    let (dots, beyond): (Vec<_>, Vec<_>) =
        kinds_of_step(t).partition(|&(_, [flops, bytes, seconds])| {
            flops / peaks.flops_per_second <= seconds * ROUNDING
                && bytes / peaks.bytes_per_second <= seconds * ROUNDING
        });
    if dots.is_empty() {
        return Ok(None);
    }
    let dots = dots
        .into_iter()
        .map(|(name, [flops, bytes, seconds])| (name, flops / bytes, flops / seconds));
    let mut drawing = brim_display::roofline(
        peaks.flops_per_second,
        peaks.bytes_per_second,
        &Vec::from_iter(dots),
    )?;
    drawing.title = "Steps on the roofline".into();
    let source = if source == "probe" {
        "as measured"
    } else {
        "as rated"
    };
    drawing.note = format!(
        "The line is the most that the device can do, {source}. The dots are the last 5 minutes."
    );
    for (name, _) in beyond {
        drawing.note += &format!(
            " The {name} steps seem faster than that, so check the device's name and the model's shape."
        );
    }
    Ok(Some(drawing))
}

/// Each with its FLOPs, bytes and seconds.
fn kinds_of_step(t: &Totals) -> impl Iterator<Item = (&'static str, [f64; 3])> {
    let both = [t.flops, t.bytes, t.prompt_seconds + t.output_seconds];
    let prefill = [t.prefill_flops, t.prefill_bytes, t.prefill_seconds];
    let decode = std::array::from_fn(|index| both[index] - prefill[index]);
    let kinds = [("decode (output)", decode), ("prefill (prompts)", prefill)];
    // With no decode steps, the difference is what rounding leaves.
    (kinds.into_iter())
        .filter(move |(_, amounts)| amounts.iter().zip(both).all(|(own, all)| *own > 1e-6 * all))
}
