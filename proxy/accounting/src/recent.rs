//! The last five minutes' history. It is kept in memory, so it needs no ledger.

use std::collections::BTreeMap;
use std::sync::Arc;

use brim_ledger::{Entry, Filter, History, Outcomes, Sums};
use brim_meter::RECENT;

use crate::accounting::Accounting;

const STEP_MS: i64 = 10_000;
const KEPT_MS: i64 = RECENT.as_millis() as i64;

/// By the start of a step, and by tenant.
#[derive(Default)]
pub struct RecentRequests(BTreeMap<(i64, Arc<str>), (Sums, Outcomes)>);

impl RecentRequests {
    pub fn add(&mut self, entry: &Entry) {
        let start_ms = entry.ended_ms - entry.ended_ms.rem_euclid(STEP_MS);
        while let Some(oldest) = self.0.first_entry()
            && oldest.key().0 < start_ms - KEPT_MS
        {
            oldest.remove();
        }
        let key = (start_ms, entry.labels.tenant.clone());
        let (sums, outcomes) = self.0.entry(key).or_default();
        *sums += Sums::of(entry);
        outcomes.add_request(entry);
    }
}

impl Accounting {
    pub fn recent_history(&self, filter: Filter, now_ms: i64) -> History {
        let steps = (KEPT_MS / STEP_MS) as usize - 1;
        let mut history = History::new(filter, STEP_MS, steps, now_ms);
        for books in self.books() {
            let shared = books.catch_up();
            let deployment = &shared.stats.deployment;
            let (model, place) = (&*deployment.model, deployment.place.as_deref());
            for (age, time) in shared.stats.recent.by_age(self.now()) {
                let at_ms = now_ms - age.as_millis() as i64;
                history.add_time(at_ms, [model, place.unwrap_or_default()], time);
            }
            for ((at_ms, tenant), (sums, outcomes)) in &shared.recent_requests.0 {
                history.add_requests(*at_ms, [model, tenant], |to| {
                    to.sums += *sums;
                    to.outcomes.add(outcomes);
                });
            }
        }
        history
    }
}
