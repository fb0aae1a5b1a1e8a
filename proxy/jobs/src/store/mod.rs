//! A folder with the files' bytes, and an SQLite database of the rest. One server holds it at a time.

mod blob;
pub mod files;
pub mod jobs;
pub mod lines;

use std::fs::{self, TryLockError};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use brim_backend::{Error, ErrorKind};
use rusqlite::{Connection, OpenFlags};
use tokio::sync::Mutex;

pub use blob::Blob;

use crate::blocking;

const DATABASE: &str = "jobs.db";
const FILES: &str = "files";

/// A part of a list.
pub struct Page {
    /// The id that the last part ended with.
    pub after: Option<String>,
    pub limit: u32,
    pub is_ascending: bool,
}

impl Page {
    /// The end of a query whose second and third values are `after` and `limit`.
    fn sql(&self) -> &'static str {
        match self.is_ascending {
            true => "(?2 IS NULL OR id > ?2) ORDER BY id LIMIT ?3",
            false => "(?2 IS NULL OR id < ?2) ORDER BY id DESC LIMIT ?3",
        }
    }
}

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    /// The file is the folder's lock.
    open: Arc<Mutex<Option<(Connection, fs::File)>>>,
}

impl Store {
    /// It touches no file.
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            open: Arc::default(),
        }
    }

    /// Runs `work` as one transaction, which is on disk when this returns. It makes the folder if need be.
    pub async fn transact<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (mut open, store) = (self.open.clone().lock_owned().await, self.clone());
        blocking(move || {
            let (connection, _) = match &mut *open {
                Some(open) => open,
                closed => closed.insert(store.connect()?),
            };
            let transaction = connection.transaction()?;
            let made = work(&transaction)?;
            transaction.commit()?;
            Ok(made)
        })
        .await
    }

    /// The same, but with no folder it gives an empty value and makes none.
    pub async fn if_present<T: Default + Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let is_open = self.open.lock().await.is_some();
        match is_open
            || tokio::fs::metadata(self.folder.join(DATABASE))
                .await
                .is_ok()
        {
            true => self.transact(work).await,
            false => Ok(T::default()),
        }
    }

    /// For a long read, which must not hold up the others.
    pub fn reader(&self) -> Result<Connection> {
        let (path, flags) = (self.folder.join(DATABASE), OpenFlags::SQLITE_OPEN_READ_ONLY);
        Ok(Connection::open_with_flags(path, flags)?)
    }

    /// `id` must come from the database, and never from a client.
    pub fn path(&self, id: &str) -> PathBuf {
        self.folder.join(FILES).join(id)
    }

    /// Removes the files that have expired, and the jobs that ended before `ended_before`.
    pub async fn sweep(&self, ended_before: i64) -> Result<()> {
        let expired = self.if_present(move |sql| {
            jobs::forget(sql, ended_before)?;
            files::forget_expired(sql)
        });
        for id in expired.await? {
            // What is left here is removed at the next start.
            let _ = tokio::fs::remove_file(self.path(&id)).await;
        }
        Ok(())
    }

    fn connect(&self) -> Result<(Connection, fs::File)> {
        let name = self.folder.display();
        let mut folder = fs::DirBuilder::new();
        // It holds prompts and answers.
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut folder, 0o700);
        let made = folder.recursive(true).create(self.folder.join(FILES));
        let lock = made.and_then(|()| fs::File::create(self.folder.join("lock")));
        let lock = lock.with_context(|| format!("can't write to {name} (jobs.path)"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(Error::new(
                ErrorKind::Stopping,
                format!("another server is using {name}; give each its own jobs.path"),
            )),
            locked => locked?,
        }
        let mut connection = Connection::open(self.folder.join(DATABASE))?;
        connection.execute_batch(
            "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
             PRAGMA journal_size_limit = 16000000;",
        )?;
        let transaction = connection.transaction()?;
        match transaction.pragma_query_value(None, "user_version", |row| row.get(0))? {
            0_i64 => transaction.execute_batch(include_str!("schema.sql"))?,
            1 => {}
            format => bail!("{name} has format {format}, which needs a newer brim"),
        }
        transaction.commit()?;
        // A crash leaves these behind.
        for entry in fs::read_dir(self.folder.join(FILES))? {
            let entry = entry?;
            let id = entry.file_name().to_string_lossy().into_owned();
            if Blob::is_id(&id) && !files::exists(&connection, &id)? {
                fs::remove_file(entry.path())?;
            }
        }
        Ok((connection, lock))
    }
}
