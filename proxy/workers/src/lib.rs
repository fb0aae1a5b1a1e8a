//! Runs blocking work, such as parsing and tokenizing, where it can't stall other requests' streams.
//!
//! The gateway and the backends share one [`Workers`], so its limits bound the cores and the memory
//! that such work takes in the whole server. No tenant can take more than half of any lane.

mod threads;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use brim_backend::Error;
use tokio::sync::Semaphore;

use threads::Pool;

/// A body this small is parsed faster than it could be handed to another thread.
pub const INLINE_BYTES: usize = 16 << 10;
/// A body or a job over this size counts as large.
pub const LARGE_BYTES: usize = 64 << 10;
/// A tenant whose jobs take more than one part in this many of a core runs them at a low priority.
const CORE_PARTS: u32 = 5;
/// How far a tenant may run ahead of that share.
const BURST: Duration = Duration::from_millis(100);
/// How long a tenant stays at a low priority after its last job, at most.
const LONGEST_DEBT: Duration = Duration::from_secs(10);

/// Jobs queue only behind others of their lane.
#[derive(Clone, Copy)]
enum Lane {
    Small,
    Large,
    Grammar,
    Urgent,
}

/// The most jobs at once in each lane.
const LANE_JOBS: [usize; 4] = [8, 2, 2, 8];

type Lanes = [Arc<Semaphore>; 4];

/// A handle that runs jobs for one tenant. The default one is for the server's own pages.
#[derive(Clone)]
pub struct Workers {
    lanes: Lanes,
    shares: Arc<Mutex<HashMap<Arc<str>, Arc<Share>>>>,
    share: Arc<Share>,
}

/// One tenant's use of the workers.
struct Share {
    lanes: Lanes,
    /// When its jobs so far would have ended, had they run at exactly its share of a core.
    paced_until: Mutex<Instant>,
}

impl Default for Share {
    fn default() -> Self {
        Self {
            lanes: LANE_JOBS.map(|jobs| Semaphore::new(jobs / 2).into()),
            paced_until: Instant::now().into(),
        }
    }
}

impl Share {
    fn is_overdrawn(&self) -> bool {
        *lock(&self.paced_until) > Instant::now() + BURST
    }

    fn charge(&self, started: Instant) {
        let mut paced_until = lock(&self.paced_until);
        let due = started.max(*paced_until) + started.elapsed() * CORE_PARTS;
        *paced_until = due.min(Instant::now() + LONGEST_DEBT);
    }
}

impl Default for Workers {
    fn default() -> Self {
        Self {
            lanes: LANE_JOBS.map(|jobs| Semaphore::new(jobs).into()),
            shares: Arc::default(),
            share: Arc::default(),
        }
    }
}

impl Workers {
    pub fn for_tenant(&self, tenant: &str) -> Self {
        let share = lock(&self.shares).entry(tenant.into()).or_default().clone();
        Self {
            share,
            ..self.clone()
        }
    }

    /// For work that grows with `bytes`. Small jobs don't queue behind large ones.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        match bytes > LARGE_BYTES {
            true => self.run_in(Lane::Large, work).await,
            false => self.run_in(Lane::Small, work).await,
        }
    }

    /// For compiling a grammar, whose size says little about its time.
    pub async fn run_grammar<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.run_in(Lane::Grammar, work).await
    }

    /// For work that an open stream is waiting on, which must not queue behind new requests.
    pub async fn run_urgent<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.run_in(Lane::Urgent, work).await
    }

    async fn run_in<T: Send + 'static>(
        &self,
        lane: Lane,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let enter = |lanes: &Lanes| lanes[lane as usize].clone().acquire_owned();
        // The job holds the permits, since it runs on even if its caller leaves.
        let permits = (enter(&self.share.lanes).await, enter(&self.lanes).await);
        let pool = match lane {
            Lane::Small | Lane::Urgent if !self.share.is_overdrawn() => Pool::Normal,
            Lane::Grammar => Pool::Deep,
            _ => Pool::Low,
        };
        let share = self.share.clone();
        let job = move || {
            let started = Instant::now();
            let result = work();
            share.charge(started);
            drop(permits);
            result
        };
        threads::run(pool, job).await?
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn a_tenant_with_many_stuck_jobs_leaves_room_for_another() {
        let workers = Workers::default();
        let mut releases = Vec::new();
        for _ in 0..32 {
            let ((release, stuck), greedy) = (mpsc::channel::<()>(), workers.for_tenant("greedy"));
            tokio::spawn(async move { greedy.run_grammar(move || Ok(stuck.recv())).await });
            releases.push(release);
        }
        tokio::task::yield_now().await;
        let other = workers.for_tenant("other");
        let job = tokio::time::timeout(Duration::from_secs(60), other.run_grammar(|| Ok(7)));
        assert_eq!(job.await.unwrap().unwrap(), 7);
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn only_the_tenant_that_is_over_its_share_runs_at_a_low_priority() {
        let niceness = || Ok(rustix::process::nice(0).unwrap());
        let workers = Workers::default();
        let (greedy, other) = (workers.for_tenant("greedy"), workers.for_tenant("other"));
        greedy.share.charge(Instant::now() - LONGEST_DEBT);
        let usual = niceness().unwrap();
        assert_eq!(other.run(0, niceness).await.unwrap(), usual);
        let lowered = (usual + threads::NICENESS).min(19);
        assert_eq!(greedy.run(0, niceness).await.unwrap(), lowered);
    }
}
