//! When a request's next token is due. Times are seconds on the batcher's clock.
//!
//! TPOT is a mean, so tokens that come early leave slack for later ones. An answer may end at any
//! token, so the mean is held at every token.

use std::time::Duration;

use brim_meter::Targets;

/// The share of a target that the batcher may use. The rest is for the way to the client.
const AIM: f64 = 0.97;
/// In TPOT targets: the longest gap between two tokens, however much slack there is.
const LONGEST_GAP: f64 = 2.5;
/// In TPOT targets: a stream that is further behind than this won't make it all up.
const DEEPEST_DEBT: f64 = 6.0;

/// In steps of a request alone: no request may hold everyone's steps shorter than this.
const TIGHTEST_OWN_TPOT: f64 = 2.0;

#[derive(Clone, Copy, Debug)]
pub struct Deadlines {
    pub arrived: f64,
    pub ttft: f64,
    /// Infinite if the device can't meet it even for this request alone.
    pub tpot: f64,
    asked_tpot: f64,
    /// The server's own target, which a request's must not be able to undercut without bound.
    usual_tpot: f64,
    /// The unit of lateness: its TTFT target, or the server's if that is longer.
    patience: f64,
    /// The last token's time, and when the next one is due for the mean's sake.
    last_and_due: Option<(f64, f64)>,
}

pub fn aimed(target: Duration) -> f64 {
    AIM * target.as_secs_f64()
}

impl Deadlines {
    pub fn new(arrived: Duration, targets: Targets, usual: Targets) -> Self {
        let tpot = aimed(targets.tpot);
        Self {
            arrived: arrived.as_secs_f64(),
            ttft: aimed(targets.ttft),
            tpot,
            asked_tpot: tpot,
            usual_tpot: aimed(usual.tpot),
            patience: aimed(targets.ttft.max(usual.ttft)),
            last_and_due: None,
        }
    }

    /// Drops the TPOT target for as long as a step of this request alone takes longer.
    pub fn heed(&mut self, alone: f64) {
        self.tpot = if alone > self.asked_tpot {
            f64::INFINITY
        } else {
            self.asked_tpot
                .max(self.usual_tpot.min(TIGHTEST_OWN_TPOT * alone))
        };
    }

    pub fn is_tighter_than_usual(&self) -> bool {
        self.tpot < self.usual_tpot
    }

    /// Settles for the server's TPOT target.
    pub fn relax(&mut self) {
        (self.asked_tpot, self.tpot) = (self.usual_tpot, self.usual_tpot);
    }

    /// Minus one at arrival and zero at its first token's deadline; then it rises by one for each
    /// spell of its patience.
    pub fn age(&self, now: f64) -> f64 {
        let late = now - self.first_token();
        late / if late > 0.0 { self.patience } else { self.ttft }
    }

    pub fn first_token(&self) -> f64 {
        self.arrived + self.ttft
    }

    pub fn next_token(&self, now: f64) -> f64 {
        match self.last_and_due {
            Some((last, due)) if self.tpot.is_finite() => due.min(last + LONGEST_GAP * self.tpot),
            _ => now + self.tpot,
        }
    }

    /// Whether it has gone without a token for as long as it would wait for its first.
    pub fn is_starved(&self, now: f64) -> bool {
        self.last_and_due
            .is_some_and(|(last, _)| now - last > self.patience)
    }

    pub fn token(&mut self, now: f64) {
        let tpot = if self.tpot.is_finite() {
            self.tpot
        } else {
            self.asked_tpot
        };
        let owed = self
            .last_and_due
            .map_or(now, |(_, due)| due.max(now - DEEPEST_DEBT * tpot));
        self.last_and_due = Some((now, owed + tpot));
    }

    /// Forgets a delay that was the reader's own.
    pub fn restart(&mut self) {
        self.last_and_due = None;
    }
}
