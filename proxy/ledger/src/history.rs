//! What a server did over a period: point by point, by model and by tenant.

use std::collections::BTreeMap;

use anyhow::Result;
use brim_meter::{PriceSource, Totals};
use rusqlite::{Connection, Row};

use crate::level::Level;
use crate::outcomes::Outcomes;
use crate::schema::MS_A_MINUTE;
use crate::stored_run::{StoredRun, gaps};
use crate::sums::Sums;
use crate::totals::Columns;

/// A period that ends now, and that the ledger has totals for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    Hour,
    Day,
    Month,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter {
    pub model: Option<String>,
    /// Device time is no tenant's, so this applies only to requests.
    pub tenant: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub time: Totals,
    /// Of the requests that ended.
    pub sums: Sums,
    /// It may count fewer of them, if their rows were gone before the ledger kept outcomes.
    pub outcomes: Outcomes,
}

pub struct History {
    filter: Filter,
    pub start_ms: i64,
    /// What each point stands for. The last one is still filling.
    pub step_ms: i64,
    pub points: Vec<Activity>,
    /// As in a report, its idle time includes the time when no server ran.
    pub whole: Activity,
    /// The cost of that time.
    pub unobserved_usd: f64,
    /// Each of these two ignores its own part of the filter.
    pub models: BTreeMap<String, Activity>,
    pub tenants: BTreeMap<String, Activity>,
    /// The seconds that each device recorded in each point.
    devices: BTreeMap<String, Vec<f64>>,
}

impl History {
    /// An empty one, of `steps` whole steps and the one that holds `now_ms`.
    pub fn new(filter: Filter, step_ms: i64, steps: usize, now_ms: i64) -> Self {
        Self {
            filter,
            start_ms: now_ms - now_ms.rem_euclid(step_ms) - steps as i64 * step_ms,
            step_ms,
            points: vec![Activity::default(); steps + 1],
            whole: Activity::default(),
            unobserved_usd: 0.0,
            models: BTreeMap::new(),
            tenants: BTreeMap::new(),
            devices: BTreeMap::new(),
        }
    }

    pub fn add_time(&mut self, at_ms: i64, [model, device]: [&str; 2], time: Totals) {
        if let Some(point) = self.point(at_ms) {
            let seconds = entry(&mut self.devices, device);
            seconds.resize(self.points.len(), 0.0);
            seconds[point] += time.seconds();
            self.add(Some(point), model, None, |activity| activity.time += time);
        }
    }

    /// `add` is called on each activity that the requests count in.
    pub fn add_requests(
        &mut self,
        at_ms: i64,
        [model, tenant]: [&str; 2],
        add: impl Fn(&mut Activity),
    ) {
        if let Some(point) = self.point(at_ms) {
            self.add(Some(point), model, Some(tenant), add);
        }
    }

    /// The wall time in that point for which a server was recording.
    pub fn recorded_seconds(&self, point: usize) -> f64 {
        let seconds = self.devices.values().map(|seconds| seconds[point]);
        seconds.fold(0.0, f64::max)
    }

    fn point(&self, at_ms: i64) -> Option<usize> {
        let point = usize::try_from((at_ms - self.start_ms).div_euclid(self.step_ms)).ok()?;
        // It may have come in since the clock was read.
        Some(point.min(self.points.len() - 1))
    }

    fn add(
        &mut self,
        point: Option<usize>,
        model: &str,
        tenant: Option<&str>,
        add: impl Fn(&mut Activity),
    ) {
        let is_model = (self.filter.model.as_deref()).is_none_or(|wanted| wanted == model);
        let is_tenant = (self.filter.tenant.as_deref().zip(tenant)).is_none_or(|(a, b)| a == b);
        if is_tenant {
            add(entry(&mut self.models, model));
        }
        if let Some(tenant) = tenant.filter(|_| is_model) {
            add(entry(&mut self.tenants, tenant));
        }
        if is_model && is_tenant {
            add(&mut self.whole);
            point
                .into_iter()
                .for_each(|point| add(&mut self.points[point]));
        }
    }

    /// The file must have the latest format.
    pub(crate) fn read(
        connection: &Connection,
        span: Span,
        filter: Filter,
        now_ms: i64,
    ) -> Result<Self> {
        let (level, steps) = match span {
            Span::Hour => (Level::Minute, 60),
            Span::Day => (Level::Quarter, 96),
            Span::Month => (Level::Block, 180),
        };
        let mut history = Self::new(filter, level.minutes() * MS_A_MINUTE, steps, now_ms);
        // Every query then sees the same commit.
        let connection = connection.unchecked_transaction()?;
        let runs = StoredRun::all(&connection)?;
        let values = [level as i64, history.start_ms / MS_A_MINUTE, i64::MAX];
        type Take<'a> = &'a mut dyn FnMut(&StoredRun, i64, &Row) -> Result<()>;
        let each_row = |query: &str, take: Take| {
            let mut statement = connection.prepare_cached(query)?;
            let mut rows = statement.query(values)?;
            while let Some(row) = rows.next()? {
                if let Some(run) = runs.get(&row.get(0)?) {
                    take(run, row.get::<_, i64>(1)? * MS_A_MINUTE, row)?;
                }
            }
            anyhow::Ok(())
        };

        let (amounts, table) = (Totals::NAMES.join(", "), level.intervals_table());
        let query = format!(
            "SELECT run, minute, {amounts} FROM {table} WHERE minute >= ?2 AND minute < ?3"
        );
        each_row(&query, &mut |run, at_ms, row| {
            let time = Totals::try_from_fn(|index| row.get(index + 2))?;
            history.add_time(at_ms, [&run.model, &run.replica], time);
            Ok(())
        })?;
        let columns = Columns::main();
        each_row(&columns.select(), &mut |run, at_ms, row| {
            let ([tenant, ..], sums) = columns.read(row)?;
            history.add_requests(at_ms, [&run.model, tenant], |to| to.sums += sums);
            Ok(())
        })?;
        let query = "SELECT run, minute, tenant, json FROM outcomes WHERE level = ? AND minute >= ? AND minute < ?";
        each_row(query, &mut |run, at_ms, row| {
            let outcomes = serde_json::from_str(row.get_ref(3)?.as_str()?)?;
            let names = [&*run.model, row.get_ref(2)?.as_str()?];
            history.add_requests(at_ms, names, |to| to.outcomes.add(&outcomes));
            Ok(())
        })?;

        let recorded_usd = history.whole.time.idle_usd;
        for gap in gaps(runs.values(), &(history.start_ms..i64::MAX), None) {
            let prices = &gap.run.prices;
            let [seconds, usd] = gap.seconds_and_usd(&gap.ms, prices);
            let time = Totals {
                idle_seconds: seconds,
                idle_usd: usd,
                example_seconds: seconds * f64::from(prices.source == PriceSource::Example),
                ..Totals::default()
            };
            history.add(None, &gap.run.model, None, |activity| activity.time += time);
        }
        history.unobserved_usd = history.whole.time.idle_usd - recorded_usd;
        Ok(history)
    }
}

fn entry<'a, T: Default>(map: &'a mut BTreeMap<String, T>, name: &str) -> &'a mut T {
    map.entry(name.into()).or_default()
}
