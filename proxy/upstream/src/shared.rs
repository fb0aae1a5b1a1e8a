//! What a model's requests have in common: its scheduler, its replicas and its settings.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use brim_accounting::Books;
use brim_batcher::Tenant;
use brim_schedule::{Scheduler, lock};
use tokio::sync::watch;

use crate::server::Server;
use crate::wire::Facts;

/// All of these can change while the model is served.
pub struct Settings {
    pub batching: brim_batcher::Settings,
    /// Empty on a server that needs no key.
    pub tenants: Vec<Tenant>,
    /// A request whose client takes nothing for this long is dropped.
    pub reader_timeout: Duration,
}

/// The way to one replica.
pub struct Link {
    pub server: Arc<Server>,
    pub books: Arc<Books>,
    /// `None` until it has said what it serves.
    pub facts: watch::Sender<Option<Arc<Facts>>>,
}

pub struct Shared {
    pub name: String,
    /// In the order of the scheduler's replicas. There is at least one.
    pub links: Vec<Link>,
    pub scheduler: Mutex<Scheduler>,
    pub settings: watch::Sender<Settings>,
    /// True once requests must end. Each request's task holds a receiver.
    pub stopping: watch::Sender<bool>,
}

impl Shared {
    /// The server's clock.
    pub fn now(&self) -> Duration {
        self.links[0].books.now()
    }

    pub fn scheduler(&self) -> MutexGuard<'_, Scheduler> {
        lock(&self.scheduler)
    }
}
