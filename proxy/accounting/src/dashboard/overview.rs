//! All models' figures as they stand, and their sums.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use brim_ledger::Entry;
use brim_meter::{PriceSource, Totals};

use crate::accounting::Accounting;
use crate::settings::Terms;
use crate::stats::{Stats, TenantTotals};

pub struct Overview {
    pub models: Vec<(Stats, Terms)>,
    pub now: Duration,
}

impl Overview {
    pub fn of(accounting: &Accounting) -> Self {
        let all = accounting.books();
        let models = all
            .iter()
            .map(|books| (books.catch_up().stats.clone(), books.terms()));
        Self {
            models: models.collect(),
            now: accounting.now(),
        }
    }

    pub fn stats(&self) -> impl Iterator<Item = &Stats> {
        self.models.iter().map(|(stats, _)| stats)
    }

    pub fn devices(&self) -> usize {
        BTreeSet::from_iter(self.stats().map(|stats| &stats.deployment.place)).len()
    }

    /// The first model that says something of the device, if there is only one device.
    pub fn of_only_device<T>(&self, say: impl Fn(&Stats) -> Option<T>) -> Option<T> {
        self.stats().find_map(say).filter(|_| self.devices() == 1)
    }

    /// The distinct values, in order, with commas between them.
    pub fn list<'a>(&'a self, value: impl Fn(&'a (Stats, Terms)) -> &'a str) -> String {
        let mut seen = BTreeSet::new();
        let values = self
            .models
            .iter()
            .map(value)
            .filter(|value| seen.insert(*value));
        Vec::from_iter(values).join(", ")
    }

    pub fn price_source(&self) -> PriceSource {
        match self
            .stats()
            .any(|stats| stats.prices.source == PriceSource::Example)
        {
            true => PriceSource::Example,
            false => PriceSource::Configured,
        }
    }

    /// The sum over each `span` back from now, newest first.
    pub fn spans(&self, span: Duration) -> Vec<Totals> {
        let mut sums = Vec::new();
        for stats in self.stats() {
            for (index, totals) in stats.recent.spans(self.now, span).enumerate() {
                sums.resize(sums.len().max(index + 1), Totals::default());
                sums[index] += totals;
            }
        }
        sums
    }

    pub fn tenants(&self) -> BTreeMap<&Arc<str>, TenantTotals> {
        let mut sums: BTreeMap<_, TenantTotals> = BTreeMap::new();
        for (tenant, totals) in self.stats().flat_map(|stats| &stats.tenants) {
            sums.entry(tenant).or_default().add(totals);
        }
        sums
    }

    /// Requests that have ended, newest first, each with its model's figures and terms.
    pub fn latest(&self) -> Vec<(&Entry, &(Stats, Terms))> {
        let mut latest = Vec::new();
        for model in &self.models {
            latest.extend(model.0.latest.iter().map(|entry| (entry, model)));
        }
        latest.sort_by_key(|(entry, _)| -entry.ended_ms);
        latest
    }
}
