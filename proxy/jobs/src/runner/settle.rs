//! Makes the store and the ledger agree, wherever a crash falls.
//!
//! 1. The answer is stored, as unsettled. No client can see it yet.
//! 2. It is booked. The ledger's commit is the moment at which the line is answered.
//! 3. It is settled, and counts in the job.
//!
//! After a crash the ledger decides: an unsettled answer that it has is settled, and any other is
//! thrown away and asked for again. So nothing is billed that is not stored, or given that is not billed.

use anyhow::Result;
use brim_accounting::PendingBooking;
use futures::future::join_all;
use rusqlite::Connection;

use crate::job::Job;
use crate::jobs::Jobs;
use crate::store::lines::{self, Unsettled};
use crate::store::{self, Store};

/// A line's result.
pub struct Finished {
    pub number: u64,
    pub json: String,
    /// Only an answer has one.
    pub booking: Option<Box<PendingBooking>>,
}

/// Takes a group of results through the three steps. `show` may then change the job.
pub async fn record(
    store: &Store,
    id: &str,
    mut results: Vec<Finished>,
    show: impl FnOnce(&mut Job) + Send + 'static,
) -> Result<Job> {
    let bookings = results.iter_mut().map(|result| result.booking.take());
    let bookings = Vec::from_iter(bookings);
    let answers = results.iter().zip(&bookings).map(|(result, booking)| {
        booking.as_ref().map(|booking| Unsettled {
            number: result.number,
            request_id: booking.id(),
            usage: booking.usage().into(),
        })
    });
    let (answers, job) = (Vec::from_iter(answers), id.to_owned());
    let stored = store.transact(move |sql| {
        for (result, answer) in results.iter().zip(&answers) {
            lines::add_result(sql, &job, result.number, answer.is_some(), &result.json)?;
            (answer.iter()).try_for_each(|answer| lines::add_unsettled(sql, &job, answer))?;
        }
        let failed = answers.iter().filter(|answer| answer.is_none()).count() as u64;
        store::jobs::update(sql, &job, |job| job.request_counts.failed += failed)
    });
    stored.await?;
    join_all(bookings.into_iter().flatten().map(|one| one.commit())).await;
    let job = id.to_owned();
    store.transact(move |sql| settle(sql, &job, show)).await
}

/// Deals with the answers that an earlier run of the job left unsettled.
pub async fn recover(jobs: &Jobs, id: &str) -> Result<Job> {
    let job = id.to_owned();
    let unsettled = jobs.store.transact(move |sql| lines::unsettled(sql, &job));
    let mut unbooked = Vec::new();
    for answer in unsettled.await? {
        if !jobs.accounting.has_booked(answer.request_id).await? {
            unbooked.push(answer.number);
        }
    }
    let job = id.to_owned();
    let recovered = jobs.store.transact(move |sql| {
        for number in unbooked {
            lines::discard_result(sql, &job, number)?;
        }
        settle(sql, &job, |job| job.waiting_for = None)
    });
    recovered.await
}

fn settle(sql: &Connection, id: &str, show: impl FnOnce(&mut Job)) -> Result<Job> {
    let answers = lines::take_unsettled(sql, id)?;
    store::jobs::update(sql, id, |job| {
        for answer in answers {
            job.count_answer(answer.usage);
        }
        show(job);
    })
}
