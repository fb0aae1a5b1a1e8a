//! Sums the ledgers into a report's lines.

use std::ops::Range;

use anyhow::Result;
use brim_meter::{PriceSource, Totals};

use super::dimension::{Dimension, Slot};
use super::lines::Lines;
use super::{FocusBasis, Kind, Question};
use crate::entry::has_targets;
use crate::level::Level;
use crate::reader::{Ledgers, Summed};
use crate::schema::MS_A_MINUTE;
use crate::stored_run::{Gap, StoredRun, gaps};
use crate::sums::Sums;
use crate::totals::Columns;

pub struct Gathered<'a> {
    question: &'a Question,
    /// The last that was used.
    slot: Slot,
    pub lines: Lines,
    pub totals: Totals,
    pub has_example_price: bool,
    /// From the first record in the period to the last.
    pub covered_ms: Option<Range<i64>>,
}

pub fn gather<'a>(ledgers: &Ledgers, question: &'a Question) -> Result<Gathered<'a>> {
    let (by, period) = (question.by.iter().cloned(), &question.period);
    let mut gathered = Gathered {
        question,
        slot: Slot::default(),
        // Overheads are spread by model.
        lines: Lines::new(
            by.chain(question.spread.then_some(Dimension::Model))
                .collect(),
        ),
        totals: Totals::default(),
        has_example_price: false,
        covered_ms: None,
    };
    let quarters = ledgers.ragged_ends(period.minutes(), &mut |summed| {
        gathered.take_from_busy_time(&summed)?;
        gathered.add_at_its_minute(&summed)
    })?;
    gathered.add_requests(ledgers, quarters.clone())?;
    // A pass of its own, over far fewer totals than one by user has.
    ledgers.totals(
        Level::Quarter,
        quarters,
        question.amounts(),
        &mut |summed| gathered.take_from_busy_time(&summed),
    )?;
    ledgers.intervals(period.minutes(), |run, minute, totals| {
        gathered.add_interval(run, minute, totals)
    })?;
    ledgers.runs().for_each(|run| gathered.cover(&run.ms));
    for gap in gaps(
        ledgers.runs(),
        &period.ms(),
        period.to.map(|_| question.now_ms),
    ) {
        gathered.add_gap(gap)?;
    }
    Ok(gathered)
}

impl Question {
    /// Reading the others would take up to half as long again.
    fn amounts(&self) -> Columns {
        let is_itemised = self.focus == Some(FocusBasis::Charge);
        Columns::of(|name| match name {
            "serial_seconds" | "full_batch_seconds" | "saved_seconds" => self.prices.is_some(),
            _ if name.ends_with("_flops") || name.ends_with("_cost") => !is_itemised,
            _ => is_itemised || Sums::MAIN.contains(&name),
        })
    }

    fn priced(&self, summed: &Summed) -> Sums {
        summed.sums.at(self.prices, self.rates, summed.labels[1])
    }

    fn slot(&self, minute: i64) -> Result<Slot> {
        Slot::around(minute, &self.by, &self.period)
    }

    /// Adds the requests to each slot's line, times the slot's sign.
    fn add_to<'a>(
        &self,
        lines: &mut Lines,
        slots: impl IntoIterator<Item = (&'a Slot, f64)>,
        summed: &Summed,
    ) -> Result<()> {
        let (mut sums, group) = (self.priced(summed), lines.group(summed.run, summed.labels)?);
        // Flex has no targets, whatever its receipts say of the server's.
        let has_targets = f64::from(has_targets(summed.labels[1]));
        sums.targets_met *= has_targets;
        slots.into_iter().try_for_each(|(slot, sign)| {
            let with_targets = sign * has_targets * sums.requests;
            lines.add((Kind::Requests, group), slot, sums * sign, with_targets)
        })
    }

    /// The slots are in order, each with its minutes that are wanted. There are far fewer totals by day than
    /// by quarter hour. So a slot gets the UTC days nearest to it, and what lies between its edge and UTC's
    /// midnight is then moved to the other side.
    fn add_slots(
        &self,
        lines: &mut Lines,
        ledgers: &Ledgers,
        slots: &[(Slot, Range<i64>)],
    ) -> Result<()> {
        let [day, finer @ ..] = Level::DETAILED;
        let finer = Vec::from_iter(finer.into_iter().filter(|&level| ledgers.has(level)));
        let correct = |lines: &mut Lines, edge: i64, sides: &[(&Slot, f64)]| {
            let mut add = |summed: Summed, sign: f64| {
                let sides = sides.iter().map(|&(slot, side)| (slot, side * sign));
                self.add_to(lines, sides, &summed)
            };
            ledgers.between(
                [day.nearest_start(edge), edge],
                &finer,
                self.amounts(),
                &mut add,
            )
        };
        if let Some((first, minutes)) = slots.first() {
            correct(lines, minutes.start, &[(first, -1.0)])?;
        }
        for (index, (slot, minutes)) in slots.iter().enumerate() {
            let days = day.nearest_start(minutes.start)..day.nearest_start(minutes.end);
            ledgers.totals(day, days, self.amounts(), &mut |summed| {
                self.add_to(lines, [(slot, 1.0)], &summed)
            })?;
            let next = slots.get(index + 1).map(|(next, _)| (next, -1.0));
            correct(
                lines,
                minutes.end,
                &Vec::from_iter([(slot, 1.0)].into_iter().chain(next)),
            )?;
            lines.close(slot);
        }
        Ok(())
    }
}

impl Gathered<'_> {
    fn add_requests(&mut self, ledgers: &Ledgers, quarters: Range<i64>) -> Result<()> {
        let by = &self.question.by;
        let level = if !by.iter().any(Dimension::is_detail) {
            Level::Quarter
        } else if !by.contains(&Dimension::Hour) {
            return self.add_by_day(ledgers, quarters);
        } else if by.contains(&Dimension::User) || !ledgers.has(Level::TaggedQuarter) {
            Level::DetailedQuarter
        } else {
            Level::TaggedQuarter
        };
        ledgers.totals(level, quarters, self.question.amounts(), &mut |summed| {
            self.add_at_its_minute(&summed)
        })
    }

    fn add_by_day(&mut self, ledgers: &Ledgers, quarters: Range<i64>) -> Result<()> {
        let (question, recorded) = (self.question, ledgers.days()?.unwrap_or_default());
        let (mut edge, end) = (
            quarters.start.max(recorded.start),
            quarters.end.min(recorded.end),
        );
        let mut slots = Vec::new();
        while edge < end {
            let slot = question.slot(edge)?;
            let minutes = edge..slot.minutes.end.min(end);
            edge = minutes.end;
            slots.push((slot, minutes));
        }
        let by = self.lines.by().to_vec();
        let parts = ledgers.in_parallel(&slots, |ledgers, slots| {
            let mut lines = Lines::new(by.clone());
            question.add_slots(&mut lines, ledgers, slots)?;
            Ok(lines.into_vec())
        })?;
        parts
            .into_iter()
            .try_for_each(|lines| self.lines.append(lines))
    }

    fn add_at_its_minute(&mut self, summed: &Summed) -> Result<()> {
        self.move_to(summed.minute)?;
        (self.question).add_to(&mut self.lines, [(&self.slot, 1.0)], summed)
    }

    fn take_from_busy_time(&mut self, summed: &Summed) -> Result<()> {
        let sums = self.question.priced(summed);
        let time = [-sums.device_seconds, -sums.joules, -sums.cost];
        self.add_time(summed.run, summed.minute, &[(Kind::InFlight, time)])
    }

    fn add_interval(&mut self, run: &StoredRun, minute: i64, totals: Totals) -> Result<()> {
        let t = (self.question.prices).map_or(totals, |prices| totals.at(&prices));
        self.totals += t;
        self.has_example_price |= t.price_source() == PriceSource::Example;
        let times = [
            (Kind::InFlight, [t.busy_seconds, t.busy_joules, t.busy_usd]),
            (
                Kind::Stalled,
                [t.stalled_seconds, t.stalled_joules, t.stalled_usd],
            ),
            (Kind::Idle, [t.idle_seconds, t.idle_joules, t.idle_usd]),
            (
                Kind::Bypassed,
                [t.bypassed_seconds, t.bypassed_joules, t.bypassed_usd],
            ),
            (
                Kind::EnergyCorrection,
                [0.0, t.correction_joules, t.correction_usd],
            ),
        ];
        self.add_time(run, minute, &times)
    }

    fn add_gap(&mut self, gap: Gap) -> Result<()> {
        let (mut ms, run) = (gap.ms.clone(), gap.run);
        let prices = self.question.prices.unwrap_or(run.prices);
        self.has_example_price |= prices.source == PriceSource::Example;
        self.cover(&ms);
        while !ms.is_empty() {
            let minute = ms.start.div_euclid(MS_A_MINUTE);
            self.move_to(minute)?;
            let stop = ms.end.min(self.slot.minutes.end * MS_A_MINUTE);
            let [seconds, usd] = gap.seconds_and_usd(&(ms.start..stop), &prices);
            self.add_time(run, minute, &[(Kind::Unobserved, [seconds, 0.0, usd])])?;
            ms.start = stop;
        }
        Ok(())
    }

    fn cover(&mut self, ms: &Range<i64>) {
        let within = self.question.period.ms();
        let ms = ms.start.max(within.start)..ms.end.min(within.end);
        if !ms.is_empty() {
            let covered = self.covered_ms.get_or_insert(ms.clone());
            *covered = covered.start.min(ms.start)..covered.end.max(ms.end);
        }
    }

    /// Each kind comes with its seconds, joules and dollars.
    fn add_time(&mut self, run: &StoredRun, minute: i64, times: &[(Kind, [f64; 3])]) -> Result<()> {
        self.move_to(minute)?;
        let group = self.lines.group(run, [""; 4])?;
        for &(kind, [device_seconds, joules, cost]) in times {
            let sums = Sums {
                device_seconds,
                joules,
                cost,
                ..Sums::default()
            };
            self.lines.add((kind, group), &self.slot, sums, 0.0)?;
        }
        Ok(())
    }

    fn move_to(&mut self, minute: i64) -> Result<()> {
        if !self.slot.minutes.contains(&minute) {
            self.slot = self.question.slot(minute)?;
        }
        Ok(())
    }
}
