//! A job's loop: send lines while the window has room, and record what comes back.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::attempt::{Attempt, Sender};
use super::forecast::{self, Pace};
use super::queue::Queue;
use super::settle;
use super::window::Window;
use crate::dispatch::Dispatch;
use crate::job::Job;
use crate::jobs::Jobs;
use crate::now;

/// How often the loop looks at the clock when no line ends.
const TICK: Duration = Duration::from_millis(250);
/// And how often it then brings the forecast up to date.
const FORECAST_PERIOD: Duration = Duration::from_secs(10);

/// Returns once every line has a result, or once the job has closed and its open lines have ended.
pub async fn all(
    jobs: &Jobs,
    dispatch: Arc<dyn Dispatch>,
    mut job: Job,
    cancelled: CancellationToken,
) -> Result<()> {
    let source = tokio::fs::File::open(jobs.store.path(&job.source)).await?;
    let sender = Arc::new(Sender {
        dispatch,
        job: job.clone(),
        source: Arc::new(Mutex::new(source.into_std().await)),
        open_bytes: jobs.share(&job.tenant).open_bytes,
        closed: cancelled.child_token(),
        cancelled,
    });
    let (mut queue, mut window) = (Queue::new(&job.id), Window::new(Instant::now()));
    let (mut pace, mut shown, mut waiting_for) = (Pace::default(), Instant::now(), None);
    // By class, so that starved flex lines don't keep out those that have risen.
    let (mut attempts, mut open) = (JoinSet::new(), [0_usize; 2]);
    loop {
        if now() >= job.expires_at {
            sender.closed.cancel();
        }
        let (is_closed, is_at_risk) = (
            sender.closed.is_cancelled(),
            forecast::is_at_risk(&job, now()),
        );
        let class = usize::from(is_at_risk);
        while !is_closed && open[class] < window.size(Instant::now()) {
            let (Some(queued), sender) = (queue.next(&jobs.store).await?, sender.clone()) else {
                break;
            };
            open[class] += 1;
            attempts.spawn(async move { (class, sender.attempt(queued, is_at_risk).await) });
        }
        if attempts.is_empty() && (is_closed || queue.is_empty()) {
            return Ok(());
        }

        let first = tokio::select! {
            Some(first) = attempts.join_next() => Some(first),
            () = sleep(TICK) => None,
        };
        let mut results = Vec::new();
        for ended in (first.into_iter()).chain(std::iter::from_fn(|| attempts.try_join_next())) {
            let (class, attempt) = ended?;
            open[class] -= 1;
            let error = match attempt? {
                Attempt::Finished(result, times) => {
                    window.observe(times);
                    results.push(result);
                    None
                }
                Attempt::Busy(queued, error) => {
                    queue.ready.push_back(queued);
                    Some(error)
                }
                Attempt::Faulted(queued, error) => {
                    queue.ready.push_front(queued);
                    Some(error)
                }
                Attempt::Withdrawn => None,
            };
            if error.is_some() {
                window.back_off(Instant::now());
            }
            waiting_for = error.map(|error| error.message);
        }

        let recent = pace.observe(now(), job.request_counts.completed);
        let has_news =
            !results.is_empty() || (&waiting_for, is_at_risk) != (&job.waiting_for, job.at_risk);
        if has_news || shown.elapsed() > FORECAST_PERIOD {
            let waiting_for = waiting_for.clone();
            let show = move |job: &mut Job| {
                forecast::show(job, now(), recent);
                job.waiting_for = waiting_for;
            };
            job = settle::record(&jobs.store, &job.id, results, show).await?;
            shown = Instant::now();
        }
    }
}
