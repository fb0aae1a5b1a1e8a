//! The latest word from each source, merged into one set of readings. Time is an argument.

use std::collections::BTreeMap;
use std::time::Instant;

use brim_step::{Counter, Counters, Reading};

use super::{Pace, Sampled};

type Slot = Option<Result<(f64, Instant), String>>;

pub struct Board {
    sources: Vec<(Pace, [Slot; Counter::ALL.len()])>,
    logged: [bool; Counter::ALL.len()],
    joules: f64,
    /// The source and the raw value that `joules` last came from.
    last_energy: Option<(usize, f64)>,
}

impl Board {
    pub fn new(sources: impl Iterator<Item = Pace>) -> Self {
        Self {
            sources: sources.map(|pace| (pace, Default::default())).collect(),
            logged: Default::default(),
            joules: 0.0,
            last_energy: None,
        }
    }

    pub fn post(&mut self, source: usize, sample: Vec<Sampled>, now: Instant) {
        for (counter, value) in sample {
            let most = match counter {
                Counter::PowerWatts => 1e5,
                Counter::EnergyJoules | Counter::MemoryUsedBytes => 1e15,
                // A ratio can pass 1 a little, since its two clocks are read apart.
                _ => 1.1,
            };
            let (pace, slots) = &mut self.sources[source];
            slots[counter as usize] =
                Some(value.and_then(|value| match (0.0..=most).contains(&value) {
                    true => Ok((value, now)),
                    false => Err(format!("{} gave the impossible value {value}", pace.name)),
                }));
        }
    }

    /// The readings, and a line for each new reason that some are missing.
    pub fn read(&mut self, now: Instant) -> (Counters, Vec<String>) {
        let mut missing: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        let counters = Counter::ALL.map(|counter| {
            let reading = self.reading(counter, now);
            if reading.is_some() {
                self.logged[counter as usize] = false;
            } else if !self.logged[counter as usize]
                && let Some(reason) = self.reason(counter)
            {
                self.logged[counter as usize] = true;
                missing.entry(reason).or_default().push(counter.name());
            }
            reading
        });
        let lines = missing
            .iter()
            .map(|(reason, names)| format!("can't measure {}: {reason}", names.join(", ")));
        (counters, lines.collect())
    }

    pub fn explain(&mut self, now: Instant) -> Vec<Sampled> {
        let explain = |counter| match self.reading(counter, now) {
            Some(reading) => Some((counter, Ok(reading.value))),
            None => Some((counter, Err(self.reason(counter)?))),
        };
        Counter::ALL.into_iter().filter_map(explain).collect()
    }

    fn reading(&mut self, counter: Counter, now: Instant) -> Option<Reading> {
        let (source, mut reading) =
            self.sources
                .iter()
                .enumerate()
                .find_map(|(source, (pace, slots))| {
                    let &(value, at) = slots[counter as usize].as_ref()?.as_ref().ok()?;
                    let age = now.saturating_duration_since(at);
                    (age <= pace.stale_after).then_some((source, Reading { value, age }))
                })?;
        if counter == Counter::EnergyJoules {
            self.joules += match self.last_energy.replace((source, reading.value)) {
                Some((same, last)) if same == source && reading.value >= last => {
                    reading.value - last
                }
                // The counter was reset, and has counted from zero since.
                Some((same, _)) if same == source => reading.value,
                _ => 0.0,
            };
            reading.value = self.joules;
        }
        Some(reading)
    }

    /// Why no source has the counter. `None` while a source has yet to speak of it.
    fn reason(&self, counter: Counter) -> Option<String> {
        let reasons = self.sources.iter().map(|(pace, slots)| {
            Some(match slots[counter as usize].as_ref()? {
                Ok(_) => format!(
                    "{} has had no new value for {:?}",
                    pace.name, pace.stale_after
                ),
                Err(reason) => reason.clone(),
            })
        });
        Some(match reasons.collect::<Option<Vec<_>>>()?.join("; ") {
            none if none.is_empty() => "brim reads no counters of this device".into(),
            reasons => reasons,
        })
    }
}

#[cfg(test)]
pub mod tests {
    use std::time::Duration;

    use super::*;
    use crate::counters::Source;

    /// Real sources on a virtual clock.
    pub struct Bench {
        sources: Vec<Box<dyn Source>>,
        board: Board,
        pub now: Instant,
        pub log: Vec<String>,
    }

    impl Bench {
        pub fn new(sources: Vec<Box<dyn Source>>) -> Self {
            let board = Board::new(sources.iter().map(|source| source.pace()));
            Self {
                sources,
                board,
                now: Instant::now(),
                log: Vec::new(),
            }
        }

        pub fn sample(&mut self) -> [Option<f64>; 8] {
            for (index, source) in self.sources.iter_mut().enumerate() {
                self.board.post(index, source.sample(), self.now);
            }
            self.after(Duration::ZERO)
                .map(|reading| Some(reading?.value))
        }

        pub fn after(&mut self, time: Duration) -> Counters {
            self.now += time;
            let (counters, lines) = self.board.read(self.now);
            self.log.extend(lines);
            counters
        }

        /// Takes the log, which must be one line that holds all of `words`.
        #[track_caller]
        pub fn assert_logged(&mut self, words: &[&str]) {
            let log = std::mem::take(&mut self.log);
            assert!(
                log.len() == 1 && words.iter().all(|word| log[0].contains(word)),
                "{log:?}"
            );
        }
    }
}
