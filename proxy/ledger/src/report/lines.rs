//! Finds the line that an amount belongs to, in memory that grows only with the lines.

use std::sync::Arc;

use anyhow::{Result, ensure};
use foldhash::{HashMap, HashSet};

use super::dimension::{Dimension, Slot};
use super::{Kind, Line};
use crate::stored_run::StoredRun;
use crate::sums::Sums;

/// These take about 250 MB.
const MOST_LINES: usize = 400_000;
/// Many sets of labels may fall in one group, so those that were seen are forgotten past this.
const MOST_SEEN: usize = 100_000;

/// A value for each dimension, but for days and hours.
type Values = Arc<[Arc<str>]>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Group(usize);

#[derive(Default)]
pub struct Lines {
    by: Vec<Dimension>,
    /// A run and its labels, as one key.
    seen: HashMap<Box<[u8]>, Group>,
    key: Vec<u8>,
    groups: HashMap<Values, Group>,
    values: Vec<Values>,
    words: HashSet<Arc<str>>,
    /// By the slot's first minute. Slots are filled in turn, so each one's map stays in the cache.
    open: HashMap<i64, Open>,
    closed: Vec<Line>,
    count: usize,
}

/// The lines of a slot that may still get more.
#[derive(Default)]
struct Open {
    places: HashMap<(Kind, Group), usize>,
    lines: Vec<Line>,
}

impl Lines {
    pub fn new(by: Vec<Dimension>) -> Self {
        Self {
            by,
            ..Self::default()
        }
    }

    pub fn group(&mut self, run: &StoredRun, labels: [&str; 4]) -> Result<Group> {
        self.key.clear();
        self.key
            .extend(std::ptr::from_ref(run).addr().to_ne_bytes());
        for label in labels {
            self.key.extend_from_slice(label.as_bytes());
            // UTF-8 has no such byte.
            self.key.push(0xff);
        }
        if let Some(&group) = self.seen.get(&*self.key) {
            return Ok(group);
        }
        let value = |dimension: &Dimension| {
            let word = dimension.value(run, labels)?.replace('\0', "");
            let shared = self
                .words
                .get(&*word)
                .cloned()
                .unwrap_or_else(|| word.into());
            self.words.insert(shared.clone());
            anyhow::Ok(shared)
        };
        let values: Values = self.by.iter().map(value).collect::<Result<_>>()?;
        let group = *self.groups.entry(values).or_insert_with_key(|values| {
            self.values.push(values.clone());
            Group(self.values.len() - 1)
        });
        if self.seen.len() == MOST_SEEN {
            self.seen.clear();
        }
        self.seen.insert(self.key.as_slice().into(), group);
        Ok(group)
    }

    pub fn add(
        &mut self,
        (kind, group): (Kind, Group),
        slot: &Slot,
        sums: Sums,
        with_targets: f64,
    ) -> Result<()> {
        let Open { places, lines } = self.open.entry(slot.minutes.start).or_default();
        let place = *places.entry((kind, group)).or_insert(lines.len());
        if let Some(line) = lines.get_mut(place) {
            line.sums += sums;
            line.with_targets += with_targets;
            return Ok(());
        }
        let values = (self.by.iter().zip(&*self.values[group.0]))
            .map(|(dimension, value)| slot.name(dimension).unwrap_or(value).clone());
        lines.push(Line {
            kind,
            minutes: slot.minutes.clone(),
            values: values.collect(),
            sums,
            with_targets,
            overhead: 0.0,
        });
        self.count_more(1)
    }

    /// For a slot of requests that is complete. Lines whose requests were all moved out of it go.
    pub fn close(&mut self, slot: &Slot) {
        let mut lines = (self.open.remove(&slot.minutes.start).unwrap_or_default()).lines;
        self.count -= lines.len();
        lines.retain(|line| line.sums.requests > 0.0);
        self.count += lines.len();
        self.closed.append(&mut lines);
    }

    /// Some may then be the same line twice.
    pub fn append(&mut self, lines: Vec<Line>) -> Result<()> {
        self.count_more(lines.len())?;
        self.closed.extend(lines);
        Ok(())
    }

    pub fn by(&self) -> &[Dimension] {
        &self.by
    }

    pub fn into_vec(mut self) -> Vec<Line> {
        (self.closed).extend(self.open.into_values().flat_map(|open| open.lines));
        self.closed
    }

    fn count_more(&mut self, more: usize) -> Result<()> {
        self.count += more;
        ensure!(
            self.count <= MOST_LINES,
            "the report is over the limit of {MOST_LINES} lines; group by less, or shorten the period"
        );
        Ok(())
    }
}
