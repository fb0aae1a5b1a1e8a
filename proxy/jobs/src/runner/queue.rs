//! A job's lines that are yet to be sent, read from the store a page at a time.

use std::collections::VecDeque;

use anyhow::Result;

use crate::input::Line;
use crate::store::{Store, lines};

const PAGE: u64 = 256;

pub struct Queued {
    pub line: Line,
    /// How often the engine or an upstream has failed on it since the server started.
    pub faults: u8,
}

pub struct Queue {
    /// A line to be tried again is put back here.
    pub ready: VecDeque<Queued>,
    job: String,
    /// Where the next page starts, if there may be one.
    next_position: Option<u64>,
    /// So that lines which keep coming back don't keep the next page out.
    taken_since_page: u64,
}

impl Queue {
    pub fn new(job: &str) -> Self {
        Self {
            ready: VecDeque::new(),
            job: job.into(),
            next_position: Some(0),
            taken_since_page: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.ready.is_empty() && self.next_position.is_none()
    }

    pub async fn next(&mut self, store: &Store) -> Result<Option<Queued>> {
        let is_due = self.ready.is_empty() || self.taken_since_page >= PAGE;
        if let Some(from) = self.next_position.filter(|_| is_due) {
            let job = self.job.clone();
            let page = store.transact(move |sql| lines::pending(sql, &job, from, PAGE));
            let page = page.await?;
            self.next_position = page.last().map(|(position, _)| position + 1);
            let fresh = page.into_iter().map(|(_, line)| Queued { line, faults: 0 });
            self.ready.extend(fresh);
            self.taken_since_page = 0;
        }
        self.taken_since_page += 1;
        Ok(self.ready.pop_front())
    }
}
