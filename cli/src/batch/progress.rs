//! Follows a job to its end, through restarts of the server.

use std::time::Duration;

use anyhow::Result;
use brim_display::usd;
use brim_jobs::{Job, Status};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};

use super::client::{Client, Unavailable};

const POLL: Duration = Duration::from_millis(500);

pub async fn follow(client: &Client, mut job: Job) -> Result<Job> {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} lines, {wide_msg}")?;
    let (bar, mut is_down) = (ProgressBar::new(0).with_style(style), false);
    while !job.status.has_ended() {
        bar.set_length(job.request_counts.total);
        bar.set_position(job.request_counts.done());
        bar.set_message(if is_down {
            "waiting for the server".into()
        } else {
            outlook(&job)
        });
        tokio::time::sleep(POLL).await;
        match client.job(&job.id).await {
            Ok(newer) => (job, is_down) = (newer, false),
            Err(error) if error.is::<Unavailable>() => {
                if !std::mem::replace(&mut is_down, true) {
                    bar.suspend(|| tracing::warn!("{error:#}; still trying"));
                }
            }
            Err(error) => return Err(error),
        }
    }
    bar.finish_and_clear();
    Ok(job)
}

fn outlook(job: &Job) -> String {
    let (now, failed) = (
        jiff::Timestamp::now().as_second(),
        job.request_counts.failed,
    );
    let left = |at: i64| HumanDuration(Duration::from_secs((at - now).max(0).unsigned_abs()));
    let parts = [
        (job.status != Status::InProgress).then(|| job.status.name()),
        (failed > 0).then(|| format!("{failed} failed")),
        Some(format!("{} so far", usd(job.usage.cost))),
        job.expected_cost
            .map(|cost| format!("about {} in all", usd(cost))),
        job.expected_at.map(|at| format!("{} left", left(at))),
        job.waiting_for
            .as_ref()
            .map(|cause| format!("held up: {cause}")),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

pub fn summary(job: &Job) -> String {
    let (counts, charge) = (job.request_counts, job.usage.charge);
    format!(
        "{} {}: {} of {} lines answered, at a cost of {}{}",
        job.id,
        job.status.name(),
        counts.completed,
        counts.total,
        usd(job.usage.cost),
        charge.map_or(String::new(), |charge| format!(
            " and a charge of {}",
            usd(charge)
        )),
    )
}
