//! A model that brim's own engine runs, as a [`Backend`]. It may be loaded and unloaded while it is served.
//!
//! Each request holds `in_use` for reading. Loading and unloading hold it for writing, so they wait for
//! the open requests, and new ones wait for them.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use brim_accounting::{Accounting, Books, Deployment, Outcome, RequestTracker, Terms};
use brim_backend::{Backend, Error, ErrorKind, Generation, Input, Request, TokenId};
use brim_batcher::Tenant;
use brim_runtime::{Model, Runtime};
use brim_step::Handshake;
use brim_workers::Workers;
use futures::future::BoxFuture;
use tokio::sync::{OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock, watch};

use crate::place::{Memory, Place, Resident};
use crate::settings::{LocalSettings, LocalTerms};

/// How often an idle model is looked at.
const IDLE_CHECK: Duration = Duration::from_millis(200);

/// What a reload can change.
#[derive(Clone)]
pub struct Setup {
    pub settings: LocalSettings,
    /// The prices are its device's, with its own rates.
    pub terms: LocalTerms,
    pub tenants: Vec<Tenant>,
    pub reader_timeout: Duration,
    /// Its own memory, and the most for its device.
    pub bytes: usize,
    pub max_loaded_bytes: Option<usize>,
}

#[derive(Default)]
struct State {
    /// From when the model is put on its device until its memory is free again.
    runtime: Option<Arc<Runtime>>,
    /// These two are of its last load.
    engine: Option<Handshake>,
    max_model_len: Option<usize>,
    is_retired: bool,
    is_stopping: bool,
    /// Why its engine failed for good.
    failure: Option<String>,
}

pub struct Local {
    pub books: Arc<Books>,
    this: Weak<Self>,
    deployment: Deployment,
    place: Arc<Place>,
    workers: Workers,
    setup: watch::Sender<Arc<Setup>>,
    state: watch::Sender<State>,
    in_use: Arc<RwLock<()>>,
    used_at: watch::Sender<Instant>,
}

/// Keeps the model loaded.
struct Lease {
    runtime: Arc<Runtime>,
    used_at: watch::Sender<Instant>,
    _in_use: OwnedRwLockReadGuard<()>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.used_at.send_replace(Instant::now());
    }
}

impl Setup {
    fn terms(&self, engine: Option<&Handshake>) -> Terms {
        let LocalTerms { batching, prices } = self.terms;
        Terms {
            prices,
            policy: batching.policy.name(),
            targets: batching.targets,
            batch_limits: engine
                .map_or(batching.assumed_limits(), |engine| batching.limits(engine)),
        }
    }

    fn runtime(&self) -> brim_runtime::Settings {
        brim_runtime::Settings {
            batching: self.terms.batching,
            tenants: self.tenants.clone(),
            reader_timeout: self.reader_timeout,
            step_timeout: self.settings.step_timeout,
        }
    }
}

impl Local {
    pub fn start(
        name: &str,
        setup: Setup,
        place: Arc<Place>,
        loaded: Option<(Model, Memory)>,
        accounting: &Accounting,
        workers: Workers,
    ) -> Result<Arc<Self>> {
        let deployment = Deployment {
            asked_revision: setup.settings.asked_revision.clone(),
            ..Deployment::named(name, place.label.clone(), &place.name)
        };
        let described = loaded
            .as_ref()
            .map(|(model, _)| model.describe(deployment.clone()));
        let books =
            accounting.open_books(described.unwrap_or(deployment.clone()), setup.terms(None))?;
        place.join(&books, setup.terms.prices)?;
        let local = Arc::new_cyclic(|this| Self {
            books,
            this: this.clone(),
            deployment,
            place,
            workers,
            setup: watch::Sender::new(setup.into()),
            state: watch::Sender::default(),
            in_use: Arc::default(),
            used_at: watch::Sender::new(Instant::now()),
        });
        local.place.add_resident(local.this.clone());
        if let Some((model, memory)) = loaded {
            local.run(model, memory);
        }
        tokio::spawn(unload_when_idle(local.this.clone()));
        Ok(local)
    }

    pub fn engine(&self) -> Option<Handshake> {
        self.state.borrow().engine.clone()
    }

    pub fn setup(&self) -> Arc<Setup> {
        self.setup.borrow().clone()
    }

    pub fn failure(&self) -> Option<String> {
        self.state.borrow().failure.clone()
    }

    pub fn configure(&self, setup: Setup) {
        self.place.device().set_prices(setup.terms.prices);
        self.books.configure(setup.terms(self.engine().as_ref()));
        self.runtime()
            .inspect(|runtime| runtime.configure(setup.runtime()));
        self.setup.send_replace(setup.into());
    }

    /// Lets its open requests end, and then frees its memory and its share of the device.
    pub async fn retire(self: Arc<Self>) {
        self.state.send_modify(|state| state.is_retired = true);
        self.unload().await;
    }

    fn runtime(&self) -> Option<Arc<Runtime>> {
        self.state.borrow().runtime.clone()
    }

    /// Puts a loaded model on the device.
    fn run(self: &Arc<Self>, model: Model, memory: Memory) {
        let (setup, engine) = (self.setup(), model.engine.handshake().clone());
        self.books.configure(setup.terms(Some(&engine)));
        let books = (self.books.clone(), self.deployment.clone());
        let (runtime, finished) = Runtime::start(
            model,
            setup.runtime(),
            self.place.device(),
            books,
            self.workers.clone(),
        );
        self.state.send_modify(|state| {
            (state.engine, state.max_model_len) = (Some(engine), Some(runtime.max_model_len));
            state.runtime = Some(runtime.into());
        });
        let state = self.state.clone();
        tokio::spawn(async move {
            let failure = match finished.await {
                Ok(model) => {
                    let _ =
                        tokio::task::spawn_blocking(move || setup.settings.loader.unload(model))
                            .await;
                    None
                }
                Err(error) => Some(format!("{error:#}")),
            };
            drop(memory);
            state.send_modify(|state| {
                state.failure = failure.filter(|_| !state.is_stopping);
                (state.runtime, state.is_stopping) =
                    (None, state.is_stopping || state.failure.is_some());
            });
        });
    }

    /// Loads the model if need be.
    async fn lease(&self) -> Result<Lease, Error> {
        loop {
            let in_use = self.in_use.clone().read_owned().await;
            if let Some(runtime) = self.runtime() {
                return Ok(self.lease_of(runtime, in_use));
            }
            drop(in_use);
            let this = self
                .this
                .upgrade()
                .filter(|_| !self.state.borrow().is_stopping);
            let this = this.ok_or_else(Error::stopping)?;
            // The others then wait to read, and are all let in at once when it has loaded.
            let Ok(alone) = self.in_use.clone().try_write_owned() else {
                tokio::task::yield_now().await;
                continue;
            };
            if self.runtime().is_some() {
                continue;
            }
            // In a task of its own, so that a caller who leaves doesn't waste it.
            let loaded = tokio::spawn(this.load(alone))
                .await
                .map_err(Into::into)
                .and_then(|loaded| loaded);
            return loaded.map_err(|error| {
                tracing::error!("can't load {}: {error:#}", self.deployment.model);
                Error::new(
                    ErrorKind::Failed,
                    "the model can't be loaded; see the server's log",
                )
            });
        }
    }

    fn lease_of(&self, runtime: Arc<Runtime>, in_use: OwnedRwLockReadGuard<()>) -> Lease {
        self.used_at.send_replace(Instant::now());
        Lease {
            runtime,
            used_at: self.used_at.clone(),
            _in_use: in_use,
        }
    }

    async fn load(self: Arc<Self>, alone: OwnedRwLockWriteGuard<()>) -> Result<Lease> {
        let setup = self.setup();
        let (memory, _loading) = self
            .place
            .make_room(setup.bytes, setup.max_loaded_bytes)
            .await?;
        self.place.device().set_loading(true);
        let model = setup.settings.loader.load(self.place.turn.clone()).await;
        self.place.device().set_loading(false);
        let (model, mut setup) = (model?, (*self.setup()).clone());
        setup.terms.batching = (setup.settings.terms)(Some(model.engine.handshake()))?.batching;
        self.setup.send_replace(setup.into());
        self.run(model, memory);
        // A request that waited through its removal still gets its answer.
        if self.state.borrow().is_retired {
            tokio::spawn(self.clone().retire());
        }
        let runtime = self.runtime().ok_or_else(Error::stopping)?;
        Ok(self.lease_of(runtime, alone.downgrade()))
    }

    /// No request may be open.
    async fn stop_runtime(&self) {
        if let Some(runtime) = self.runtime() {
            runtime.stop();
            drop(
                self.state
                    .subscribe()
                    .wait_for(|state| state.runtime.is_none())
                    .await,
            );
            tracing::info!("unloaded {}", self.deployment.model);
        }
    }
}

async fn unload_when_idle(local: Weak<Local>) -> Option<()> {
    loop {
        tokio::time::sleep(IDLE_CHECK).await;
        let local = local.upgrade()?;
        let idle = local.last_used().map(|used| used.elapsed());
        if idle
            .zip(local.setup().settings.unload_after)
            .is_some_and(|(idle, most)| idle > most)
            && let Ok(_alone) = local.in_use.try_write()
        {
            local.stop_runtime().await;
        }
    }
}

impl Resident for Local {
    fn last_used(&self) -> Option<Instant> {
        let state = self.state.borrow();
        let may_unload = state.is_retired || self.setup.borrow().settings.is_on_demand;
        (may_unload && state.runtime.is_some()).then(|| *self.used_at.borrow())
    }

    fn unload(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            let _alone = self.in_use.write().await;
            self.stop_runtime().await;
        })
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.place.device().remove(self.books.clone());
    }
}

impl Backend for Local {
    type Tracker = RequestTracker;

    fn max_model_len(&self) -> Option<usize> {
        self.state.borrow().max_model_len
    }

    fn generate(
        &self,
        request: Request,
        mut tracker: RequestTracker,
    ) -> BoxFuture<'_, Result<Generation, Error>> {
        Box::pin(async move {
            (request.check_supported())
                .inspect_err(|error| tracker.refuse(Outcome::Invalid, error))?;
            let lease =
                tokio::time::timeout(self.setup().terms.batching.max_queue_time, self.lease())
                    .await;
            let lease = lease
                .map_err(|_| Error::expired())
                .inspect_err(|error| tracker.refuse(Outcome::Expired, error))?;
            let lease = lease.inspect_err(|error| tracker.refuse(Outcome::Failed, error))?;
            let runtime = lease.runtime.clone();
            tracker.hold(lease);
            runtime.generate(request, tracker).await
        })
    }

    fn tokenize(
        &self,
        tenant: &str,
        input: Input,
        add_special_tokens: bool,
    ) -> BoxFuture<'_, Result<Vec<TokenId>, Error>> {
        let tenant = tenant.to_owned();
        Box::pin(async move {
            self.lease()
                .await?
                .runtime
                .tokenize(&tenant, input, add_special_tokens)
                .await
        })
    }

    fn detokenize(
        &self,
        tenant: &str,
        tokens: Vec<TokenId>,
    ) -> BoxFuture<'_, Result<String, Error>> {
        let tenant = tenant.to_owned();
        Box::pin(async move {
            self.lease()
                .await?
                .runtime
                .detokenize(&tenant, tokens)
                .await
        })
    }

    fn check_live(&self) -> Result<(), Error> {
        if self.state.borrow().is_stopping {
            return Err(Error::new(ErrorKind::Stopping, "the step thread has ended"));
        }
        self.runtime()
            .map_or(Ok(()), |runtime| runtime.check_live())
    }

    fn check_ready(&self) -> Result<(), Error> {
        self.runtime()
            .map_or(Ok(()), |runtime| runtime.check_ready())
    }

    fn stop(&self) {
        self.state.send_modify(|state| state.is_stopping = true);
        self.place.device().stop();
    }

    fn stopped(&self) -> BoxFuture<'_, ()> {
        let has_stopped = |state: &State| state.is_stopping && state.runtime.is_none();
        Box::pin(async move { drop(self.state.subscribe().wait_for(has_stopped).await) })
    }
}
