//! Keeps a task running for each job that has not ended. All that a task needs is in the store, so
//! one that fails or is dropped is simply started again.

mod attempt;
mod finalize;
mod forecast;
mod queue;
mod result;
mod send;
mod settle;
mod validate;
mod window;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::{self, JoinSet};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::dispatch::Dispatch;
use crate::job::{Job, Status};
use crate::jobs::Jobs;
use crate::store;

const SWEEP_PERIOD: Duration = Duration::from_secs(60);
/// For a store that can't be opened, as when the last server has not quite stopped.
const REOPEN_PAUSE: Duration = Duration::from_secs(1);
/// For a job that its disk has failed.
const RESTART_PAUSE: Duration = Duration::from_secs(10);

pub async fn run(jobs: Arc<Jobs>, dispatch: Arc<dyn Dispatch>) {
    let mut tasks = JoinSet::new();
    let mut running = HashMap::<String, (task::Id, CancellationToken)>::new();
    let mut is_failing = false;
    loop {
        let listed = async {
            jobs.sweep().await?;
            jobs.store.if_present(store::jobs::unfinished).await
        };
        let listed = listed.await;
        let was_failing = std::mem::replace(&mut is_failing, listed.is_err());
        if let (Err(error), false) = (&listed, was_failing) {
            tracing::error!("can't run batch jobs, and will keep trying: {error:#}");
        }
        for job in listed.unwrap_or_default() {
            let is_cancelled = job.status == Status::Cancelling;
            let cancelled = running.get(&job.id).map(|(_, token)| token.clone());
            let (is_new, cancelled) = (cancelled.is_none(), cancelled.unwrap_or_default());
            if is_cancelled {
                cancelled.cancel();
            }
            if is_new {
                let (id, token) = (job.id.clone(), cancelled.clone());
                let task = tasks.spawn(supervise(jobs.clone(), dispatch.clone(), job, token));
                running.insert(id, (task.id(), cancelled));
            }
        }
        tokio::select! {
            () = jobs.changed.notified() => {}
            () = sleep(if is_failing { REOPEN_PAUSE } else { SWEEP_PERIOD }) => {}
            Some(ended) = tasks.join_next_with_id() => {
                let ended = ended.map_or_else(|error| error.id(), |(id, ())| id);
                running.retain(|_, (task, _)| *task != ended);
            }
        }
    }
}

async fn supervise(
    jobs: Arc<Jobs>,
    dispatch: Arc<dyn Dispatch>,
    job: Job,
    cancelled: CancellationToken,
) {
    let id = job.id.clone();
    // As a task of its own, so that a panic gets the pause too.
    let mut task = JoinSet::new();
    task.spawn(run_job(jobs.clone(), dispatch, job, cancelled));
    let error = match task.join_next().await {
        Some(Ok(Err(error))) => error,
        Some(Err(panic)) => panic.into(),
        Some(Ok(Ok(()))) | None => return,
    };
    tracing::error!(id, "a batch job is held up, and will go on: {error:#}");
    let cause = format!("the store of files and jobs failed: {error:#}");
    let note = move |job: &mut Job| job.waiting_for = Some(cause);
    let _ = (jobs
        .store
        .transact(move |sql| store::jobs::update(sql, &id, note)))
    .await;
    sleep(RESTART_PAUSE).await;
}

async fn run_job(
    jobs: Arc<Jobs>,
    dispatch: Arc<dyn Dispatch>,
    mut job: Job,
    cancelled: CancellationToken,
) -> Result<()> {
    if job.in_progress_at.is_none() {
        job = validate::validate(&jobs, job).await?;
    }
    if !job.status.has_ended() {
        job = settle::recover(&jobs, &job.id).await?;
        let id = job.id.clone();
        send::all(&jobs, dispatch, job, cancelled).await?;
        job = finalize::finalize(&jobs.store, id).await?;
    }
    let (counts, status) = (job.request_counts, job.status.name());
    tracing::info!(
        id = job.id,
        tenant = job.tenant,
        status,
        completed = counts.completed,
        failed = counts.failed,
        cost = job.usage.cost,
        "batch job ended"
    );
    Ok(())
}
