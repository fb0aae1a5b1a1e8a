//! Amounts by the second, for the last few minutes.

use std::collections::VecDeque;
use std::ops::AddAssign;
use std::time::Duration;

pub const MINUTE: Duration = Duration::from_secs(60);
const KEPT_SECONDS: u64 = 300;

#[derive(Clone, Debug, Default)]
pub struct Recent<T> {
    seconds: VecDeque<(u64, T)>,
}

impl<T: AddAssign + Copy + Default> Recent<T> {
    pub fn add(&mut self, now: Duration, amounts: T) {
        let now = now.as_secs();
        match self.seconds.back_mut() {
            Some((second, sum)) if *second >= now => *sum += amounts,
            _ => {
                self.seconds
                    .retain(|(second, _)| second + KEPT_SECONDS > now);
                self.seconds.push_back((now, amounts));
            }
        }
    }

    pub fn last_minute(&self, now: Duration) -> T {
        self.spans(now, MINUTE).next().unwrap_or_default()
    }

    /// The sum over each `span` back from `now`, newest first.
    pub fn spans(&self, now: Duration, span: Duration) -> impl Iterator<Item = T> {
        let (now, span) = (now.as_secs(), span.as_secs());
        (0..KEPT_SECONDS.min(now + 1).div_ceil(span)).map(move |index| {
            let mut sum = T::default();
            let within = self
                .seconds
                .iter()
                .filter(|(second, _)| now.saturating_sub(*second) / span == index);
            within.for_each(|&(_, amounts)| sum += amounts);
            sum
        })
    }
}
