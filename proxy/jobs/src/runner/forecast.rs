//! When a job will end, what it will cost, and whether its window is at risk. Times are in seconds.

use std::collections::VecDeque;

use crate::job::Job;

/// The share of the window that is left free at each end of a job's schedule.
const MARGIN: f64 = 0.1;
/// The expected end goes by the pace over this long.
const RECENT: i64 = 600;

/// Whether the job is behind an even pace that would end it a margin early. Lines rise in class only
/// while it is, so a job takes no more from other traffic than its window needs.
pub fn is_at_risk(job: &Job, now: i64) -> bool {
    let passed = (now - job.created_at) as f64 / (job.expires_at - job.created_at) as f64;
    let due = (passed - MARGIN) / (1.0 - 2.0 * MARGIN);
    (job.request_counts.done() as f64) < due * job.request_counts.total as f64
}

/// How many answers the job had at each recent second.
#[derive(Default)]
pub struct Pace(VecDeque<(i64, u64)>);

impl Pace {
    /// Answers a second. Bad lines are left out, since they take no time.
    pub fn observe(&mut self, now: i64, answers: u64) -> Option<f64> {
        if self.0.back().is_none_or(|&(at, _)| at < now) {
            self.0.push_back((now, answers));
        }
        self.0.retain(|&(at, _)| at >= now - RECENT);
        let &(then, had) = self.0.front()?;
        (now > then && answers > had).then(|| (answers - had) as f64 / (now - then) as f64)
    }
}

pub fn show(job: &mut Job, now: i64, answers_a_second: Option<f64>) {
    let counts = job.request_counts;
    let left = counts.total.saturating_sub(counts.done()) as f64;
    job.expected_at = answers_a_second.map(|pace| now + (left / pace).ceil() as i64);
    job.expected_cost =
        (counts.completed > 0).then(|| job.usage.cost * (1.0 + left / counts.completed as f64));
    job.at_risk = is_at_risk(job, now);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(completed: u64) -> Job {
        let mut job = Job::default();
        (job.expires_at, job.usage.cost) = (1000, 2.0);
        (job.request_counts.total, job.request_counts.completed) = (800, completed);
        job
    }

    #[test]
    fn a_job_is_at_risk_only_while_it_is_behind_its_schedule() {
        for (now, completed, expected) in [
            (99, 0, false),
            (110, 0, true),
            (500, 401, false),
            (500, 399, true),
            (901, 799, true),
        ] {
            assert_eq!(is_at_risk(&job(completed), now), expected, "{now}");
        }
    }

    #[test]
    fn the_forecast_goes_by_the_recent_pace() {
        let mut pace = Pace::default();
        assert_eq!(pace.observe(0, 0), None);
        assert_eq!(pace.observe(100, 100), Some(1.0));
        let mut job = job(200);
        show(&mut job, 700, pace.observe(700, 200));
        assert_eq!(
            (job.expected_at, job.expected_cost),
            (Some(4300), Some(8.0))
        );
    }
}
