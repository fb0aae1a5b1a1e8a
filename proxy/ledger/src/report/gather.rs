//! Sums the ledgers into a report's groups, in memory that grows only with the groups.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use brim_meter::{PriceSource, Totals};

use super::dimension::{Dimension, Slot};
use super::{Kind, Line, Question};
use crate::entry::Sums;
use crate::reader::{Ledgers, Run, Summed};
use crate::schema::{Level, MS_A_MINUTE};

/// These take about 150 MB.
const MOST_LINES: usize = 400_000;

pub struct Gathered<'a> {
    question: &'a Question,
    /// The question's, then the model, by which overheads are spread.
    by: Vec<Dimension>,
    slot: Slot,
    /// The one before, since two may take turns.
    other_slot: Slot,
    /// From a line's kind and values, each followed by a NUL, to its place.
    places: HashMap<Box<str>, usize>,
    key: String,
    words: HashSet<Arc<str>>,
    pub lines: Vec<Line>,
    pub totals: Totals,
    pub has_example_price: bool,
    /// From the first record in the period to the last.
    pub covered_ms: Option<Range<i64>>,
}

pub fn gather<'a>(ledgers: &Ledgers, question: &'a Question) -> Result<Gathered<'a>> {
    let (by, period) = (&question.by, &question.period);
    let mut gathered = Gathered {
        question,
        by: by
            .iter()
            .cloned()
            .chain(question.spread.then_some(Dimension::Model))
            .collect(),
        slot: Slot::default(),
        other_slot: Slot::default(),
        places: HashMap::new(),
        key: String::new(),
        words: HashSet::new(),
        lines: Vec::new(),
        totals: Totals::default(),
        has_example_price: false,
        covered_ms: None,
    };
    gathered.add_requests(ledgers)?;
    // A pass of its own, over far fewer totals than one by user has.
    ledgers.requests(period.minutes(), &[Level::Quarter], &mut |summed| {
        let sums = question.priced(&summed);
        gathered.add_time(
            Kind::InFlight,
            summed.run,
            summed.minute,
            [-sums.device_seconds, -sums.joules, -sums.cost],
        )
    })?;
    ledgers.intervals(period.minutes(), |run, minute, totals| {
        let t = question.prices.map_or(totals, |prices| totals.at(&prices));
        gathered.totals += t;
        gathered.has_example_price |= t.price_source() == PriceSource::Example;
        gathered.add_time(
            Kind::InFlight,
            run,
            minute,
            [t.busy_seconds, t.busy_joules, t.busy_usd],
        )?;
        gathered.add_time(
            Kind::Stalled,
            run,
            minute,
            [t.stalled_seconds, t.stalled_joules, t.stalled_usd],
        )?;
        gathered.add_time(
            Kind::Idle,
            run,
            minute,
            [t.idle_seconds, t.idle_joules, t.idle_usd],
        )?;
        gathered.add_time(
            Kind::Bypassed,
            run,
            minute,
            [t.bypassed_seconds, t.bypassed_joules, t.bypassed_usd],
        )?;
        gathered.add_time(
            Kind::EnergyCorrection,
            run,
            minute,
            [0.0, t.correction_joules, t.correction_usd],
        )
    })?;
    gathered.add_gaps(ledgers)?;
    (gathered.places, gathered.words) = Default::default();
    Ok(gathered)
}

impl Question {
    fn priced(&self, summed: &Summed) -> Sums {
        summed.sums.at(self.prices, self.rates, summed.labels[1])
    }
}

impl Gathered<'_> {
    /// There are far fewer totals by day than by quarter hour. So a UTC day goes whole to the local day
    /// that holds its middle, and only the quarters that lie outside that are then moved.
    fn add_requests(&mut self, ledgers: &Ledgers) -> Result<()> {
        let (question, day) = (self.question, Level::DetailedDay.minutes());
        let levels: &[Level] = match (
            question.by.iter().any(Dimension::is_detail),
            question.by.contains(&Dimension::Hour),
        ) {
            (false, _) => &[Level::Quarter],
            (true, true) => &[Level::DetailedQuarter],
            (true, false) => &[Level::DetailedDay, Level::DetailedQuarter],
        };
        let mut days = BTreeSet::new();
        ledgers.requests(question.period.minutes(), levels, &mut |summed| {
            days.extend(summed.is_day.then_some(summed.minute));
            let minute = summed.minute + if summed.is_day { day / 2 } else { 0 };
            self.add(
                Kind::Requests,
                summed.run,
                minute,
                summed.labels,
                question.priced(&summed),
            )
        })?;
        for start in days {
            let middle = start + day / 2;
            self.move_to(middle)?;
            for outside in [
                start..self.slot.minutes.start,
                self.slot.minutes.end..start + day,
            ] {
                ledgers.requests(outside, &[Level::DetailedQuarter], &mut |summed| {
                    let sums = question.priced(&summed);
                    self.add(
                        Kind::Requests,
                        summed.run,
                        summed.minute,
                        summed.labels,
                        sums,
                    )?;
                    self.add(
                        Kind::Requests,
                        summed.run,
                        middle,
                        summed.labels,
                        sums * -1.0,
                    )
                })?;
            }
        }
        Ok(())
    }

    /// A replica is paid for from its first record. Past its last, it is paid for only up to the end
    /// of a period that it has records in.
    fn add_gaps(&mut self, ledgers: &Ledgers) -> Result<()> {
        let period = &self.question.period;
        let mut replicas: BTreeMap<&str, Vec<&Run>> = BTreeMap::new();
        ledgers
            .runs()
            .for_each(|run| replicas.entry(&run.replica).or_default().push(run));
        for runs in replicas.values_mut() {
            runs.sort_by_key(|run| run.ms.start);
            let mut last = runs[0];
            for (index, &run) in runs.iter().enumerate() {
                self.add_gap(&runs[..index], last, run.ms.start)?;
                self.cover(&run.ms);
                last = std::cmp::max_by_key(last, run, |run| run.ms.end);
            }
            if period.to.is_some() && last.ms.end >= period.ms().start {
                self.add_gap(runs, last, self.question.now_ms)?;
            }
        }
        Ok(())
    }

    /// From the end of `last`, which is the latest of the runs `before`. Like idle time, it is shared
    /// equally by the models that were on the device. No energy is known for it, so it costs only the
    /// price of its hours.
    fn add_gap(&mut self, before: &[&Run], last: &Run, until_ms: i64) -> Result<()> {
        let Range { mut start, end } = self.cover(&(last.ms.end..until_ms));
        if start >= end {
            return Ok(());
        }
        let sharing: Vec<_> = before.iter().filter(|run| run.ended_with(last)).collect();
        while start < end {
            let minute = start.div_euclid(MS_A_MINUTE);
            self.move_to(minute)?;
            let stop = end.min(self.slot.minutes.end * MS_A_MINUTE);
            let seconds = (stop - start) as f64 / 1e3 / sharing.len() as f64;
            for run in &sharing {
                let prices = self.question.prices.unwrap_or(run.prices);
                self.add_time(
                    Kind::Unobserved,
                    run,
                    minute,
                    [seconds, 0.0, seconds * prices.usd_per_hour / 3600.0],
                )?;
                self.has_example_price |= prices.source == PriceSource::Example;
            }
            start = stop;
        }
        Ok(())
    }

    /// Gives the part that lies in the period.
    fn cover(&mut self, ms: &Range<i64>) -> Range<i64> {
        let within = self.question.period.ms();
        let ms = ms.start.max(within.start)..ms.end.min(within.end);
        if !ms.is_empty() {
            let covered = self.covered_ms.get_or_insert(ms.clone());
            *covered = covered.start.min(ms.start)..covered.end.max(ms.end);
        }
        ms
    }

    fn add_time(
        &mut self,
        kind: Kind,
        run: &Run,
        minute: i64,
        [device_seconds, joules, cost]: [f64; 3],
    ) -> Result<()> {
        self.add(
            kind,
            run,
            minute,
            [""; 4],
            Sums {
                device_seconds,
                joules,
                cost,
                ..Sums::default()
            },
        )
    }

    fn add(
        &mut self,
        kind: Kind,
        run: &Run,
        minute: i64,
        labels: [&str; 4],
        mut sums: Sums,
    ) -> Result<()> {
        // Flex has no targets, whatever its receipts say of the server's.
        let has_targets = f64::from(labels[1] != "flex");
        sums.targets_met *= has_targets;
        let with_targets = has_targets * sums.requests;
        self.move_to(minute)?;
        self.key.clear();
        self.key.push_str(kind.name());
        for dimension in &self.by {
            self.key.push('\0');
            match dimension.value(run, labels, &self.slot)? {
                value if value.contains('\0') => self.key.extend(value.split('\0')),
                value => self.key.push_str(&value),
            }
        }
        if let Some(&place) = self.places.get(&*self.key) {
            self.lines[place].sums += sums;
            self.lines[place].with_targets += with_targets;
            return Ok(());
        }
        ensure!(
            self.lines.len() < MOST_LINES,
            "the report is over the limit of {MOST_LINES} lines; group by less, or shorten the period"
        );
        let share = |word: &str| {
            self.words.get(word).cloned().unwrap_or_else(|| {
                let word = Arc::<str>::from(word);
                self.words.insert(word.clone());
                word
            })
        };
        let values = self.key.split('\0').skip(1).map(share).collect();
        self.places
            .insert(self.key.as_str().into(), self.lines.len());
        self.lines.push(Line {
            kind,
            minutes: self.slot.minutes.clone(),
            values,
            sums,
            with_targets,
            overhead: 0.0,
        });
        Ok(())
    }

    fn move_to(&mut self, minute: i64) -> Result<()> {
        if !self.slot.minutes.contains(&minute) {
            std::mem::swap(&mut self.slot, &mut self.other_slot);
        }
        if !self.slot.minutes.contains(&minute) {
            self.slot = Slot::around(minute, &self.by, &self.question.period)?;
        }
        Ok(())
    }
}
