//! Reads a server's metrics and its device's counters, again and again.

use std::time::{Duration, Instant};

use anyhow::Result;
use brim_meter::ratio;
use brim_step::{Counter, Counters};

use super::watch::{Counted, Watch};

pub struct Watched {
    counted: Counted,
    /// Means for one device, where it has the counters.
    watts: Option<f64>,
    occupancy: Option<f64>,
}

impl Watch {
    /// Reads the page every `interval` for `time`, or until `stop`. After each reading it calls
    /// `on_reading`, with the time so far and any new failure, for the device's counters.
    pub async fn run(
        mut self,
        [time, interval]: [Duration; 2],
        stop: impl Future<Output = ()>,
        on_reading: impl Fn(Duration, Option<&anyhow::Error>) -> Counters,
    ) -> Result<Watched> {
        let (mut stop, mut is_over) = (std::pin::pin!(stop), false);
        let (mut energy, mut occupancies) = (Vec::new(), Vec::new());
        self.take(Duration::ZERO, self.fetch().await?)?;
        let (started, mut was_failing) = (Instant::now(), false);
        while !is_over {
            let pause = interval.min(time.saturating_sub(started.elapsed()));
            is_over =
                tokio::time::timeout(pause, &mut stop).await.is_ok() || started.elapsed() >= time;
            let taken = self
                .fetch()
                .await
                .and_then(|page| self.take(started.elapsed(), page));
            let counters = on_reading(
                started.elapsed(),
                taken.as_ref().err().filter(|_| !was_failing),
            );
            was_failing = taken.is_err();
            energy.truncate(1);
            energy.extend(
                counters[Counter::EnergyJoules as usize]
                    .map(|joules| (started.elapsed().saturating_sub(joules.age), joules.value)),
            );
            occupancies
                .extend(counters[Counter::SmOccupancy as usize].map(|reading| reading.value));
        }
        Ok(Watched {
            counted: self.finish()?,
            watts: match energy[..] {
                [(from, before), (to, after)] if after > before => {
                    ratio(after - before, to.saturating_sub(from).as_secs_f64())
                }
                _ => None,
            },
            occupancy: ratio(occupancies.iter().sum(), occupancies.len() as f64),
        })
    }
}

impl Watched {
    pub fn engines(&self) -> usize {
        self.counted.engines
    }

    /// What was counted, the joules of so many devices, and their occupancy.
    pub fn of_devices(mut self, count: usize) -> (Counted, Option<f64>, Option<f64>) {
        if self.watts.is_some() && count > 1 {
            let caveat =
                "power was measured on one device, and the others are taken to draw the same";
            self.counted.warnings.push(caveat.into());
        }
        if count < self.engines() {
            let caveat = format!(
                "its {} engines are taken to share {count} device(s)",
                self.engines()
            );
            self.counted.warnings.push(caveat);
        }
        let joules = self
            .watts
            .map(|watts| watts * self.counted.seconds * count as f64);
        (self.counted, joules, self.occupancy)
    }
}
