//! The first answer: what a token costs, and what batching gained.

use brim_display::usd;
use brim_meter::{Basis, TokenKind, ratio};

use crate::answer::{Answer, Claim, Tone, share, time};
use crate::view::View;

/// A smaller gain is within the estimate's error.
const LEAST_GAIN: f64 = 1.05;

pub fn answer(view: &View) -> Answer {
    let cost = match view.tenant() {
        Some(_) => of_tenant(view),
        None => of_token(view),
    };
    let none = || {
        Claim::new(
            "No token yet",
            "",
            format!("None was served in {}.", view.period.in_words),
        )
    };
    Answer {
        id: "cost",
        question: "What does a token cost?",
        claims: cost.map_or_else(
            || vec![none()],
            |cost| [cost].into_iter().chain(gain(view)).collect(),
        ),
    }
}

fn price(view: &View) -> String {
    let an_hour = usd((1e6 * view.usd_a_month() / 720.0).round() / 1e6);
    match view.is_example_price() {
        true => format!(
            "at an example price of {an_hour} an hour (set cost.usd_per_hour in the config)"
        ),
        false => format!("at {an_hour} an hour"),
    }
}

fn of_token(view: &View) -> Option<Claim> {
    let cost = |kind, basis| {
        view.whole()
            .time
            .usd_per_million(kind, basis)
            .filter(|_| has(view, kind))
    };
    let kind = match has(view, TokenKind::Output) {
        true => TokenKind::Output,
        false => TokenKind::Prompt,
    };
    let name = kind.in_words();
    let prompt = cost(TokenKind::Prompt, Basis::AllIn).filter(|_| kind == TokenKind::Output);
    let prompt =
        prompt.map(|cost| format!(" A million uncached prompt tokens cost {}.", usd(cost)));
    let history = &view.history;
    let stopped =
        ratio(history.unobserved_usd, history.whole.time.own_usd()).filter(|part| *part >= 0.05);
    let stopped =
        stopped.map(|part| format!(", and {} of it is for time when no server ran", share(part)));
    let detail = format!(
        "That includes idle time, {}{}. While busy it is {}.{}",
        price(view),
        stopped.unwrap_or_default(),
        usd(cost(kind, Basis::Busy)?),
        prompt.unwrap_or_default()
    );
    let caption = format!("for a million {name} tokens");
    Some(Claim::new(usd(cost(kind, Basis::AllIn)?), caption, detail))
}

/// A prompt's step gives one output token, which has no time of its own.
fn has(view: &View, kind: TokenKind) -> bool {
    *{ view.whole().time }.of_kind(kind)[1] > 0.0
}

/// The books don't split a tenant's cost between prompt and output.
fn of_tenant(view: &View) -> Option<Claim> {
    let sums = &view.whole().sums;
    let per_million =
        |amount: f64| ratio(1e6 * amount, sums.prompt_tokens + sums.completion_tokens);
    let charge = per_million(sums.charge).filter(|charge| *charge > 0.0);
    let charge =
        charge.map(|charge| format!(" The price list charges it {} a million.", usd(charge)));
    let detail = format!(
        "That is this tenant's own time, {}. Unlike the server's figure, it has no idle time.{}",
        price(view),
        charge.unwrap_or_default()
    );
    Some(Claim::new(
        usd(per_million(sums.cost)?),
        "for a million tokens, prompt and output alike",
        detail,
    ))
}

/// The same work is on both sides, and idle time is on neither.
fn gain(view: &View) -> Option<Claim> {
    let (t, sums) = (&view.whole().time, &view.whole().sums);
    let [batched, alone, full] = match view.tenant() {
        Some(_) => [
            sums.device_seconds,
            sums.serial_seconds,
            sums.full_batch_seconds,
        ],
        None => [
            t.prompt_seconds + t.output_seconds,
            t.prompt_serial_seconds + t.output_serial_seconds,
            t.prompt_full_batch_seconds + t.output_full_batch_seconds,
        ],
    };
    let (gain, caption) = (ratio(alone, batched)?, "gain from batching (estimate)");
    if gain >= LEAST_GAIN {
        let (batched, alone) = (time(1e3 * batched), time(1e3 * alone));
        let detail = format!(
            "The work took {batched} on the hardware. One request at a time, it would take {alone}."
        );
        return Some(Claim::new(format!("{gain:.1}×"), caption, detail).toned(Tone::Good));
    }
    let cause = match view.list(|model| model.terms.policy) == "serial" {
        true => "The serial policy runs one request at a time.",
        false => "Requests seldom shared a step.",
    };
    let possible = ratio(alone, full).filter(|&most| most >= LEAST_GAIN);
    let possible = possible.map(|most| format!(" Full batches would gain {most:.1}×."));
    Some(Claim::new(
        format!("{gain:.1}×"),
        caption,
        format!("{cause}{}", possible.unwrap_or_default()),
    ))
}
