//! How much of a CPU step is lost because the host gave the kernel threads no core.
//!
//! They spin while a step runs, so the process should gain a second of CPU time a second for each.

use std::time::Duration;

/// The kernel counts other threads' time only at its ticks, so one step says little.
const MEMORY_SECONDS: f64 = 0.5;
/// A shortfall below this share is the ticks' doing.
const NOISE: f64 = 0.1;

pub struct Starvation {
    threads: f64,
    /// Faded CPU seconds.
    had: f64,
    wanted: f64,
}

impl Starvation {
    pub fn new(threads: usize) -> Self {
        // More threads than cores can't all run, and that is no other process's doing.
        let cores = std::thread::available_parallelism().map_or(threads, Into::into);
        Self {
            threads: threads.min(cores) as f64,
            had: 0.0,
            wanted: 0.0,
        }
    }

    /// The part of a step's `elapsed` that was lost, given the CPU time that the process gained in it.
    pub fn of_step(&mut self, elapsed: Duration, cpu_time: Duration) -> Duration {
        let kept = (-elapsed.as_secs_f64() / MEMORY_SECONDS).exp();
        self.had = self.had * kept + cpu_time.as_secs_f64();
        self.wanted = self.wanted * kept + self.threads * elapsed.as_secs_f64();
        match 1.0 - self.had / self.wanted {
            shortfall if shortfall > NOISE => elapsed.mul_f64(shortfall),
            _ => Duration::ZERO,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_core_that_is_taken_shows_and_the_kernels_ticks_do_not() {
        let (ms, mut starvation) = (
            Duration::from_millis,
            Starvation {
                threads: 2.0,
                had: 0.0,
                wanted: 0.0,
            },
        );
        let mut lost = |cpu: [u64; 2]| {
            (0..1000)
                .map(|step| starvation.of_step(ms(10), ms(cpu[step % 2])))
                .last()
                .unwrap()
        };
        assert_eq!(lost([24, 16]), Duration::ZERO);
        assert!(lost([14, 6]).abs_diff(ms(5)) < Duration::from_micros(100));
    }
}
