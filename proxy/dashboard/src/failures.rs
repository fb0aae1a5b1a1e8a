//! The banners above the answers: one for each failure that the metrics know.

use std::time::Duration;

use brim_accounting::ModelStatus;
use brim_display::{count, usd};
use brim_ledger::Ending;
use brim_step::Counter;
use serde::Serialize;

use crate::answer::{requests, share, time};
use crate::view::View;

/// How long an engine's return is worth a banner.
const RESTART_IS_NEWS: Duration = Duration::from_secs(15 * 60);
/// With less of a budget left, it is worth a banner.
const LOW_BUDGET: f64 = 0.1;
/// More than this would push the answers off the screen.
const BUDGETS_NAMED: usize = 3;

#[derive(PartialEq, Serialize)]
pub struct Banner {
    /// If not, it is only a warning.
    is_failure: bool,
    text: String,
}

/// A config's error may quote the file, so only `is_trusted` readers get it.
pub fn banners(view: &View, is_trusted: bool) -> Vec<Banner> {
    let status = &view.status;
    let failed = view.whole().outcomes.count(&[Ending::Failed]);
    let failures = (status.models.iter().filter_map(|model| lost_engine(view, model)))
        .chain(status.rejected_config.as_ref().map(|cause| {
            let cause = if is_trusted { cause } else { "The server's log says why" };
            format!("The config file was rejected, so the old one is still in use. {cause}.")
        }))
        .chain(status.unwritten_requests.map(|unwritten| {
            format!(
                "The ledger can't be written, and lacks {} so far. A stop would lose them. The server's log says why.",
                requests(unwritten)
            )
        }))
        .chain((failed > 0.0).then(|| {
            format!("{} failed in {}. The server's log says why.", requests(failed), view.period.in_words)
        }));
    let warnings = (view.problem.clone().into_iter())
        .chain(budgets(view))
        .chain(status.models.iter().flat_map(model_warnings))
        .chain((status.wrong_keys > 0.0).then(|| {
            format!("{} had no valid key in the last 5 minutes.", requests(status.wrong_keys))
        }))
        .chain((status.log_lines_dropped > 0).then(|| {
            let dropped = count(status.log_lines_dropped as f64);
            format!("The log has dropped {dropped} lines since start-up, because nothing was reading it.")
        }));
    let mut banners = Vec::new();
    for (is_failure, text) in
        (failures.map(|text| (true, text))).chain(warnings.map(|text| (false, text)))
    {
        let banner = Banner { is_failure, text };
        // Models that share a device have the same warnings.
        if !banners.contains(&banner) {
            banners.push(banner);
        }
    }
    banners
}

fn named(model: &ModelStatus) -> String {
    let deployment = &model.deployment;
    match &deployment.place {
        Some(place) => format!("{} on {place}", deployment.model),
        None => deployment.model.clone(),
    }
}

fn lost_engine(view: &View, model: &ModelStatus) -> Option<String> {
    let effect = match view.is_served(&model.deployment.model) {
        true => "The other replicas take its requests.",
        false => "Its requests wait or fail until it is back.",
    };
    (!model.engine_is_up).then(|| format!("The engine of {} is down. {effect}", named(model)))
}

fn model_warnings(model: &ModelStatus) -> impl Iterator<Item = String> {
    let restart = (model.since_restart.filter(|&ago| ago < RESTART_IS_NEWS)).map(|ago| {
        let ago = time(1e3 * ago.as_secs().max(1) as f64);
        format!(
            "The engine of {} was lost, and came back {ago} ago. The server's log says why.",
            named(model)
        )
    });
    let throttled =
        (model.counters[Counter::Throttled as usize]).filter(|reading| reading.value > 0.0);
    let throttled = throttled.map(|_| {
        format!(
            "Power or heat is holding down the clocks of {}.",
            model.deployment.device
        )
    });
    let fallback = (model.deployment.runs_on.clone())
        .and_then(|(text, is_fallback)| is_fallback.then_some(text));
    [restart, throttled, fallback].into_iter().flatten()
}

fn budgets(view: &View) -> Option<String> {
    let low = (view.status.budgets.iter())
        .filter(|(_, budget)| budget.most > 0.0 && budget.remaining() < LOW_BUDGET * budget.most);
    let named = low.clone().take(BUDGETS_NAMED).map(|(tenant, budget)| {
        let (most, period) = (usd(budget.most), budget.period);
        match budget.remaining() / budget.most {
            0.0 => format!(
                "{tenant} has spent its {most} for the {period}, so its requests are refused."
            ),
            left => format!(
                "{tenant} has only {} left of its {most} for the {period}.",
                share(left)
            ),
        }
    });
    let more =
        (low.clone().count() > BUDGETS_NAMED).then(|| "The table of budgets has more.".into());
    Some(Vec::from_iter(named.chain(more)).join(" ")).filter(|text| !text.is_empty())
}
