//! What every protocol shares: who is calling, which backend has the model, and whether the request
//! may go to it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use axum::http::HeaderMap;
use brim_accounting::{Accounting, Origin, Outcome, RequestTracker, TRACE_HEADERS};
use brim_backend::{Error, Request};
use brim_jobs::Jobs;
use brim_workers::Workers;
use futures::{StreamExt, stream};
use tokio::sync::watch;

use crate::access::Caller;
use crate::answer::{Answer, Naming};
use crate::body::{BodyMemory, MemoryPermit};
use crate::conversation;
use crate::models::{Models, ServedModel};
use crate::openai::ResponseStore;
use crate::settings::Settings;
use crate::targets;
use crate::wrong_keys::WrongKeyLog;

pub struct Gateway {
    pub(crate) models: watch::Sender<Arc<Models>>,
    pub(crate) accounting: Arc<Accounting>,
    pub(crate) workers: Workers,
    pub(crate) settings: watch::Sender<Arc<Settings>>,
    pub(crate) body_memory: BodyMemory,
    pub(crate) responses: ResponseStore,
    pub(crate) started: jiff::Timestamp,
    pub(crate) wrong_keys: Arc<Mutex<WrongKeyLog>>,
    pub(crate) jobs: OnceLock<Arc<Jobs>>,
    /// The HTTP API, as seen from this machine.
    pub(crate) own_url: OnceLock<String>,
    is_draining: AtomicBool,
}

impl Gateway {
    /// There must be at least one model. The first serves requests that name none.
    pub fn new(
        models: Vec<ServedModel>,
        accounting: Arc<Accounting>,
        workers: Workers,
        settings: Settings,
    ) -> Arc<Self> {
        assert!(!models.is_empty(), "a gateway needs a model");
        Arc::new(Self {
            models: watch::Sender::new(Models(models).into()),
            accounting,
            workers,
            settings: watch::Sender::new(settings.into()),
            body_memory: BodyMemory::default(),
            responses: ResponseStore::default(),
            started: jiff::Timestamp::now(),
            wrong_keys: Arc::default(),
            jobs: OnceLock::new(),
            own_url: OnceLock::new(),
            is_draining: AtomicBool::new(false),
        })
    }

    /// Turns on files and batch jobs. Call it before serving.
    pub fn take_jobs(&self, options: brim_jobs::Options) {
        (self.jobs).get_or_init(|| Jobs::new(options, self.accounting.clone()).into());
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// Check the new keys with [`Access::check_successor`](crate::Access::check_successor) first.
    pub fn configure(&self, models: Vec<ServedModel>, settings: Settings) {
        assert!(!models.is_empty(), "a gateway needs a model");
        // A new model must not be open, even for a moment, to a tenant that the new settings keep from it.
        self.settings.send_replace(settings.into());
        self.models.send_replace(Models(models).into());
    }

    pub(crate) fn models(&self) -> Arc<Models> {
        self.models.borrow().clone()
    }

    pub(crate) fn identify(&self, headers: &HeaderMap) -> Result<Caller, Error> {
        let caller = self.settings().access.caller(headers);
        caller.inspect_err(|_| self.accounting.count_unauthorized())
    }

    /// Resolves at the first event, so that a refusal can still be the response's status. It takes
    /// a request that could not be read too, since that is booked like any other.
    pub(crate) async fn generate(
        &self,
        caller: &Caller,
        headers: &HeaderMap,
        naming: Naming,
        request: Result<Request, Error>,
        memory: MemoryPermit,
    ) -> Result<Answer, Error> {
        let origin = origin(caller, headers, naming)?;
        let id = origin.response_id.clone();
        let models = self.models();
        let name = request
            .as_ref()
            .ok()
            .and_then(|request| request.model.as_deref());
        let model = models.find(caller, name);
        let books = model.as_ref().unwrap_or(&&models.0[0]).books.clone();
        let mut tracker = RequestTracker::new(&self.accounting, books, origin);
        // First, so that a refusal is booked under the request's class.
        let request = request.and_then(|request| {
            tracker.set_service_tier(request.service_tier.as_deref())?;
            Ok(request)
        });
        let admitted = self.check_taking_requests().and_then(|()| tracker.admit());
        admitted.inspect_err(|error| tracker.refuse(Outcome::Refused, error))?;
        let checked = request.and_then(|mut request| {
            conversation::label(headers, &mut request);
            tracker.set_labels(&request)?;
            targets::read(headers, &mut tracker)?;
            Ok((model?, request))
        });
        let (model, request) =
            checked.inspect_err(|error| tracker.refuse(Outcome::Invalid, error))?;

        let service_tier = tracker.service_tier();
        let mut generation = model.backend.generate(request, tracker).await?;
        drop(memory);
        let first = generation.events.next().await;
        let first = first.ok_or_else(Error::stopping)??;
        generation.events = stream::iter([Ok(first)]).chain(generation.events).boxed();
        Ok(Answer {
            id,
            model: model.name.clone(),
            service_tier,
            generation,
        })
    }

    pub(crate) fn begin_draining(&self) {
        self.is_draining.store(true, Relaxed);
    }

    /// Fails if the server should be restarted.
    pub(crate) fn check_live(&self) -> Result<(), Error> {
        self.accounting.check_live()?;
        (self.models().0.iter()).try_for_each(|model| model.backend.check_live())
    }

    /// Fails if the server should be sent no requests. One model that is down must not take the others with it.
    pub(crate) fn check_ready(&self) -> Result<(), Error> {
        self.check_live()?;
        self.check_taking_requests()?;
        let models = self.models();
        let checks = models.0.iter().map(|model| model.backend.check_ready());
        checks.reduce(Result::or).unwrap_or(Ok(()))
    }

    pub(crate) fn check_taking_requests(&self) -> Result<(), Error> {
        match self.is_draining.load(Relaxed) {
            true => Err(Error::stopping()),
            false => self.accounting.check_ledger(),
        }
    }
}

fn origin(caller: &Caller, headers: &HeaderMap, naming: Naming) -> Result<Origin, Error> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let entry = |name: &str| Some((name.into(), header(name)?.into()));
    Ok(Origin {
        id: caller.request_id,
        response_id: format!("{}{}", naming.id_prefix, caller.request_id.simple()),
        operation: naming.operation,
        account: caller.account()?.clone(),
        caller_id: header("x-request-id").map(|id| format!("{id:.128}")),
        trace_headers: TRACE_HEADERS.into_iter().filter_map(entry).collect(),
        deferral: caller.deferral.clone(),
    })
}
