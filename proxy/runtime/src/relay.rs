//! One task for each request. It runs the request's choices, and books the request when they have
//! all ended. It outlives the client, so that the work is booked however the request ends.

use brim_accounting::{Outcome, RequestTracker};
use brim_backend::{Error, Event, FinishReason, LAST_EVENT_TIMEOUT};
use futures::future::join_all;

use crate::choice::{Choice, Relay};

pub async fn run(relay: Relay, mut tracker: RequestTracker) {
    let mut choices: Vec<_> = (0..relay.job.choices())
        .map(|index| Choice::new(&relay, index, tracker.unserved()))
        .collect();
    // A step that never ends must not keep the server from stopping.
    let was_abandoned = tokio::select! {
        biased;
        _ = join_all(choices.iter_mut().map(Choice::run)) => false,
        () = tracker.abandoned() => true,
    };
    if was_abandoned {
        choices.iter_mut().for_each(Choice::abandon);
    }

    let mut used: Vec<_> = choices.iter().map(|choice| choice.usage.clone()).collect();
    let last = (choices.iter_mut().enumerate()).find_map(|(index, choice)| {
        Some((index, choice.held_finish.take()?, choice.stop_string()))
    });
    let mut reasons = used.iter().filter_map(|usage| usage.finish_reason);
    let outcome = match reasons.any(|reason| reason == FinishReason::Length) {
        true => Outcome::Length,
        false => Outcome::Stop,
    };
    drop(choices);
    let event = match (relay.failure.get().cloned(), last) {
        (None, Some((index, (delta, reason), stop_string))) => {
            let usage = Some(Box::new(tracker.finish(outcome, &used).await));
            Ok((
                index,
                Event::Finish {
                    delta,
                    reason,
                    stop_string,
                    usage,
                },
            ))
        }
        (failure, _) => {
            let (outcome, error) = failure.unwrap_or((Outcome::Failed, Error::stopping()));
            // A client that waited for the whole answer got none of it.
            if !relay.job.streamed {
                used.iter_mut().for_each(|usage| usage.tokens.output = 0);
            }
            tracker.refuse(outcome, &error);
            tracker.finish(outcome, &used).await;
            Err(error)
        }
    };
    // A stalled client learns why it was dropped if it ever reads again.
    let _ = relay.events.send_timeout(event, LAST_EVENT_TIMEOUT).await;
}
