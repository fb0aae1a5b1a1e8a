//! How much of its quota each tenant has used: requests in flight, their rate, and dollars.
//!
//! It keeps only what was used. The limits come with each call, so a reload applies at once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use brim_backend::{Error, ErrorKind};
use brim_display::usd;
use brim_ledger::Recorder;
use brim_meter::ratio;
use jiff::{Timestamp, ToSpan, civil::Date, tz::TimeZone};
use uuid::Uuid;

use crate::account::{Account, Quota};

/// Rounding must not refuse what fits exactly.
const ROUNDING: f64 = 1.0 + 1e-9;

#[derive(Default)]
struct Used {
    /// The open requests, each with the dollars that are reserved for it.
    open: HashMap<Uuid, f64>,
    /// Their sum.
    reserved: f64,
    /// A leaky bucket: the requests in it, and when that was.
    bucket: (f64, Duration),
    /// For the day and the month: its first date, and the dollars.
    spent: [(Date, f64); 2],
}

/// One of a tenant's budgets, as it stands.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// "day" or "month".
    pub period: &'static str,
    pub most: f64,
    pub spent: f64,
    /// The period's first day, and the one after its last, in UTC.
    pub began: Date,
    pub renews: Date,
}

impl Budget {
    pub fn remaining(&self) -> f64 {
        (self.most - self.spent).max(0.0)
    }

    /// When the rest would be gone at the period's pace so far, if that is before it starts again.
    pub fn runs_out(&self, now: Timestamp) -> Option<Timestamp> {
        let in_utc = TimeZone::UTC.to_datetime(now);
        let passed = in_utc.duration_since(self.began.into()).as_secs_f64();
        let lasts = ratio(self.remaining(), self.spent)? * passed;
        let left = in_utc.duration_until(self.renews.into()).as_secs_f64();
        (lasts < left).then(|| now + Duration::from_secs_f64(lasts))
    }

    fn refusal(&self, problem: String, now: Timestamp) -> Error {
        let Self {
            period,
            most,
            renews,
            ..
        } = self;
        let wait = TimeZone::UTC
            .to_datetime(now)
            .duration_until((*renews).into());
        Error::new(
            ErrorKind::OverBudget(wait.as_secs() as u64 + 1),
            format!(
                "{problem} its max_usd_per_{period} of ${most}, which starts again on {renews} (UTC)"
            ),
        )
    }
}

impl Used {
    /// The month's comes first, since a refusal should give the longer wait.
    fn budgets(&self, quota: &Quota, now: Timestamp) -> impl Iterator<Item = Budget> + use<> {
        let limits = [
            ("day", quota.max_usd_per_day),
            ("month", quota.max_usd_per_month),
        ];
        let all = limits.into_iter().zip(periods(now)).zip(self.spent).rev();
        all.filter_map(|(((period, most), (first, renews)), (since, spent))| {
            Some(Budget {
                period,
                began: first,
                most: most?,
                spent: if since == first { spent } else { 0.0 },
                renews,
            })
        })
    }

    /// The requests in the bucket now.
    fn level(&self, per_minute: f64, uptime: Duration) -> f64 {
        let (level, then) = self.bucket;
        let leaked = uptime.saturating_sub(then).as_secs_f64() * per_minute / 60.0;
        (level.min(per_minute.max(1.0)) - leaked).max(0.0)
    }

    /// The bucket holds a minute's requests, so that many may come at once.
    fn count_request(&mut self, per_minute: f64, uptime: Duration) -> Result<(), Error> {
        let (then, size) = (self.bucket.1, per_minute.max(1.0));
        let level = self.level(per_minute, uptime) + 1.0;
        if level > size * ROUNDING {
            let wait = ((level - size) * 60.0 / per_minute).ceil() as u64;
            let problem = format!("this tenant is over its requests_per_minute of {per_minute}");
            return Err(Error::new(ErrorKind::RateLimited(wait), problem));
        }
        self.bucket = (level, uptime.max(then));
        Ok(())
    }
}

/// By tenant. Days and months are UTC's.
#[derive(Default)]
pub struct QuotaUsage(Mutex<HashMap<Arc<str>, Used>>);

/// The day and the month, each as its first date and the one after its last.
fn periods(now: Timestamp) -> [(Date, Date); 2] {
    let today = TimeZone::UTC.to_datetime(now).date();
    [(today, 1.day()), (today.first_of_month(), 1.month())]
        .map(|(first, length)| (first, first.saturating_add(length)))
}

impl QuotaUsage {
    /// Starts from what the ledger holds, so that a restart doesn't reset a budget.
    pub fn from_ledger(ledger: &Recorder, is_charged: impl Fn(&str) -> bool) -> Result<Self> {
        let usage = Self::default();
        for (index, (first, _)) in periods(Timestamp::now()).into_iter().enumerate() {
            for (tenant, usd) in
                ledger.spent_since(first.to_zoned(TimeZone::UTC)?.timestamp(), &is_charged)?
            {
                usage.lock().entry(tenant.into()).or_default().spent[index] = (first, usd);
            }
        }
        Ok(usage)
    }

    /// Admits a request or refuses it. Each success must be matched by one [`QuotaUsage::end`].
    pub fn begin(
        &self,
        Account { tenant, quota, .. }: &Account,
        id: Uuid,
        uptime: Duration,
        now: Timestamp,
    ) -> Result<(), Error> {
        let mut all = self.lock();
        let used = all.entry(tenant.clone()).or_default();
        if let Some(budget) = used.budgets(quota, now).find(|one| one.spent >= one.most) {
            return Err(budget.refusal("this tenant has spent".into(), now));
        }
        if let Some(most) = quota.max_concurrent.filter(|&most| used.open.len() >= most) {
            let problem = format!("this tenant is at its max_concurrent of {most} requests");
            return Err(Error::new(ErrorKind::RateLimited(1), problem));
        }
        if let Some(per_minute) = quota.requests_per_minute {
            used.count_request(per_minute, uptime)?;
        }
        used.open.insert(id, 0.0);
        Ok(())
    }

    pub fn budgets(&self, Account { tenant, quota, .. }: &Account, now: Timestamp) -> Vec<Budget> {
        let (all, unused) = (self.lock(), Used::default());
        all.get(tenant)
            .unwrap_or(&unused)
            .budgets(quota, now)
            .collect()
    }

    pub fn has_spare(&self, Account { tenant, quota, .. }: &Account, uptime: Duration) -> bool {
        let has_room = |used: f64, most: f64| used + 1.0 <= (most / 2.0).max(1.0);
        self.lock().get(tenant).is_none_or(|used| {
            (quota.max_concurrent).is_none_or(|most| has_room(used.open.len() as f64, most as f64))
                && (quota.requests_per_minute)
                    .is_none_or(|rate| has_room(used.level(rate, uptime), rate))
        })
    }

    /// Makes an open request's reservation `needed` dollars in all, if every budget has room for that.
    pub fn reserve(
        &self,
        Account { tenant, quota, .. }: &Account,
        id: Uuid,
        needed: f64,
        now: Timestamp,
    ) -> Result<(), Error> {
        let mut all = self.lock();
        let used = all.entry(tenant.clone()).or_default();
        let for_others = used.reserved - used.open.get(&id).unwrap_or(&0.0);
        let without_room_for = |amount: f64| {
            (used.budgets(quota, now)).find(|one| one.spent + amount > one.most * ROUNDING)
        };
        if let Some(budget) = without_room_for(needed) {
            let (needed, left) = (usd(needed), usd(budget.remaining()));
            let problem = format!(
                "this request could cost {needed}; lower max_tokens or n, or shorten the prompt. This tenant has {left} left of"
            );
            return Err(budget.refusal(problem, now));
        }
        if let Some(Budget { period, .. }) = without_room_for(needed + for_others) {
            let problem = format!(
                "this tenant's open requests could spend the rest of its max_usd_per_{period}; try again when they end, or lower max_tokens"
            );
            return Err(Error::new(ErrorKind::RateLimited(1), problem));
        }
        if let Some(reserved) = used.open.get_mut(&id) {
            (*reserved, used.reserved) = (needed, needed + for_others);
        }
        Ok(())
    }

    /// Replaces a request's reservation with what it spent.
    pub fn end(&self, tenant: &str, id: Uuid, usd: f64, now: Timestamp) {
        if let Some(used) = self.lock().get_mut(tenant) {
            used.reserved -= used.open.remove(&id).unwrap_or(0.0);
            // So that rounding errors don't add up.
            if used.open.is_empty() {
                used.reserved = 0.0;
            }
            for (spent, (first, _)) in used.spent.iter_mut().zip(periods(now)) {
                *spent = (first, usd + if spent.0 == first { spent.1 } else { 0.0 });
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Arc<str>, Used>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn account(quota: Quota) -> Account {
        Account {
            quota,
            ..Account::default()
        }
    }

    fn begin(usage: &QuotaUsage, per_minute: f64, second: u64) -> Result<(), ErrorKind> {
        let account = account(Quota {
            requests_per_minute: Some(per_minute),
            ..Quota::default()
        });
        let uptime = Duration::from_secs(second);
        let begun = usage.begin(&account, Uuid::now_v7(), uptime, Timestamp::UNIX_EPOCH);
        begun.map_err(|error| error.kind)
    }

    #[test]
    fn a_minutes_requests_may_come_at_once_and_then_only_at_the_rate() {
        let usage = QuotaUsage::default();
        let begin = |second| begin(&usage, 7.0, second);
        assert_eq!((0..20).filter(|_| begin(0).is_ok()).count(), 7);
        assert_eq!(begin(0), Err(ErrorKind::RateLimited(9)));
        assert_eq!(
            (1..=600).filter(|&second| begin(second).is_ok()).count(),
            70
        );
    }

    #[test]
    fn a_rate_that_is_raised_or_lowered_applies_from_the_next_request() {
        let usage = QuotaUsage::default();
        let admitted = |rate| (0..7000).filter(|_| begin(&usage, rate, 0).is_ok()).count();
        assert_eq!([0.1, 6000.0].map(admitted), [1, 5999]);
        assert_eq!(begin(&usage, 2.0, 0), Err(ErrorKind::RateLimited(30)));
        assert_eq!(begin(&usage, 2.0, 30), Ok(()));
        assert!(begin(&usage, 1e-300, 30).is_err());
    }

    #[test]
    fn a_days_budget_starts_again_at_midnight_and_a_months_on_the_first() {
        let quota = Quota {
            max_usd_per_day: Some(1.0),
            max_usd_per_month: Some(2.0),
            ..Quota::default()
        };
        let (usage, account) = (QuotaUsage::default(), account(quota));
        let spend = |time: &str| {
            let (id, now) = (Uuid::now_v7(), time.parse().unwrap());
            (usage.begin(&account, id, Duration::ZERO, now))
                .and_then(|()| usage.reserve(&account, id, 1.0, now))
                .map_err(|error| error.kind)?;
            usage.end("default", id, 1.0, now);
            Ok(())
        };
        assert_eq!(spend("2026-12-29T10:00Z"), Ok(()));
        assert_eq!(spend("2026-12-29T23:59Z"), Err(ErrorKind::OverBudget(61)));
        assert_eq!(spend("2026-12-30T00:00Z"), Ok(()));
        assert_eq!(spend("2026-12-31T23:00Z"), Err(ErrorKind::OverBudget(3601)));
        assert_eq!(spend("2027-01-01T00:00Z"), Ok(()));
    }

    #[test]
    fn a_budget_runs_out_only_if_its_pace_outruns_the_period() {
        let runs_out = |spent| {
            let budget = Budget {
                period: "month",
                most: 100.0,
                spent,
                began: Date::constant(2026, 11, 1),
                renews: Date::constant(2026, 12, 1),
            };
            let at = budget.runs_out("2026-11-11T00:00Z".parse().unwrap());
            at.map(|at| at.strftime("%d").to_string())
        };
        let found = [0.0, 30.0, 50.0, 120.0].map(runs_out);
        assert_eq!(found, [None, None, Some("21".into()), Some("11".into())]);
    }
}
