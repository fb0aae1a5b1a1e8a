//! What every protocol shares: who is calling, which backend has the model, and whether the request
//! may go to it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use axum::http::HeaderMap;
use brim_accounting::{Accounting, Origin, Outcome, RequestTracker, TRACE_HEADERS};
use brim_backend::{Backend, Error, ErrorKind, Request};
use brim_workers::Workers;
use futures::{StreamExt, stream};
use tokio::sync::watch;

use crate::access::Caller;
use crate::answer::{Answer, Naming};
use crate::body::{BodyMemory, MemoryPermit};
use crate::settings::Settings;
use crate::targets;
use crate::wrong_keys::WrongKeyLog;

pub type AnyBackend = Arc<dyn Backend<Tracker = RequestTracker>>;

pub struct Gateway {
    /// The first serves requests that name no model.
    pub(crate) backends: Vec<AnyBackend>,
    pub(crate) accounting: Arc<Accounting>,
    pub(crate) workers: Workers,
    pub(crate) settings: watch::Sender<Arc<Settings>>,
    pub(crate) body_memory: BodyMemory,
    pub(crate) started: jiff::Timestamp,
    pub(crate) wrong_keys: Arc<Mutex<WrongKeyLog>>,
    is_draining: AtomicBool,
}

impl Gateway {
    /// There must be at least one backend.
    pub fn new(
        backends: Vec<AnyBackend>,
        accounting: Arc<Accounting>,
        workers: Workers,
        settings: Settings,
    ) -> Arc<Self> {
        assert!(!backends.is_empty(), "a gateway needs a backend");
        Arc::new(Self {
            backends,
            accounting,
            workers,
            settings: watch::Sender::new(settings.into()),
            body_memory: BodyMemory::default(),
            started: jiff::Timestamp::now(),
            wrong_keys: Arc::default(),
            is_draining: AtomicBool::new(false),
        })
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// Check the new keys with [`Access::check_successor`](crate::Access::check_successor) first.
    pub fn configure(&self, settings: Settings) {
        self.settings.send_replace(settings.into());
    }

    pub(crate) fn identify(&self, headers: &HeaderMap) -> Result<Caller, Error> {
        let caller = self.settings().access.caller(headers);
        caller.inspect_err(|_| self.accounting.count_unauthorized())
    }

    pub(crate) fn backend(&self, model: Option<&str>) -> Result<&AnyBackend, Error> {
        let asked = model.unwrap_or_default();
        let is_asked = |backend: &&AnyBackend| asked.is_empty() || backend.model().name == asked;
        self.backends.iter().find(is_asked).ok_or_else(|| {
            let names = self.backends.iter().map(|backend| &*backend.model().name);
            let served = names.collect::<Vec<_>>().join(", ");
            let problem = format!("{asked:.200} is not served here; this server has {served}");
            Error::in_field(ErrorKind::UnknownModel, "model", problem)
        })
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
        let mut tracker = RequestTracker::new(&self.accounting, origin);
        // First, so that a refusal is booked under the request's class.
        let request = request.and_then(|request| {
            tracker.set_service_tier(request.service_tier.as_deref())?;
            Ok(request)
        });
        let admitted = self.check_taking_requests().and_then(|()| tracker.admit());
        admitted.inspect_err(|error| tracker.refuse(Outcome::Refused, error))?;
        let routed =
            request.and_then(|request| Ok((self.route(&request, headers, &mut tracker)?, request)));
        let (backend, request) =
            routed.inspect_err(|error| tracker.refuse(Outcome::Invalid, error))?;

        let service_tier = tracker.service_tier();
        let mut generation = backend.generate(request, tracker).await?;
        drop(memory);
        let first = generation.events.next().await;
        let first = first.ok_or_else(Error::stopping)??;
        generation.events = stream::iter([Ok(first)]).chain(generation.events).boxed();
        Ok(Answer {
            id,
            model: backend.model().name.clone(),
            fingerprint: backend.model().fingerprint.clone(),
            service_tier,
            generation,
        })
    }

    /// Checks what is the same for every backend, and finds the one that has the model.
    fn route(
        &self,
        request: &Request,
        headers: &HeaderMap,
        tracker: &mut RequestTracker,
    ) -> Result<&AnyBackend, Error> {
        tracker.set_labels(request)?;
        targets::read(headers, tracker)?;
        self.backend(request.model.as_deref())
    }

    pub(crate) fn begin_draining(&self) {
        self.is_draining.store(true, Relaxed);
    }

    /// Fails if the server should be restarted.
    pub(crate) fn check_live(&self) -> Result<(), Error> {
        self.accounting.check_live()?;
        (self.backends.iter()).try_for_each(|backend| backend.check_live())
    }

    /// Fails if the server should be sent no requests.
    pub(crate) fn check_ready(&self) -> Result<(), Error> {
        self.check_live()?;
        self.check_taking_requests()?;
        (self.backends.iter()).try_for_each(|backend| backend.check_ready())
    }

    fn check_taking_requests(&self) -> Result<(), Error> {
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
        is_chat: naming.is_chat,
        account: caller.account()?.clone(),
        caller_id: header("x-request-id").map(|id| format!("{id:.128}")),
        trace_headers: TRACE_HEADERS.into_iter().filter_map(entry).collect(),
    })
}
