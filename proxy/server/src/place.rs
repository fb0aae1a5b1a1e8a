//! One of this machine's devices: its step thread, and the memory that its models have loaded.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use anyhow::{Context, Result};
use brim_accounting::Books;
use brim_meter::Prices;
use brim_runtime::{Device, Turn};
use futures::future::BoxFuture;
use tokio::sync::{Mutex, MutexGuard, watch};

/// A model that may be holding memory.
pub trait Resident: Send + Sync {
    /// `None` unless it is loaded and may be unloaded.
    fn last_used(&self) -> Option<Instant>;

    /// Resolves once its open requests have ended and its memory is free.
    fn unload(&self) -> BoxFuture<'_, ()>;
}

pub struct Place {
    pub name: String,
    /// Its name in the books. The first device has none.
    pub label: Option<String>,
    pub turn: Turn,
    /// It starts with the first model's books, so that loading at start-up is not billed.
    device: OnceLock<Device>,
    residents: watch::Sender<Vec<Weak<dyn Resident>>>,
    loaded_bytes: Arc<AtomicUsize>,
    /// One model loads at a time.
    loading: Mutex<()>,
}

/// A model's claim on a device's memory.
pub struct Memory(Arc<AtomicUsize>, usize);

impl Drop for Memory {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Place {
    pub fn new(name: &str, is_first: bool) -> Self {
        Self {
            name: name.into(),
            label: (!is_first).then(|| name.into()),
            turn: Turn::default(),
            device: OnceLock::new(),
            residents: watch::Sender::default(),
            loaded_bytes: Arc::default(),
            loading: Mutex::default(),
        }
    }

    /// From now on the model shares the device's time.
    pub fn join(&self, books: &Arc<Books>, prices: Prices) -> Result<()> {
        match self.device.get() {
            Some(device) => device.add(books.clone()),
            None => drop(
                self.device
                    .set(Device::start(prices, books.clone(), self.turn.clone())?),
            ),
        }
        Ok(())
    }

    pub fn add_resident(&self, model: Weak<dyn Resident>) {
        self.residents.send_modify(|all| {
            all.retain(|other| other.strong_count() > 0);
            all.push(model);
        });
    }

    /// A model must have joined it.
    pub fn device(&self) -> &Device {
        self.device.wait()
    }

    /// Unloads the least recently used models until `bytes` more fit. The guard is to be held while loading.
    pub async fn make_room(
        &self,
        bytes: usize,
        limit: Option<usize>,
    ) -> Result<(Memory, MutexGuard<'_, ()>)> {
        let loading = self.loading.lock().await;
        while let Some(limit) =
            limit.filter(|&limit| self.loaded_bytes.load(Relaxed) + bytes > limit)
        {
            let residents =
                Vec::from_iter(self.residents.borrow().iter().filter_map(Weak::upgrade));
            let unloadable = residents
                .into_iter()
                .filter_map(|model| Some((model.last_used()?, model)));
            let (_, oldest) = unloadable.min_by_key(|&(used, _)| used).with_context(|| {
                let [bytes, taken, limit] = [bytes, self.loaded_bytes.load(Relaxed), limit].map(|bytes| bytes >> 20);
                format!("it needs {bytes} MiB, and models that stay loaded take {taken} of server.max_loaded_mib, {limit}")
            })?;
            oldest.unload().await;
        }
        self.loaded_bytes.fetch_add(bytes, Relaxed);
        Ok((Memory(self.loaded_bytes.clone(), bytes), loading))
    }
}
