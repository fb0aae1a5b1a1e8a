//! When a request's next token is due. Times are seconds on the batcher's clock.
//!
//! TPOT is a mean, so tokens that come early leave slack for later ones. An answer may end at any
//! token, so the mean is held at every token.

use std::time::Duration;

use brim_meter::Targets;

/// The share of a target that the batcher may use. The rest is for the way to the client.
const TARGET_SHARE: f64 = 0.97;
/// In TPOT targets: the longest gap between two tokens, however much slack there is.
const MAX_GAP: f64 = 2.5;
/// In TPOT targets: the most lag that a sequence tries to make up.
const MAX_LAG: f64 = 6.0;

/// A request's own TPOT target counts as at least this many times its decode step alone, so that
/// one request can't keep everyone's batches tiny.
const MIN_OWN_TPOT: f64 = 2.0;

#[derive(Clone, Copy, Debug)]
pub struct Deadlines {
    pub arrived: f64,
    pub ttft: f64,
    /// Infinite if the device can't meet it even for this request alone.
    pub tpot: f64,
    requested_tpot: f64,
    /// The server's TPOT target.
    default_tpot: f64,
    /// Its TTFT target, or the server's if that is longer. Lateness is measured in this unit.
    max_wait: f64,
    /// The last token's time, and when the next is due if the mean is to meet the target.
    last_and_due: Option<(f64, f64)>,
}

pub fn with_headroom(target: Duration) -> f64 {
    TARGET_SHARE * target.as_secs_f64()
}

impl Deadlines {
    pub fn new(arrived: Duration, targets: Targets, defaults: Targets) -> Self {
        let tpot = with_headroom(targets.tpot);
        Self {
            arrived: arrived.as_secs_f64(),
            ttft: with_headroom(targets.ttft),
            tpot,
            requested_tpot: tpot,
            default_tpot: with_headroom(defaults.tpot),
            max_wait: with_headroom(targets.ttft.max(defaults.ttft)),
            last_and_due: None,
        }
    }

    /// Sets the TPOT to schedule for, given the seconds that this request's decode takes `alone`.
    pub fn adjust_tpot(&mut self, alone: f64) {
        self.tpot = if alone > self.requested_tpot {
            f64::INFINITY
        } else {
            self.requested_tpot
                .max(self.default_tpot.min(MIN_OWN_TPOT * alone))
        };
    }

    pub fn is_tighter_than_default(&self) -> bool {
        self.tpot < self.default_tpot
    }

    /// Settles for the server's TPOT target.
    pub fn relax(&mut self) {
        (self.requested_tpot, self.tpot) = (self.default_tpot, self.default_tpot);
    }

    /// -1 at arrival and 0 when the first token is due. After that it rises by 1 each `max_wait`.
    pub fn age(&self, now: f64) -> f64 {
        let late = now - self.first_token();
        late / if late > 0.0 { self.max_wait } else { self.ttft }
    }

    pub fn first_token(&self) -> f64 {
        self.arrived + self.ttft
    }

    pub fn next_token(&self, now: f64) -> f64 {
        match self.last_and_due {
            Some((last, due)) if self.tpot.is_finite() => due.min(last + MAX_GAP * self.tpot),
            _ => now + self.tpot,
        }
    }

    /// Whether it has gone without a token for as long as it would wait for its first.
    pub fn is_starved(&self, now: f64) -> bool {
        self.last_and_due
            .is_some_and(|(last, _)| now - last > self.max_wait)
    }

    pub fn on_token(&mut self, now: f64) {
        let tpot = if self.tpot.is_finite() {
            self.tpot
        } else {
            self.requested_tpot
        };
        let due = self
            .last_and_due
            .map_or(now, |(_, due)| due.max(now - MAX_LAG * tpot));
        self.last_and_due = Some((now, due + tpot));
    }

    /// Forgets the lag, after a pause that was not the scheduler's doing.
    pub fn restart(&mut self) {
        self.last_and_due = None;
    }
}
