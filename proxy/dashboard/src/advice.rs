//! The third answer: what to change next. Failures come first, then missed targets, then money.

use brim_display::usd;
use brim_ledger::{Ending, Outcomes};
use brim_meter::{Diagnosis, OVERSIZED, Remedy, TimeSource, Totals, ratio};

use crate::answer::{Answer, Claim, Tone, share, time};
use crate::targets::{GOOD, servers_shortfall};
use crate::view::View;

/// A setting is blamed for missed targets if it wastes this share of busy time.
const BLAME: f64 = 0.1;
/// With steps at least this full, it is other requests that make an answer late.
const CROWDED: f64 = 0.5;
/// With this much of its capacity used, a device needs the rest for bursts.
const WELL_USED: f64 = 0.7;

pub fn answer(view: &View) -> Answer {
    let (outcomes, running) = (view.outcomes_of_all_tenants(), view.while_running());
    let failed = ratio(outcomes.count(&[Ending::Failed]), outcomes.total());
    let (change, part, detail) = if let Some(lost) = view.share_that_is_down() {
        let how = "brim keeps trying, and the server's log says why it fails.";
        let detail = "That much is paid for devices that serve nothing.".into();
        (
            Claim::new("Bring the engine back", "", how).toned(Tone::Bad),
            lost,
            detail,
        )
    } else if let Some(failed) = failed.filter(|failed| 1.0 - failed < GOOD) {
        let how = "The server's log has the cause of each.";
        let detail = format!("{} of requests failed.", share(failed));
        (
            Claim::new("Find why requests fail", "", how).toned(Tone::Bad),
            failed,
            detail,
        )
    } else if let Some(short) = servers_shortfall(view) {
        let (late, bill) = (share(short), usd(view.usd_a_month()));
        let detail = format!(
            "{late} of requests are late or turned away. That is their share of the {bill} that the hardware costs."
        );
        (
            for_targets(view, &running, &outcomes).toned(Tone::Bad),
            short,
            detail,
        )
    } else if let Some(remedy) = (Diagnosis::of(&running).remedies.iter())
        .find(|remedy| remedy.cause != "traffic" || running.capacity_used() < WELL_USED)
    {
        let detail = format!(
            "About {} of the hardware's cost goes on {}.",
            share(remedy.share),
            loss(view, remedy)
        );
        (change(view, &running, remedy), remedy.share, detail)
    } else {
        let used = share(running.capacity_used());
        let detail = format!(
            "The traffic uses {used} of what the hardware can serve. No change would save over 5% of the bill and leave room for bursts."
        );
        return card(
            view,
            vec![Claim::new("Nothing", "", detail).toned(Tone::Good)],
        );
    };
    card(view, vec![change, stake(view, part, &detail)])
}

fn card(view: &View, claims: Vec<Claim>) -> Answer {
    Answer {
        id: "advice",
        question: match view.tenant() {
            Some(_) => "What should change next, for the whole server?",
            None => "What should change next?",
        },
        claims,
    }
}

fn stake(view: &View, share: f64, detail: &str) -> Claim {
    let price = if view.is_example_price() {
        ", at the example price"
    } else {
        ""
    };
    let basis = time(1e3 * view.recorded_seconds());
    let detail = format!("{detail} An estimate from {basis} of data{price}.");
    Claim::new(usd(share * view.usd_a_month()), "a month at stake", detail)
}

fn is_serial(view: &View) -> bool {
    view.models().any(|model| model.terms.policy == "serial")
}

fn loss(view: &View, remedy: &Remedy) -> &'static str {
    match remedy.cause {
        "traffic" => "capacity that nothing uses",
        "batch_limit" if is_serial(view) => "the serial policy",
        _ => remedy.loss,
    }
}

fn change(view: &View, running: &Totals, remedy: &Remedy) -> Claim {
    let is_upstream = running.time_source() == TimeSource::Estimated;
    let (headline, how) = match remedy.cause {
        "traffic" => {
            let used = running.capacity_used();
            let smaller = if used < OVERSIZED {
                ", or move to smaller hardware"
            } else {
                ""
            };
            let detail = format!(
                "The traffic uses {} of what the hardware can serve. Send more traffic, or work that can wait (brim batch){smaller}.",
                share(used)
            );
            return Claim::new("Fill the spare capacity", "", detail);
        }
        "host" => (
            "Free the host's cores",
            "The device waits for its host. Give brim cores that nothing else uses.",
        ),
        "batch_limit" if is_serial(view) => (
            "Turn batching on",
            "Requests wait in line. Set batching.policy to \"adaptive\".",
        ),
        "batch_limit" if is_upstream => (
            "Allow larger batches",
            "Requests wait for a slot. Raise the upstream's limit on requests at once, and batching.max_sequences.",
        ),
        "kv_pool" if is_upstream => (
            "Enlarge the KV pool",
            "Requests wait for cache memory. Give the upstream more, in its own settings.",
        ),
        "precision" if is_upstream => (
            "Try a lower precision",
            "Steps mostly wait for memory. Give the upstream a quantised model.",
        ),
        "batch_limit" => (
            "Allow larger batches",
            "Requests wait for room in a step. Raise batching.max_sequences and batching.max_step_tokens.",
        ),
        "kv_pool" => (
            "Enlarge the KV pool",
            "Requests wait for cache memory, or are computed twice. Raise engine.kv_cache_mib.",
        ),
        "targets" => (
            "Loosen the TPOT target",
            "It keeps batches small. Raise targets.tpot_ms if users can take slower tokens.",
        ),
        _ => (
            "Try a lower precision",
            "Steps mostly wait for memory. brim compare --int8 shows the gain and the loss of quality.",
        ),
    };
    Claim::new(headline, "", how)
}

/// More traffic is never the advice here, however idle the rest of the period was.
fn for_targets(view: &View, t: &Totals, outcomes: &Outcomes) -> Claim {
    let remedies =
        Diagnosis::over(t, BLAME * t.per_second(t.busy_seconds + t.stalled_seconds)).remedies;
    if let Some(remedy) =
        (remedies.iter()).find(|one| ["host", "batch_limit", "kv_pool"].contains(&one.cause))
    {
        return change(view, t, remedy);
    }
    let fullness = ratio(
        t.prompt_full_batch_seconds + t.output_full_batch_seconds,
        t.busy_seconds,
    );
    let is_crowded = outcomes.count(&[Ending::Overloaded, Ending::GaveUp]) > 0.0
        || (t.mean_batch() >= Some(2.0) && fullness >= Some(CROWDED));
    match is_crowded {
        true => Claim::new(
            "Add capacity",
            "",
            "More arrives than the hardware can serve in time. Add a replica (brim plan says how many), run work that can wait with brim batch, or loosen the targets.",
        ),
        false => Claim::new(
            "Loosen the targets",
            "",
            "Answers are late even in small batches. Raise targets.ttft_ms or targets.tpot_ms, or move to a faster device or a lower precision.",
        ),
    }
}
