//! How much of its quota each tenant has used: requests in flight, their rate, and dollars.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use brim_backend::{Error, ErrorKind};
use brim_ledger::Recorder;
use jiff::{Timestamp, ToSpan, civil::Date, tz::TimeZone};

use crate::account::Account;

#[derive(Default)]
struct Used {
    open: usize,
    /// When the requests so far would have ended, had they come at exactly the rate.
    paced_until: Duration,
    /// For the day and the month: its first date, and the dollars.
    spent: [(Date, f64); 2],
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
    pub fn from_ledger(ledger: &Recorder, by_charge: bool) -> Result<Self> {
        let usage = Self::default();
        for (index, (first, _)) in periods(Timestamp::now()).into_iter().enumerate() {
            for (tenant, usd) in
                ledger.spent_since(first.to_zoned(TimeZone::UTC)?.timestamp(), by_charge)?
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
        uptime: Duration,
        now: Timestamp,
    ) -> Result<(), Error> {
        let mut all = self.lock();
        let used = all.entry(tenant.clone()).or_default();
        let budgets = [
            ("max_usd_per_day", quota.max_usd_per_day),
            ("max_usd_per_month", quota.max_usd_per_month),
        ];
        for (((key, most), (first, next)), (since, usd)) in
            budgets.into_iter().zip(periods(now)).zip(used.spent).rev()
        {
            if let Some(most) = most.filter(|&most| most <= if since == first { usd } else { 0.0 })
            {
                let left = TimeZone::UTC
                    .to_datetime(now)
                    .duration_until(next.into())
                    .as_secs() as u64;
                return Err(Error::new(
                    ErrorKind::OverBudget(left + 1),
                    format!(
                        "this tenant has spent its {key} of ${most}, which starts again on {next} (UTC)"
                    ),
                ));
            }
        }
        if let Some(most) = quota.max_concurrent.filter(|&most| used.open >= most) {
            let problem = format!("this tenant is at its max_concurrent of {most} requests");
            return Err(Error::new(ErrorKind::RateLimited(1), problem));
        }
        if let Some(rate) = quota.requests_per_minute {
            // A minute's worth may come at once.
            let gap = Duration::from_secs_f64(60.0 / rate);
            let paced_until = used.paced_until.max(uptime) + gap;
            let early = paced_until
                .saturating_sub(uptime + gap.max(brim_meter::MINUTE) + Duration::from_micros(1));
            if !early.is_zero() {
                let wait = early.as_secs() + 1;
                let problem = format!("this tenant is over its requests_per_minute of {rate}");
                return Err(Error::new(ErrorKind::RateLimited(wait), problem));
            }
            used.paced_until = paced_until;
        }
        used.open += 1;
        Ok(())
    }

    pub fn end(&self, tenant: &str, usd: f64, now: Timestamp) {
        if let Some(used) = self.lock().get_mut(tenant) {
            used.open -= 1;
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
    use crate::account::Quota;

    fn account(quota: Quota) -> Account {
        Account {
            quota,
            ..Account::default()
        }
    }

    #[test]
    fn a_minutes_requests_may_come_at_once_and_then_only_at_the_rate() {
        let (usage, account) = (
            QuotaUsage::default(),
            account(Quota {
                requests_per_minute: Some(7.0),
                ..Quota::default()
            }),
        );
        let begin =
            |second| usage.begin(&account, Duration::from_secs(second), Timestamp::UNIX_EPOCH);
        assert_eq!((0..20).filter(|_| begin(0).is_ok()).count(), 7);
        assert_eq!(begin(0).unwrap_err().kind, ErrorKind::RateLimited(9));
        assert_eq!(
            (1..=600).filter(|&second| begin(second).is_ok()).count(),
            70
        );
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
            let now = time.parse().unwrap();
            usage
                .begin(&account, Duration::ZERO, now)
                .map_err(|error| error.kind)?;
            usage.end("default", 1.0, now);
            Ok(())
        };
        assert_eq!(spend("2026-12-29T10:00Z"), Ok(()));
        assert_eq!(spend("2026-12-29T23:59Z"), Err(ErrorKind::OverBudget(61)));
        assert_eq!(spend("2026-12-30T00:00Z"), Ok(()));
        assert_eq!(spend("2026-12-31T23:00Z"), Err(ErrorKind::OverBudget(3601)));
        assert_eq!(spend("2027-01-01T00:00Z"), Ok(()));
    }
}
