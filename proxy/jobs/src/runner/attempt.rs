//! One attempt at one line, and whether its error is worth another.

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use brim_backend::{Error, ErrorKind};
use tokio::sync::{Mutex, Semaphore};
use tokio_util::sync::CancellationToken;

use super::queue::Queued;
use super::result::Subject;
use super::settle::Finished;
use crate::blocking;
use crate::dispatch::{Call, Dispatch, Reply};
use crate::job::Job;
use crate::jobs::OPEN_BYTES;

/// For a line that the engine or an upstream fails on.
const ATTEMPTS: u8 = 3;

/// What a job's attempts share.
pub struct Sender {
    pub dispatch: Arc<dyn Dispatch>,
    pub job: Job,
    /// Its lock is fair, so lines go out in their order.
    pub source: Arc<Mutex<File>>,
    pub open_bytes: Arc<Semaphore>,
    pub closed: CancellationToken,
    pub cancelled: CancellationToken,
}

pub enum Attempt {
    /// With the seconds that it waited, and those for which it was served.
    Finished(Finished, [f64; 2]),
    /// The server can't take it now. It is not the line's fault.
    Busy(Queued, Error),
    /// It may be the line's fault.
    Faulted(Queued, Error),
    Withdrawn,
}

impl Sender {
    pub async fn attempt(&self, mut queued: Queued, is_at_risk: bool) -> Result<Attempt> {
        let (line, began) = (queued.line, Instant::now());
        let room = (self.open_bytes).acquire_many(line.bytes.min(OPEN_BYTES) as u32);
        let Some(_room) = self.closed.run_until_cancelled(room).await.transpose()? else {
            return Ok(Attempt::Withdrawn);
        };
        let (file, endpoint) = (
            self.source.clone().lock_owned().await,
            self.job.endpoint.clone(),
        );
        let content = blocking(move || Ok(line.read(&file, &endpoint)?)).await?;
        let subject = Subject {
            number: line.number,
            custom_id: content.custom_id,
        };
        let finished = |json, booking| Finished {
            number: line.number,
            json,
            booking,
        };
        let failed = |json| Attempt::Finished(finished(json, None), [0.0; 2]);
        let body = match content.body {
            Ok(body) => body,
            Err(problem) => return subject.unsent("invalid_line", &problem).map(failed),
        };
        let call = Call {
            tenant: self.job.tenant.clone(),
            job_id: self.job.id.clone(),
            endpoint: self.job.endpoint.clone(),
            body,
            is_at_risk,
            closed: self.closed.clone(),
            cancelled: self.cancelled.clone(),
        };
        Ok(match self.dispatch.send(call).await {
            Reply::Answer(body, booking) => {
                let served = booking.served().as_secs_f64();
                let times = [began.elapsed().as_secs_f64() - served, served];
                let json = subject.answered(booking.id(), &body)?;
                Attempt::Finished(finished(json, Some(booking)), times)
            }
            Reply::Error(error, ..) if self.will_pass(error.kind) => Attempt::Busy(queued, error),
            Reply::Error(error, 500.., _) if queued.faults + 1 < ATTEMPTS => {
                queued.faults += 1;
                Attempt::Faulted(queued, error)
            }
            Reply::Error(error, status, body) => failed(subject.refused(&error, status, &body)?),
            Reply::Withdrawn => Attempt::Withdrawn,
        })
    }

    fn will_pass(&self, kind: ErrorKind) -> bool {
        match kind {
            ErrorKind::QueueFull
            | ErrorKind::Overloaded(_)
            | ErrorKind::RateLimited(_)
            | ErrorKind::Expired
            | ErrorKind::LedgerFailing
            | ErrorKind::Stopping
            | ErrorKind::Upstream {
                status: 429 | 503, ..
            } => true,
            ErrorKind::OverBudget(renews_in) => {
                crate::now().saturating_add_unsigned(renews_in) < self.job.expires_at
            }
            _ => false,
        }
    }
}
