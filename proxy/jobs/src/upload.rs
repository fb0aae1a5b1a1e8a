//! A file on its way in. It goes to disk piece by piece, and dropping it leaves nothing behind.

use std::io::Write;

use brim_backend::{Error, ErrorKind};
use tokio::sync::OwnedSemaphorePermit;

use crate::blocking;
use crate::file::File;
use crate::jobs::{Jobs, for_client};
use crate::options::{MAX_FILE_BYTES, MAX_NAME_CHARACTERS};
use crate::store::{Blob, files};

pub struct Upload<'a> {
    jobs: &'a Jobs,
    tenant: String,
    filename: String,
    blob: Blob,
    _turn: Option<OwnedSemaphorePermit>,
}

impl<'a> Upload<'a> {
    pub async fn begin(jobs: &'a Jobs, tenant: &str, filename: &str) -> Result<Self, Error> {
        if filename.chars().nth(MAX_NAME_CHARACTERS).is_some() {
            let problem = format!("its name is over the limit of {MAX_NAME_CHARACTERS} characters");
            return Err(Error::invalid("file", problem));
        }
        let turn = jobs.share(tenant).uploads.acquire_owned().await.ok();
        let (store, owner) = (jobs.store.clone(), tenant.to_owned());
        let most = jobs.options.max_stored_bytes;
        let blob = jobs.store.transact(move |sql| {
            files::check_room(sql, &owner, 1, most)?;
            Blob::create(&store)
        });
        Ok(Self {
            jobs,
            tenant: tenant.into(),
            filename: filename.into(),
            blob: blob.await.map_err(for_client)?,
            _turn: turn,
        })
    }

    pub async fn write(mut self, piece: impl AsRef<[u8]> + Send + 'static) -> Result<Self, Error> {
        if self.blob.bytes + piece.as_ref().len() as u64 > MAX_FILE_BYTES {
            let problem = format!("is over the limit of {} MiB", MAX_FILE_BYTES >> 20);
            return Err(Error::in_field(ErrorKind::TooLarge, "file", problem));
        }
        let mut blob = self.blob;
        let written = blocking(move || Ok(blob.write_all(piece.as_ref()).map(|()| blob)?));
        self.blob = written.await.map_err(for_client)?;
        Ok(self)
    }

    /// `lifetime` is in seconds.
    pub async fn finish(self, lifetime: Option<i64>) -> Result<File, Error> {
        let (jobs, tenant, filename, mut blob) = (self.jobs, self.tenant, self.filename, self.blob);
        if blob.bytes == 0 {
            return Err(Error::invalid("file", "is empty"));
        }
        let (lifetime, most) = (
            jobs.options.lifetime(lifetime),
            jobs.options.max_stored_bytes,
        );
        let sealed = blocking(move || Ok((blob.seal(filename, File::INPUT, lifetime)?, blob)));
        let (file, blob) = sealed.await.map_err(for_client)?;
        let added = jobs.store.transact(move |sql| {
            files::check_room(sql, &tenant, file.bytes, most)?;
            files::insert(sql, &tenant, &file)?;
            blob.keep();
            Ok(file)
        });
        added.await.map_err(for_client)
    }
}
