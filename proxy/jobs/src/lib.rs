//! Stored files, and the batch jobs that run their lines.
//!
//! [`Jobs`] is what the routes call. Its runner sends each line through a [`Dispatch`], and so knows
//! no API and no backend. `runner/settle.rs` is why a line is answered and billed once.

mod dispatch;
mod file;
mod input;
mod job;
mod jobs;
mod options;
mod runner;
mod store;
mod upload;

pub use dispatch::{Call, Dispatch, Reply};
pub use file::File;
pub use input::commonest_url;
pub use job::{Job, NewJob, Status};
pub use jobs::Jobs;
pub use options::Options;
pub use store::Page;
pub use upload::Upload;

/// In seconds since 1970.
fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
