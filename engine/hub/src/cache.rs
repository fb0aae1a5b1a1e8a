//! One model's folder in the Hugging Face cache, laid out as `huggingface_hub` lays it out, so that
//! brim and transformers share their downloads.

use std::fs;
use std::io::Result;
use std::path::{Path, PathBuf};

pub struct Cache(PathBuf);

/// The path, with the folders above it made.
fn ready(path: PathBuf) -> Result<PathBuf> {
    path.parent().map(fs::create_dir_all).transpose()?;
    Ok(path)
}

impl Cache {
    pub fn of(root: &Path, model: &str) -> Self {
        Self(root.join(format!("models--{}", model.replace('/', "--"))))
    }

    /// The commit that the main branch was at, if its config is here.
    pub fn commit(&self) -> Option<String> {
        let commit = fs::read_to_string(self.0.join("refs/main")).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| self.path(commit, "config.json").exists())
    }

    pub fn set_commit(&self, commit: &str) -> Result<()> {
        fs::write(ready(self.0.join("refs/main"))?, commit)
    }

    pub fn path(&self, commit: &str, file: &str) -> PathBuf {
        self.0.join("snapshots").join(commit).join(file)
    }

    /// An empty file that says that the commit has no such file.
    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.0.join(".no_exist").join(commit).join(file)
    }

    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).exists()
    }

    pub fn set_absent(&self, commit: &str, file: &str) -> Result<()> {
        fs::write(ready(self.absence(commit, file))?, "")
    }

    /// Where the content with that ETag is kept, for every commit that has it.
    pub fn blob(&self, etag: &str) -> Result<PathBuf> {
        ready(self.0.join("blobs").join(etag))
    }

    /// Gives a blob its name in a commit.
    pub fn link(&self, etag: &str, commit: &str, file: &str) -> Result<PathBuf> {
        let path = ready(self.path(commit, file))?;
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
        Ok(path)
    }
}
