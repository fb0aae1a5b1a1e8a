//! The threads that jobs run on. They start when needed and end when idle.

use std::io;
use std::sync::LazyLock;

use brim_backend::{Error, ErrorKind};
use tokio::runtime::{Builder, Runtime};

const STACK_BYTES: usize = 8 << 20;
/// Grammars are compiled by recursion, and an overflow ends the process. Only touched pages take memory.
const DEEP_STACK_BYTES: usize = 128 << 20;
/// At this, a thread gets a tenth of a core that the engine also wants.
#[cfg(target_os = "linux")]
pub const NICENESS: i32 = 10;

#[derive(Clone, Copy)]
pub enum Pool {
    Normal,
    Low,
    /// At a low priority, with a large stack.
    Deep,
}

/// A thread can't raise its priority again, so it stays in one pool.
static POOLS: LazyLock<[io::Result<Runtime>; 3]> = LazyLock::new(|| {
    let kinds: [(fn(), usize); 3] = [
        (|| (), STACK_BYTES),
        (lower_priority, STACK_BYTES),
        (lower_priority, DEEP_STACK_BYTES),
    ];
    kinds.map(|(on_start, stack_bytes)| {
        Builder::new_current_thread()
            .thread_name("brim-worker")
            .thread_stack_size(stack_bytes)
            .on_thread_start(on_start)
            .build()
    })
});

/// Only Linux keeps a priority for each thread.
fn lower_priority() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::nice(NICENESS);
}

pub async fn run<T: Send + 'static>(
    pool: Pool,
    job: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    let pool = POOLS[pool as usize].as_ref().map_err(failed)?;
    pool.spawn_blocking(job).await.map_err(failed)
}

fn failed(error: impl ToString) -> Error {
    Error::new(ErrorKind::Failed, error.to_string())
}
