//! Which request goes to which replica and when, and whose the replica's time is. Time is an argument, in
//! seconds on the server's clock, and nothing here does I/O.

mod admission;
mod batch;
mod bypass;
mod learner;
mod lengths;
mod pool;
mod prefixes;
mod queue;
mod replica;
mod scheduler;
#[cfg(test)]
mod simulated;
mod slots;
mod timeline;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use batch::Progress;
pub use lengths::PromptSize;
pub use prefixes::prefix_hashes;
pub use queue::Job;
pub use replica::{Ending, Health, Replica, Status};
pub use scheduler::Scheduler;
pub use timeline::Timeline;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
