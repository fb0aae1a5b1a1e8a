//! How a sequence's end is booked, and what its client is told.

use std::time::Duration;

use brim_accounting::Outcome;
use brim_backend::{Error, ErrorKind};
use brim_batcher::{Class, Ending, Refusal};

use crate::handle::StepLoopHandle;
use crate::refusal;

/// A short `max_queue_time` is meant to refuse early, not to cut off answers that have begun.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub type Failure = (Outcome, Error);

/// How long an answer that has begun may go with no progress.
pub fn longest_pause(class: Class, step_loop: &StepLoopHandle) -> Duration {
    let in_queue = step_loop.settings().batching.max_queue_time;
    match class {
        Class::Flex => in_queue,
        Class::Priority | Class::Default => in_queue.max(LONGEST_PAUSE),
    }
}

pub fn starved(pause: Duration) -> Failure {
    let message = format!(
        "other requests held the answer up for {pause:?} (batching.max_queue_ms); try again later"
    );
    (Outcome::Expired, Error::new(ErrorKind::Expired, message))
}

pub fn client_left() -> Failure {
    (
        Outcome::Cancelled,
        Error::new(ErrorKind::Failed, "the client left"),
    )
}

pub fn of_ending(
    ending: Result<Ending, Refusal>,
    step_loop: &StepLoopHandle,
) -> Result<Outcome, Failure> {
    let failed = |message: &str| Err((Outcome::Failed, Error::new(ErrorKind::Failed, message)));
    let refused = |refusal| Err((Outcome::Refused, refusal::refused("prompt", refusal)));
    match ending {
        Err(refusal) => refused(refusal),
        Ok(Ending::EndToken | Ending::Pooled) => Ok(Outcome::Stop),
        Ok(Ending::Length) => Ok(Outcome::Length),
        Ok(Ending::Cancelled) => Err((Outcome::Failed, Error::stopping())),
        Ok(Ending::Displaced) => refused(Refusal::QueueFull {
            max_queue: step_loop.settings().batching.max_queue,
        }),
        Ok(Ending::Expired) => Err((Outcome::Expired, Error::expired())),
        Ok(Ending::Crashed) => {
            failed("the engine crashed twice on this request alone; see the server's log")
        }
        Ok(Ending::Failed) => {
            failed("the engine failed, or the model's output was not finite; see the server's log")
        }
    }
}
