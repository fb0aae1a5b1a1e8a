//! Finds a new job's lines and their order. Only a fault of the whole file fails the job.

use std::fs;
use std::io::{self, BufReader};

use anyhow::Result;

use crate::file::File;
use crate::job::{Job, Status};
use crate::jobs::Jobs;
use crate::options::MAX_LINES;
use crate::store::{self, Blob};
use crate::{blocking, input};

pub async fn validate(jobs: &Jobs, job: Job) -> Result<Job> {
    let _turn = jobs.scanning.acquire().await?;
    let (store, source) = (jobs.store.clone(), job.source.clone());
    let scanned = blocking(move || {
        let open = |id: &str| fs::File::open(store.path(id)).map(BufReader::new);
        let mut file = open(&source)?;
        if !input::is_utf16(&mut file)? {
            return Ok((input::scan(file)?, None));
        }
        let mut blob = Blob::create(&store)?;
        io::copy(&mut input::as_utf8(file), &mut blob)?;
        let mut copy = blob.seal(String::new(), File::INPUT, 0)?;
        // As if deleted: no client sees it, and it goes when the job ends.
        copy.expires_at = 0;
        Ok((input::scan(open(&copy.id)?)?, Some((copy, blob))))
    });
    let (lines, copy) = scanned.await?;
    let fault = match lines.len() {
        0 => Some(("empty_file", "the file has only blank lines".into())),
        1..=MAX_LINES => None,
        _ => Some((
            "too_many_requests",
            format!("the file is over the limit of {MAX_LINES} lines; split it"),
        )),
    };
    let validated = jobs.store.transact(move |sql| {
        if let Some((code, message)) = fault {
            return store::jobs::update(sql, &job.id, |job| job.fail(code, &message));
        }
        let mut source = job.source;
        if let Some((copy, blob)) = copy {
            store::files::insert(sql, &job.tenant, &copy)?;
            blob.keep();
            source = copy.id;
        }
        store::lines::insert(sql, &job.id, &lines)?;
        store::jobs::update(sql, &job.id, |job| {
            (job.source, job.request_counts.total) = (source, lines.len() as u64);
            job.enter(Status::InProgress);
        })
    });
    validated.await
}
