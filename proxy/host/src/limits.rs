//! What the host lets the process use.

use std::path::Path;

use anyhow::{Context, Result};

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, Into::into)
}

/// Each stream is a socket, and the usual limit of 1,024 is a soft one.
pub fn raise_open_files() {
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("can't raise the limit on open files: {error}");
    }
}

/// A write past the limit on a file's size then fails as it would on a full disk. It must be called
/// in a Tokio runtime, whose handler stays for good.
pub fn survive_file_size_limit() -> Result<()> {
    #[cfg(unix)]
    drop(tokio::signal::unix::signal(
        rustix::process::Signal::XFSZ.as_raw().into(),
    )?);
    Ok(())
}

/// It leaves the file as it was.
pub fn check_writable(path: &Path) -> Result<()> {
    let existed = path.exists();
    std::fs::File::options()
        .create(true)
        .append(true)
        .open(path)
        .with_context(|| format!("can't write {}", path.display()))?;
    if !existed {
        std::fs::remove_file(path)?;
    }
    Ok(())
}
