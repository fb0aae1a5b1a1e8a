//! The one call behind both APIs: a request in, a stream of outputs back.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use axum::http::HeaderMap;
use brim_batcher::Batcher;
use brim_step::{BLOCK_TOKENS, Handshake};
use tokio::sync::{Semaphore, mpsc, watch};

use crate::access::Caller;
use crate::answer::Generation;
use crate::body::{Room, Rooms};
use crate::books::{Books, Outcome};
use crate::error::{Error, Kind};
use crate::prepare::Generate;
use crate::quota::Usage;
use crate::sampling::Knobs;
use crate::serving::Command;
use crate::text::{Grammars, Text};
use crate::ticket::Ticket;
use crate::traces::Traces;
use crate::{Settings, limits, relay};

pub struct Service {
    pub model_name: String,
    pub settings: watch::Sender<Arc<Settings>>,
    pub engine: Handshake,
    pub text: Arc<Text>,
    pub defaults: Knobs,
    pub grammars: Arc<Grammars>,
    pub books: Arc<Books>,
    pub commands: std::sync::mpsc::Sender<Command>,
    pub next_id: AtomicU64,
    /// Each [`Ticket`] holds a receiver.
    pub closing: watch::Sender<bool>,
    /// For each kind of job, which bounds the memory and cores that they can take.
    turns: [Arc<Semaphore>; 3],
    pub rooms: Rooms,
    pub usage: Usage,
    pub traces: Option<Traces>,
    pub started: jiff::Timestamp,
}

impl Service {
    pub fn new(
        settings: Settings,
        engine: &Handshake,
        batcher: &Batcher,
        (text, defaults): (Arc<Text>, Knobs),
        commands: std::sync::mpsc::Sender<Command>,
    ) -> anyhow::Result<Self> {
        let books = Books::new(&settings, engine, batcher)?;
        let recall = |ledger| Usage::recall(ledger, settings.prices.rates.is_some());
        Ok(Self {
            model_name: settings.model_name.clone(),
            engine: engine.clone(),
            grammars: Arc::new(Grammars::new(text.clone(), engine)),
            text,
            defaults,
            usage: books
                .ledger
                .as_deref()
                .map(recall)
                .transpose()?
                .unwrap_or_default(),
            books: Arc::new(books),
            commands,
            next_id: AtomicU64::default(),
            closing: watch::Sender::new(false),
            turns: limits::JOBS.map(|count| Arc::new(Semaphore::new(count))),
            rooms: Rooms::default(),
            traces: Traces::from_environment()?,
            started: jiff::Timestamp::now(),
            settings: watch::Sender::new(Arc::new(settings)),
        })
    }

    /// It waits for the disk and the network.
    pub fn close(&self) {
        self.books.close();
        self.traces.iter().for_each(Traces::close);
    }

    pub fn identify(&self, headers: &HeaderMap) -> Result<Caller, Error> {
        self.settings()
            .access
            .caller(headers)
            .inspect_err(|_| self.books.requests.unauthorized())
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// Resolves at the first token, so that a refusal can still be the response's status.
    pub async fn generate(
        self: &Arc<Self>,
        caller: &Caller,
        headers: &HeaderMap,
        generate: Result<Generate, Error>,
        room: Room,
    ) -> Result<Generation, Error> {
        let account = caller.account()?;
        let mut ticket = Ticket::new(self, caller.request_id, &account.tenant, headers);
        (self
            .check_taking_requests()
            .and_then(|()| ticket.count_against(account)))
        .inspect_err(|error| ticket.refuse(Outcome::Refused, error))?;
        let prepared = async { self.prepare(generate?, headers, account, &mut ticket).await }.await;
        let job = prepared.inspect_err(|error| ticket.refuse(Outcome::Invalid, error))?;
        drop(room);

        let (id, prompt_tokens) = (ticket.id.simple().to_string(), ticket.prompt_tokens);
        let (class, choices) = (job.prompts[0].request.class, job.prompts.len() * job.n);
        let (outputs, mut rest) = mpsc::channel(1);
        tokio::spawn(relay::run(self.clone(), ticket, job, outputs));
        let first = rest.recv().await.ok_or_else(Error::stopping)??;
        Ok(Generation {
            id,
            class,
            choices,
            prompt_tokens,
            first,
            rest,
        })
    }

    pub fn check_model(&self, model: Option<&str>) -> Result<(), Error> {
        let served = &self.model_name;
        match model {
            Some(asked) if !asked.is_empty() && asked != served => {
                let problem = format!("{asked:.200} is not served here; this server has {served}");
                Err(Error::in_field(Kind::UnknownModel, "model", problem))
            }
            _ => Ok(()),
        }
    }

    /// Runs work that grows with `bytes` where it can't stall other requests' streams.
    pub async fn off_thread<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let [small, large, _] = &self.turns;
        in_turn(
            if bytes > limits::LARGE_BYTES {
                large
            } else {
                small
            },
            work,
        )
        .await
    }

    /// For work that an open stream is waiting on, which must not queue behind new requests.
    pub async fn off_thread_first<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let [.., masks] = &self.turns;
        in_turn(masks, work).await
    }

    /// The longest sequence that both the model and the KV pool can hold.
    pub fn longest_sequence(&self) -> usize {
        (self.engine.shape.context).min(self.engine.capacity.kv_blocks * BLOCK_TOKENS)
    }
}

async fn in_turn<T: Send + 'static>(
    turns: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let turn = turns.clone().acquire_owned().await;
    let done = tokio::task::spawn_blocking(move || (work(), turn).0).await;
    done.map_err(|error| Error::new(Kind::Failed, error.to_string()))?
}
