//! Writes a job's output file and error file, in the input's order, and ends the job.
//!
//! Every line is in one of the two. Until the last commit nothing has changed, so a crash just starts it again.

use std::fs;
use std::io::Write;

use anyhow::Result;

use super::result::Subject;
use crate::blocking;
use crate::file::File;
use crate::job::{Job, Status};
use crate::store::{Blob, Store, files, jobs, lines};

pub async fn finalize(store: &Store, id: String) -> Result<Job> {
    let enter = |job: &mut Job| job.enter(Status::Finalizing);
    let job = (store.transact(move |sql| jobs::update(sql, &id, enter))).await?;
    let (ours, described) = (store.clone(), job.clone());
    let [output, errors] = blocking(move || write(&ours, &described)).await?;
    let ended = store.transact(move |sql| {
        let keep = |written: Option<(File, Blob)>| -> Result<_> {
            let Some((file, blob)) = written else {
                return Ok(None);
            };
            files::insert(sql, &job.tenant, &file)?;
            blob.keep();
            Ok(Some(file.id))
        };
        let ids = (keep(output)?, keep(errors)?);
        lines::clear(sql, &job.id)?;
        jobs::update(sql, &job.id, |job| {
            (job.output_file_id, job.error_file_id) = ids;
            let counts = job.request_counts;
            job.request_counts.failed = counts.total - counts.completed;
            job.enter(match job.status {
                Status::Cancelling => Status::Cancelled,
                _ if counts.done() < counts.total => Status::Expired,
                _ => Status::Completed,
            });
        })
    });
    ended.await
}

/// A file that would be empty is left out.
fn write(store: &Store, job: &Job) -> Result<[Option<(File, Blob)>; 2]> {
    let source = fs::File::open(store.path(&job.source))?;
    let (mut output, mut errors) = (Blob::create(store)?, Blob::create(store)?);
    let (code, cause) = match job.status {
        Status::Cancelling => ("batch_cancelled", "the batch was cancelled first"),
        _ => ("batch_expired", "the batch's completion_window ended first"),
    };
    lines::each_with_result(&store.reader()?, &job.id, |line, result| {
        match result {
            Some((json, true)) => writeln!(output, "{json}")?,
            Some((json, false)) => writeln!(errors, "{json}")?,
            None => {
                let subject = Subject {
                    number: line.number,
                    custom_id: line.read(&source, &job.endpoint)?.custom_id,
                };
                writeln!(errors, "{}", subject.unsent(code, cause)?)?;
            }
        }
        Ok(())
    })?;
    let seal = |mut blob: Blob, kind: &str| -> Result<_> {
        if blob.bytes == 0 {
            return Ok(None);
        }
        let name = format!("{}_{kind}.jsonl", job.id);
        let file = blob.seal(name, File::OUTPUT, job.output_lifetime)?;
        Ok(Some((file, blob)))
    };
    Ok([seal(output, "output")?, seal(errors, "error")?])
}
