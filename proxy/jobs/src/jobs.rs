//! What a tenant can do with its files and jobs. To it, another tenant's don't exist.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use brim_accounting::Accounting;
use brim_backend::{Error, ErrorKind};
use rusqlite::Connection;
use tokio::sync::{Notify, Semaphore};

use crate::dispatch::Dispatch;
use crate::file::File;
use crate::job::{Job, NewJob, Status};
use crate::options::{MAX_UNFINISHED_JOBS, Options};
use crate::runner;
use crate::store::{Page, Store, files, jobs};

/// The size of a tenant's open lines together. A longer line runs alone.
pub const OPEN_BYTES: u64 = 4 << 20;
/// For each tenant. Further uploads wait, since their bytes count against no limit until they end.
const UPLOADS: usize = 4;

pub struct Jobs {
    pub(crate) options: Options,
    pub(crate) store: Store,
    pub(crate) accounting: Arc<Accounting>,
    /// Wakes the runner.
    pub(crate) changed: Notify,
    /// One file is scanned at a time, which bounds the memory that takes.
    pub(crate) scanning: Semaphore,
    shares: Mutex<HashMap<String, Share>>,
}

/// What one tenant may hold at once.
#[derive(Clone)]
pub struct Share {
    pub open_bytes: Arc<Semaphore>,
    pub uploads: Arc<Semaphore>,
}

/// An error that was not written for a client is the store's.
pub fn for_client(error: anyhow::Error) -> Error {
    error.downcast().unwrap_or_else(|error| {
        let message = format!("the store of files and jobs failed: {error:#}");
        tracing::error!("{message}");
        Error::new(ErrorKind::Failed, message)
    })
}

fn missing(field: &str, what: &str, id: &str) -> Error {
    let problem = format!("there is no {what} {id:.80}");
    Error::in_field(ErrorKind::NotFound, field, problem)
}

impl Jobs {
    /// It touches no file.
    pub fn new(options: Options, accounting: Arc<Accounting>) -> Self {
        Self {
            store: Store::new(options.folder.clone()),
            options,
            accounting,
            changed: Notify::new(),
            scanning: Semaphore::new(1),
            shares: Mutex::default(),
        }
    }

    /// Runs every job, those from before a restart too. It never ends, and may be dropped at any moment.
    pub async fn run(self: Arc<Self>, dispatch: Arc<dyn Dispatch>) {
        runner::run(self, dispatch).await;
    }

    pub async fn file(&self, tenant: &str, id: &str) -> Result<File, Error> {
        let found = self.ask(tenant, id, files::find).await?;
        found.ok_or_else(|| missing("id", "file", id))
    }

    pub async fn files(
        &self,
        tenant: &str,
        purpose: Option<String>,
        page: Page,
    ) -> Result<Vec<File>, Error> {
        let tenant = tenant.to_owned();
        let list = move |sql: &Connection| files::list(sql, &tenant, purpose.as_deref(), &page);
        self.store.if_present(list).await.map_err(for_client)
    }

    pub async fn content(&self, tenant: &str, id: &str) -> Result<(File, tokio::fs::File), Error> {
        let file = self.file(tenant, id).await?;
        match tokio::fs::File::open(self.store.path(&file.id)).await {
            Ok(content) => Ok((file, content)),
            // It was deleted just now.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                Err(missing("id", "file", id))
            }
            Err(error) => Err(for_client(error.into())),
        }
    }

    /// A job that is reading it goes on.
    pub async fn delete_file(&self, tenant: &str, id: &str) -> Result<(), Error> {
        match self.ask(tenant, id, files::expire).await? {
            true => self.sweep().await.map_err(for_client),
            false => Err(missing("id", "file", id)),
        }
    }

    pub async fn create(&self, tenant: &str, new: NewJob) -> Result<Job, Error> {
        let (input, most) = (new.input_file_id.clone(), self.options.max_stored_bytes);
        let lifetime = self.options.lifetime(new.output_lifetime);
        let job = Job::new(tenant, new, lifetime)?;
        let created = self.ask(tenant, &input, move |sql, tenant, input| {
            let Some(file) = files::find(sql, tenant, input)? else {
                return Ok(None);
            };
            ensure!(
                file.purpose == File::INPUT,
                Error::invalid("input_file_id", "is a job's output, and not an upload")
            );
            let crowded = format!("this tenant is at its limit of {MAX_UNFINISHED_JOBS} open jobs");
            ensure!(
                jobs::count_unfinished(sql, tenant)? < MAX_UNFINISHED_JOBS,
                Error::new(ErrorKind::RateLimited(60), crowded)
            );
            files::check_room(sql, tenant, 0, most)?;
            jobs::save(sql, &job)?;
            Ok(Some(job))
        });
        let created = created.await?;
        self.changed.notify_one();
        created.ok_or_else(|| missing("input_file_id", "file", &input))
    }

    pub async fn job(&self, tenant: &str, id: &str) -> Result<Job, Error> {
        let found = self.ask(tenant, id, jobs::find).await?;
        found.ok_or_else(|| missing("id", "batch", id))
    }

    pub async fn jobs(&self, tenant: &str, page: Page) -> Result<Vec<Job>, Error> {
        let tenant = tenant.to_owned();
        let list = move |sql: &Connection| jobs::list(sql, &tenant, &page);
        self.store.if_present(list).await.map_err(for_client)
    }

    /// For the operator. It gives the one with that id, or else the open and the newest ones.
    pub async fn of_all_tenants(&self, id: Option<String>, limit: u32) -> Result<Vec<Job>, Error> {
        let list = move |sql: &Connection| jobs::latest(sql, id.as_deref(), limit);
        self.store.if_present(list).await.map_err(for_client)
    }

    pub async fn cancel(&self, tenant: &str, id: &str) -> Result<Job, Error> {
        let found = self.ask(tenant, id, |sql, tenant, id| {
            let mut found = jobs::find(sql, tenant, id)?;
            let is_open = |job: &Job| matches!(job.status, Status::Validating | Status::InProgress);
            if let Some(job) = found.as_mut().filter(|job| is_open(job)) {
                job.enter(Status::Cancelling);
                jobs::save(sql, job)?;
            }
            Ok(found)
        });
        let job = found.await?.ok_or_else(|| missing("id", "batch", id))?;
        self.changed.notify_one();
        match job.status {
            Status::Cancelling | Status::Cancelled => Ok(job),
            status => {
                let problem = format!("is too late to cancel; its status is {}", status.name());
                Err(Error::invalid("id", problem))
            }
        }
    }

    pub(crate) async fn sweep(&self) -> Result<()> {
        let ended_before = crate::now().saturating_sub(self.options.lifetime(None));
        self.store.sweep(ended_before).await
    }

    pub(crate) fn share(&self, tenant: &str) -> Share {
        let mut shares = self.shares.lock().unwrap_or_else(PoisonError::into_inner);
        let share = shares.entry(tenant.into()).or_insert_with(|| Share {
            open_bytes: Semaphore::new(OPEN_BYTES as usize).into(),
            uploads: Semaphore::new(UPLOADS).into(),
        });
        share.clone()
    }

    /// Runs `work` for one of a tenant's ids.
    async fn ask<T: Default + Send + 'static>(
        &self,
        tenant: &str,
        id: &str,
        work: impl FnOnce(&Connection, &str, &str) -> Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let (tenant, id) = (tenant.to_owned(), id.to_owned());
        let asked = self.store.if_present(move |sql| work(sql, &tenant, &id));
        asked.await.map_err(for_client)
    }
}
