//! One model's folder in the Hugging Face cache, laid out as `huggingface_hub` lays it out, so that
//! brim and transformers share their downloads.

use std::fs::{self, File, TryLockError};
use std::io::Result;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;

const LOCK_POLL: Duration = Duration::from_millis(50);
/// brim's own folder, beside `snapshots`.
const HEADERS: &str = "headers";

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// The hub's commit, for a model's folder or GGUF file in a cache.
pub fn commit_of(path: &Path) -> Option<String> {
    place_of(path).map(|(_, commit)| commit.into())
}

/// Whether it is only the start of a GGUF file.
pub fn is_header(path: &Path) -> bool {
    place_of(path).is_some_and(|(kind, _)| kind == HEADERS)
}

/// The kind of folder that holds it in a cache, and the commit.
fn place_of(path: &Path) -> Option<(&str, &str)> {
    // A GGUF file may be in a subfolder.
    let depth = if brim_gguf::is_gguf(path) {
        usize::MAX
    } else {
        1
    };
    path.ancestors().take(depth).find_map(|folder| {
        let mut names = folder.iter().rev().map(|name| name.to_str());
        let (commit, kind, model) = (names.next()??, names.next()??, names.next()??);
        (["snapshots", HEADERS].contains(&kind) && model.starts_with("models--"))
            .then_some((kind, commit))
    })
}

/// Another process never reads half of it.
pub fn replace(path: &Path, content: &[u8]) -> Result<()> {
    let unfinished = ready(path.with_file_name(format!(".{}.tmp", uuid::Uuid::new_v4())))?;
    fs::write(&unfinished, content)?;
    fs::rename(unfinished, path)
}

/// Adds the files under `folder`, with `prefix` before their names.
fn list(folder: &Path, prefix: &str, files: &mut Vec<String>) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            true => list(&entry.path(), &format!("{name}/"), files),
            false => files.push(name),
        }
    }
}

/// For a file that is a link to a blob.
pub fn etag_of(file: &Path) -> Option<String> {
    let blob = fs::read_link(file).ok()?;
    (blob.parent()?.ends_with("blobs")).then_some(blob.file_name()?.to_str()?.into())
}

/// The path, with the folders above it made.
fn ready(path: PathBuf) -> Result<PathBuf> {
    path.parent().map(fs::create_dir_all).transpose()?;
    Ok(path)
}

impl Cache {
    pub fn of(root: &Path, model: &str) -> Self {
        let name = format!("models--{}", model.replace('/', "--"));
        Self {
            folder: root.join(&name),
            locks: root.join(".locks").join(name),
        }
    }

    /// The commit that a branch or tag was at.
    pub fn reference(&self, revision: &str) -> Option<String> {
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| !commit.is_empty())
    }

    /// The same, if its config is here.
    pub fn commit(&self, revision: &str) -> Option<String> {
        (self.reference(revision))
            .filter(|commit| self.snapshot(commit).join("config.json").exists())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        replace(&self.folder.join("refs").join(revision), commit.as_bytes())
    }

    /// Where the starts of a commit's GGUF files are kept.
    pub fn headers(&self, commit: &str) -> PathBuf {
        self.folder.join(HEADERS).join(commit)
    }

    /// Those of a commit that are here, whole or as a header.
    pub fn files(&self, commit: &str) -> Vec<String> {
        let mut files = Vec::new();
        for folder in [self.snapshot(commit), self.headers(commit)] {
            list(&folder, "", &mut files);
        }
        files
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// Waits while another process fetches the blob. The lock ends with the file, or with the process.
    pub async fn lock(&self, etag: &str, name: &str) -> anyhow::Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        // Another user's lock may be open only to reading, which is enough.
        let file = (ready(path.clone()).and_then(File::create))
            .or_else(|error| File::open(&path).map_err(|_| error))
            .with_context(|| format!("can't write {}", path.display()))?;
        // Some network file systems have no locks. The hash still guards the blob.
        let is_taken = || matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        if is_taken() {
            tracing::info!("waiting for another process that is fetching {name}");
            while is_taken() {
                tokio::time::sleep(LOCK_POLL).await;
            }
        }
        Ok(file)
    }

    /// An empty file that says that the commit has no such file.
    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).exists()
    }

    pub fn set_absent(&self, commit: &str, file: &str) -> Result<()> {
        fs::write(ready(self.absence(commit, file))?, "")
    }

    /// Where the content with that ETag is kept, for every commit that has it.
    pub fn blob(&self, etag: &str) -> Result<PathBuf> {
        ready(self.folder.join("blobs").join(etag))
    }

    /// Gives a blob its name in a commit.
    pub fn link(&self, etag: &str, commit: &str, file: &str) -> Result<()> {
        let path = ready(self.snapshot(commit).join(file))?;
        if !path.exists() {
            // A link whose blob was deleted is in the way.
            let _ = fs::remove_file(&path);
            // Relative, so that the cache can be moved or mounted elsewhere.
            #[cfg(unix)]
            let linked = {
                let up = "../".repeat(1 + file.split('/').count());
                std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), &path)
            };
            #[cfg(not(unix))]
            let linked = fs::hard_link(self.blob(etag)?, &path);
            // Another process may have made it first.
            linked.or_else(|error| if path.exists() { Ok(()) } else { Err(error) })?;
        }
        Ok(())
    }
}
