//! Counts the requests that reached an upstream without going through brim.
//!
//! An upstream's gauge lags, and still counts a request for a while after brim has closed it. So it is
//! held against the most that brim has lately had there. That errs toward finding too few.

use std::collections::VecDeque;

/// In readings: how long an upstream may take to notice a closed connection.
const CANCEL_LAG: usize = 24;

#[derive(Default)]
pub struct Bypass {
    pub requests: f64,
    own: usize,
    /// Since the last reading.
    latest: Period,
    /// Between earlier readings, newest first.
    periods: VecDeque<Period>,
}

#[derive(Clone, Copy, Default)]
struct Period {
    most_own: usize,
    cancelled: usize,
}

impl Bypass {
    pub fn set_own(&mut self, requests: usize) {
        self.own = requests;
        self.latest.most_own = self.latest.most_own.max(requests);
    }

    pub fn add_cancelled(&mut self, requests: usize) {
        self.latest.cancelled += requests;
    }

    /// `gauge` is the upstream's count of running and waiting requests. It may be `lag` readings old.
    pub fn read(&mut self, gauge: f64, lag: usize) {
        let next = Period {
            most_own: self.own,
            cancelled: 0,
        };
        self.periods.truncate(CANCEL_LAG - 1);
        self.periods
            .push_front(std::mem::replace(&mut self.latest, next));
        let own = self
            .periods
            .iter()
            .take(lag + 1)
            .map(|period| period.most_own)
            .max();
        let cancelled: usize = self.periods.iter().map(|period| period.cancelled).sum();
        self.requests = (gauge - (own.unwrap_or(0) + cancelled) as f64).max(0.0);
    }
}

#[test]
fn a_gauge_that_lags_behind_brims_own_requests_finds_no_others() {
    let mut bypass = Bypass::default();
    let mut read = |own, cancelled, gauge| {
        bypass.set_own(own);
        bypass.add_cancelled(cancelled);
        bypass.read(gauge, 1);
        bypass.requests
    };
    assert_eq!(
        [
            read(3, 0, 3.0),
            read(0, 1, 3.0),
            read(0, 0, 3.0),
            read(0, 0, 1.0)
        ],
        [0.0; 4]
    );
    assert_eq!(read(2, 0, 7.0), 4.0);
    let later = std::iter::repeat_with(|| read(2, 0, 7.0)).nth(CANCEL_LAG);
    assert_eq!(later, Some(5.0));
}
