//! Amounts by the second, for the last few minutes.

use std::collections::VecDeque;
use std::ops::AddAssign;
use std::time::Duration;

pub const MINUTE: Duration = Duration::from_secs(60);
pub const RECENT: Duration = Duration::from_secs(300);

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
                    .retain(|(second, _)| second + RECENT.as_secs() > now);
                self.seconds.push_back((now, amounts));
            }
        }
    }

    pub fn last_minute(&self, now: Duration) -> T {
        self.last(MINUTE, now)
    }

    pub fn last(&self, span: Duration, now: Duration) -> T {
        let mut sum = T::default();
        let within = self.by_age(now).filter(|(age, _)| *age < span);
        within.for_each(|(_, amounts)| sum += amounts);
        sum
    }

    /// Each second's amounts, with its age in whole seconds.
    pub fn by_age(&self, now: Duration) -> impl Iterator<Item = (Duration, T)> {
        let age = move |second| Duration::from_secs(now.as_secs().saturating_sub(second));
        (self.seconds.iter()).map(move |&(second, amounts)| (age(second), amounts))
    }
}
