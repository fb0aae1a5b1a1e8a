//! How many of a job's lines are open at once: enough that a few always wait for the device.
//!
//! It learns that from how long lines wait, as TCP does, so it needs no figure from any backend.

use std::time::{Duration, Instant};

const FIRST: f64 = 64.0;
/// Waiting alone never takes it below this. Refusals do.
const LEAST: f64 = 8.0;
const MOST: f64 = 1024.0;
/// For each line. More would overshoot, since a change shows only a whole window later.
const TRIM: f64 = 0.125;
/// In seconds. A shorter wait is the server's own overhead, and no sign of a queue.
const NOISE: f64 = 0.05;
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Window {
    size: f64,
    pause: Duration,
    paused_until: Instant,
}

impl Window {
    pub fn new(now: Instant) -> Self {
        Self {
            size: FIRST,
            pause: Duration::ZERO,
            paused_until: now,
        }
    }

    pub fn size(&self, now: Instant) -> usize {
        match now < self.paused_until {
            true => 0,
            false => self.size as usize,
        }
    }

    /// A line has its result. The times are in seconds.
    pub fn observe(&mut self, [waited, served]: [f64; 2]) {
        self.pause = Duration::ZERO;
        self.size = match waited - NOISE {
            // A line that never ran says nothing of the device.
            _ if served == 0.0 => (self.size + 1.0).min(self.size.max(FIRST)),
            queued if queued <= 0.0 => self.size + 1.0,
            queued if queued < served / 2.0 || self.size < LEAST => self.size + TRIM,
            _ => (self.size - TRIM).max(LEAST),
        }
        .min(MOST);
    }

    /// A line was turned away. Those that are turned away together count once.
    pub fn back_off(&mut self, now: Instant) {
        if now >= self.paused_until {
            self.size = (self.size / 2.0).max(1.0);
            self.pause = (2 * self.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            self.paused_until = now + self.pause;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn it_keeps_a_device_of_any_size_full_with_a_short_queue() {
        for places in [8, 64, 500] {
            let now = Instant::now();
            let (mut window, mut open) = (Window::new(now), VecDeque::new());
            // Each line takes one second, and each second serves the oldest.
            for second in 0..300 {
                open.resize(window.size(now).max(open.len()), second);
                assert!(second < 200 || (places..=3 * places).contains(&open.len()));
                for sent in open.drain(..places.min(open.len())) {
                    window.observe([f64::from(second - sent), 1.0]);
                }
            }
        }
    }

    #[test]
    fn refusals_that_come_together_halve_it_once_and_later_ones_pause_it_for_longer() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut window = Window::new(start);
        (0..50).for_each(|ms| window.back_off(at(ms)));
        assert_eq!([249, 250].map(|ms| window.size(at(ms))), [0, 32]);
        window.back_off(at(250));
        assert_eq!([749, 750].map(|ms| window.size(at(ms))), [0, 16]);
    }
}
