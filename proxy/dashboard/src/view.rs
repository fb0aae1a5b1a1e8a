//! All that one drawing of the page is worked out from.

use std::collections::BTreeSet;
use std::time::Duration;

use brim_accounting::{Accounting, ModelStatus, Status};
use brim_ledger::{Activity, History, Outcomes};
use brim_meter::{PriceSource, Targets, Totals, ratio};
use jiff::Timestamp;

use crate::query::{PERIODS, Period, Query};

const SECONDS_A_MONTH: f64 = 30.0 * 86_400.0;

pub struct View {
    pub status: Status,
    pub query: Query,
    pub period: Period,
    pub history: History,
    /// Why the period that was asked for is not the one shown.
    pub problem: Option<String>,
    pub now: Timestamp,
}

impl View {
    pub fn new(accounting: &Accounting, query: Query) -> Self {
        let now = Timestamp::now();
        let mut view = Self {
            status: accounting.status(),
            period: PERIODS[0],
            history: accounting.recent_history(query.filter.clone(), now.as_millisecond()),
            problem: query.problem.clone(),
            query,
            now,
        };
        let (asked, ledger) = (view.query.period, accounting.ledger());
        let periods = match asked {
            Some(period) => vec![period],
            None if view.has_traffic() || ledger.is_none() => Vec::new(),
            None => PERIODS.into(),
        };
        for (period, span) in periods
            .into_iter()
            .filter_map(|period| Some((period, period.span?)))
        {
            let filter = view.query.filter.clone();
            match (ledger.as_ref()).map(|ledger| ledger.history(span, filter, now.as_millisecond()))
            {
                Some(Ok(history)) if asked.is_none() && history.whole.sums.requests == 0.0 => {
                    continue;
                }
                Some(Ok(history)) => (view.period, view.history) = (period, history),
                Some(Err(error)) => {
                    view.problem = Some(format!("The ledger's history can't be read: {error:#}."))
                }
                None => {
                    view.problem = Some(
                        "History needs a ledger, and this server was started with none.".into(),
                    )
                }
            }
            break;
        }
        view
    }

    pub fn whole(&self) -> &Activity {
        &self.history.whole
    }

    pub fn outcomes_of_all_tenants(&self) -> Outcomes {
        let mut sum = Outcomes::default();
        (self.history.tenants.values()).for_each(|tenant| sum.add(&tenant.outcomes));
        sum
    }

    pub fn tenant(&self) -> Option<&str> {
        self.query.filter.tenant.as_deref()
    }

    pub fn has_traffic(&self) -> bool {
        self.whole().sums.requests > 0.0
            || (self.tenant().is_none() && self.whole().time.steps > 0.0)
    }

    /// Those that are served now, within the filter.
    pub fn models(&self) -> impl Iterator<Item = &ModelStatus> {
        let wanted = self.query.filter.model.as_ref();
        (self.status.models.iter())
            .filter(move |model| wanted.is_none_or(|name| *name == model.deployment.model))
    }

    /// The models' distinct values, in order, with commas between them.
    pub fn list<'a>(&'a self, value: impl Fn(&'a ModelStatus) -> &'a str) -> String {
        let mut seen = BTreeSet::new();
        Vec::from_iter(self.models().map(value).filter(|value| seen.insert(*value))).join(", ")
    }

    /// In ms, if every model has the same.
    pub fn target(&self, kind: fn(Targets) -> Duration) -> Option<f64> {
        let mut targets = self.models().map(|model| kind(model.terms.targets));
        let first = targets
            .next()
            .filter(|&first| targets.all(|other| other == first))?;
        Some(1e3 * first.as_secs_f64())
    }

    pub fn is_example_price(&self) -> bool {
        self.whole().time.price_source() == PriceSource::Example
    }

    /// For the title of anything that shows money.
    pub fn priced(&self, title: &str) -> String {
        match self.is_example_price() {
            true => format!("{title} (example price)"),
            false => title.into(),
        }
    }

    /// Without the time when no server ran, which no setting can change.
    pub fn while_running(&self) -> Totals {
        let mut sum = Totals::default();
        (self.history.points.iter()).for_each(|point| sum += point.time);
        sum
    }

    /// Whether any replica of that model is up.
    pub fn is_served(&self, model: &str) -> bool {
        (self.status.models.iter()).any(|one| one.engine_is_up && one.deployment.model == model)
    }

    /// If some model has no replica left, the share of the last minutes' bill that is for such models.
    pub fn share_that_is_down(&self) -> Option<f64> {
        let is_down = |model: &&ModelStatus| !self.is_served(&model.deployment.model);
        self.models().find(is_down)?;
        let usd = |model: &ModelStatus| model.time.usd();
        let down = self.models().filter(is_down).map(usd).sum();
        Some(ratio(down, self.models().map(usd).sum()).unwrap_or(1.0))
    }

    /// The wall time of the period in which a server ran.
    pub fn recorded_seconds(&self) -> f64 {
        let history = &self.history;
        (0..history.points.len())
            .map(|point| history.recorded_seconds(point))
            .sum()
    }

    /// The bill for 30 days of running, at the period's mean price.
    pub fn usd_a_month(&self) -> f64 {
        let usd = self.while_running().usd();
        SECONDS_A_MONTH * ratio(usd, self.recorded_seconds()).unwrap_or(0.0)
    }
}
