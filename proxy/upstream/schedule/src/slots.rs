//! Finds how many requests an upstream runs at once, where it doesn't say. Past that it queues them itself,
//! and brim can no longer put them in order.

/// Steps in a row that computed no prompt, though one was overdue.
const EVIDENCE: usize = 4;
/// For how many seconds the limit holds before one more request is tried. It doubles while that fails.
const HOLD: std::ops::Range<f64> = 2.0..64.0;

#[derive(Default)]
pub struct Slots {
    steps_passed_over: usize,
    /// The batch at which it was last full, and when.
    full: Option<(usize, f64)>,
    hold: f64,
}

impl Slots {
    pub fn most(&self, now: f64) -> usize {
        self.full.map_or(usize::MAX, |(size, at)| {
            size + usize::from(now > at + self.hold)
        })
    }

    pub fn observe_step(&mut self, size: usize, has_passed_over: bool, now: f64) {
        self.full.take_if(|(most, _)| size > *most);
        self.steps_passed_over = if has_passed_over {
            self.steps_passed_over + 1
        } else {
            0
        };
        if self.steps_passed_over >= EVIDENCE {
            self.hold = match self.full {
                Some((_, at)) if now > at + self.hold => (2.0 * self.hold).min(HOLD.end),
                Some(_) => self.hold,
                None => HOLD.start,
            };
            self.full = Some((size, now));
        }
    }
}
