//! The second answer: whether the latency targets are met. Misses, refusals and errors stay apart.

use brim_display::count;
use brim_ledger::{Ending, Outcomes};
use brim_meter::ratio;

use crate::answer::{Answer, Claim, Tone, requests, share, time};
use crate::view::View;

/// The attainment that defines goodput.
pub const GOOD: f64 = 0.9;

/// Each way to end, in words.
pub const ENDINGS: [(Ending, &str); 11] = [
    (Ending::Met, "on target"),
    (Ending::Missed, "missed a target"),
    (Ending::Flex, "answered as flex"),
    (Ending::Overloaded, "turned away by overload"),
    (Ending::GaveUp, "left by the caller once late"),
    (Ending::FlexTurnedAway, "flex with no room"),
    (Ending::OverQuota, "refused by a quota or budget"),
    (Ending::Refused, "refused for another cause"),
    (Ending::Failed, "failed"),
    (Ending::Invalid, "not valid"),
    (Ending::Abandoned, "left by the caller"),
];

/// Of the answers that have targets.
pub fn on_target(outcomes: &Outcomes) -> Option<f64> {
    ratio(
        outcomes.count(&[Ending::Met]),
        outcomes.count(&[Ending::Met, Ending::Missed]),
    )
}

/// Requests that still wait, and will miss. The scheduler serves the others first, so a queue can grow for a
/// long while with nearly every answer on target.
fn late(view: &View) -> f64 {
    let late = view.models().map(|model| model.scheduler.late as f64);
    late.filter(|_| view.period.span.is_none()).sum()
}

/// The queue is not counted by tenant.
fn late_in_filter(view: &View) -> f64 {
    view.tenant().map_or_else(|| late(view), |_| 0.0)
}

/// The share that is late or was turned away, if that is too many. A tenant's own limits are no fault of the server's.
pub fn shortfall(view: &View) -> Option<f64> {
    shortfall_of(&view.whole().outcomes, late_in_filter(view))
}

/// The same for all tenants together.
pub fn servers_shortfall(view: &View) -> Option<f64> {
    shortfall_of(&view.outcomes_of_all_tenants(), late(view))
}

fn shortfall_of(outcomes: &Outcomes, late: f64) -> Option<f64> {
    let short = outcomes.count(&[Ending::Missed, Ending::Overloaded, Ending::GaveUp]) + late;
    ratio(short, short + outcomes.count(&[Ending::Met])).filter(|share| 1.0 - share < GOOD - 1e-9)
}

pub fn answer(view: &View) -> Answer {
    let (outcomes, late) = (&view.whole().outcomes, late_in_filter(view));
    // Late requests are misses whether or not their answers have come.
    let judged = outcomes.count(&[Ending::Met, Ending::Missed, Ending::GaveUp]) + late;
    let answers = match ratio(outcomes.count(&[Ending::Met]), judged) {
        Some(met) => {
            let tone = match shortfall(view) {
                _ if met < GOOD => Tone::Bad,
                Some(_) => Tone::Plain,
                None => Tone::Good,
            };
            Claim::new(share(met), "met both latency targets", latency(view)).toned(tone)
        }
        None if outcomes.count(&[Ending::Flex]) > 0.0 => Claim::new(
            "No targets",
            "",
            "Every answer was flex, which waits for spare capacity.",
        ),
        None if outcomes.total() < view.whole().sums.requests => Claim::new(
            "Not recorded",
            "",
            "The ledger has only totals for these requests.",
        ),
        None => Claim::new(
            "No answer yet",
            "",
            format!("None ended in {}.", view.period.in_words),
        ),
    };
    let waiting = (late > 0.0 && shortfall(view).is_some()).then(|| {
        Claim::new(count(late), "of the late ones still wait in the queue", "").toned(Tone::Bad)
    });
    Answer {
        id: "targets",
        question: "Are the targets met?",
        claims: [answers]
            .into_iter()
            .chain(waiting)
            .chain(unanswered(outcomes))
            .collect(),
    }
}

fn latency(view: &View) -> String {
    let outcomes = &view.whole().outcomes;
    let against = |ms: Option<f64>, target: Option<f64>| {
        let target = target.map(|ms| format!(" (target {})", time(ms)));
        Some(format!("{}{}", time(ms?), target.unwrap_or_default()))
    };
    let ttft = against(
        outcomes.ttft.percentile(90),
        view.target(|targets| targets.ttft),
    );
    let tpot = against(
        outcomes.tpot.percentile(90),
        view.target(|targets| targets.tpot),
    );
    let tpot = tpot.map(|tpot| format!(", and then one every {tpot}"));
    let sentence = |ttft| {
        format!(
            "9 in 10 answers got their first token within about {ttft}{}.",
            tpot.unwrap_or_default()
        )
    };
    ttft.map(sentence).unwrap_or_default()
}

fn unanswered(outcomes: &Outcomes) -> Option<Claim> {
    let counts = ENDINGS[3..]
        .iter()
        .map(|&(ending, words)| (outcomes.count(&[ending]), words));
    let counts = Vec::from_iter(counts.filter(|(count, _)| *count > 0.0));
    let all: f64 = counts.iter().map(|(count, _)| count).sum();
    let causes = counts
        .iter()
        .map(|&(number, words)| format!("{} {words}", count(number)));
    let ours =
        outcomes.count(&[Ending::Overloaded, Ending::GaveUp, Ending::Failed]) / outcomes.total();
    let caption = format!("of {} got no whole answer", requests(outcomes.total()));
    let claim = Claim::new(count(all), caption, Vec::from_iter(causes).join(", ") + ".");
    (all > 0.0).then(|| {
        claim.toned(if ours > 1.0 - GOOD {
            Tone::Bad
        } else {
            Tone::Plain
        })
    })
}
