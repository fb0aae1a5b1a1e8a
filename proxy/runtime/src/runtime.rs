//! Starts the step thread, and implements [`Backend`] in front of it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use brim_accounting::{Outcome, PromptSize, RequestTracker, StepReporter};
use brim_backend::{Backend, Error, ErrorKind, Generation, Input, ModelCard, Request, TokenId};
use brim_batcher::Batcher;
use brim_meter::StepTimeModel;
use brim_step::{BLOCK_TOKENS, Engine, EngineError, Handshake};
use brim_text::{GrammarCompiler, Tokenizer};
use brim_workers::Workers;
use futures::future::BoxFuture;
use tokio::sync::{SetOnce, watch};
use tokio_stream::wrappers::ReceiverStream;

use crate::choice::Relay;
use crate::handle::{Command, Health, Settings, StepLoopHandle};
use crate::prepare::{Job, Preprocessor, Prompt};
use crate::relay;
use crate::sampling::GenerationConfig;
use crate::step_loop::StepLoop;

/// `tokenize` counts this far past the context, so that a client can learn how much to cut.
const COUNTED_TOKENS: usize = 1 << 18;

/// A model that is ready to serve.
pub struct Model {
    pub engine: Box<dyn Engine>,
    pub step_time: StepTimeModel,
    pub tokenizer: Arc<Tokenizer>,
    pub defaults: GenerationConfig,
    /// The hub's commit that it came from, unless it is a folder of the user's own.
    pub commit: Option<String>,
}

pub struct Runtime {
    card: ModelCard,
    preprocessor: Preprocessor,
    step_loop: Arc<StepLoopHandle>,
    health: Arc<Health>,
    /// The zero of the server's clock.
    started: Instant,
    /// Closes when the step thread ends, however it ends.
    ended: watch::Receiver<()>,
}

pub struct StepThread(JoinHandle<Result<Model, EngineError>>);

impl StepThread {
    /// Hands the model back. It blocks until the runtime has stopped.
    pub fn join(self) -> anyhow::Result<Model> {
        let outcome = self.0.join().map_err(|_| anyhow!("the engine panicked"))?;
        (outcome.map_err(|error| anyhow!(error))).context("the engine failed")
    }
}

impl Runtime {
    pub fn start(
        name: String,
        mut model: Model,
        batcher: Batcher,
        settings: Settings,
        reporter: StepReporter,
        workers: Workers,
    ) -> std::io::Result<(Arc<Self>, StepThread)> {
        let (engine, tokenizer) = (model.engine.handshake().clone(), model.tokenizer.clone());
        let (shape, pool) = (engine.shape, engine.capacity.kv_blocks * BLOCK_TOKENS);
        let grammars = GrammarCompiler::new(
            tokenizer.clone(),
            shape.vocabulary,
            engine.end_tokens.clone(),
        );
        let ((commands, inbox), (alive, ended)) = (mpsc::channel(), watch::channel(()));
        let runtime = Self {
            card: ModelCard {
                name,
                max_model_len: shape.context.min(pool),
                fingerprint: fingerprint(&engine, model.commit.as_deref()),
            },
            preprocessor: Preprocessor {
                engine,
                tokenizer,
                grammars: grammars.into(),
                defaults: model.defaults,
                workers,
            },
            step_loop: Arc::new(StepLoopHandle {
                commands,
                settings: watch::Sender::new(settings.into()),
                next_id: 0.into(),
            }),
            health: Arc::default(),
            started: reporter.started(),
            ended,
        };
        let step_loop = StepLoop::new(batcher, reporter, runtime.health.clone());
        let thread = std::thread::Builder::new().name("brim-step".into());
        let thread = thread.spawn(move || {
            let _alive = alive;
            step_loop.run(&mut *model.engine, &inbox).map(|()| model)
        })?;
        Ok((runtime.into(), StepThread(thread)))
    }

    pub fn configure(&self, settings: Settings) {
        let settings = Arc::new(settings);
        self.step_loop.send(Command::Configure(settings.clone()));
        self.step_loop.settings.send_replace(settings);
    }

    /// Weighs the most that a job could cost against its tenant's budgets.
    fn reserve(
        &self,
        job: &Job,
        is_open_ended: bool,
        tracker: &mut RequestTracker,
    ) -> Result<(), Error> {
        // An ordinary chat could fill the context, but hardly ever does.
        if is_open_ended && job.choices() == 1 {
            return tracker.reserve_by_token();
        }
        let size = |Prompt { request, .. }: &Prompt| {
            let room = self.card.max_model_len.saturating_sub(request.prompt.len());
            PromptSize {
                prompt_tokens: request.prompt.len(),
                choices: job.n,
                output_tokens: request.max_tokens.min(room.max(1)),
            }
        };
        tracker.reserve(&job.prompts.iter().map(size).collect::<Vec<_>>())
    }
}

impl Backend for Runtime {
    type Tracker = RequestTracker;

    fn model(&self) -> &ModelCard {
        &self.card
    }

    fn generate(
        &self,
        request: Request,
        mut tracker: RequestTracker,
    ) -> BoxFuture<'_, Result<Generation, Error>> {
        Box::pin(async move {
            let is_open_ended = request.max_tokens.or(request.min_tokens).is_none();
            let job = self.preprocessor.prepare(request, &mut tracker).await;
            let job = job.inspect_err(|error| tracker.refuse(Outcome::Invalid, error))?;
            let reserved = self.reserve(&job, is_open_ended, &mut tracker);
            reserved.inspect_err(|error| tracker.refuse(Outcome::Refused, error))?;
            let (events, receiver) = tokio::sync::mpsc::channel(1);
            let generation = Generation {
                choices: job.choices(),
                prompt_tokens: tracker.prompt_tokens,
                events: Box::pin(ReceiverStream::new(receiver)),
            };
            let relay = Relay {
                open: job.choices().into(),
                job,
                step_loop: self.step_loop.clone(),
                tokenizer: self.preprocessor.tokenizer.clone(),
                workers: self
                    .preprocessor
                    .workers
                    .for_tenant(&tracker.account().tenant),
                events,
                reader_timeout: self.step_loop.settings().reader_timeout,
                failure: SetOnce::new(),
            };
            tokio::spawn(relay::run(relay, tracker));
            Ok(generation)
        })
    }

    fn tokenize(
        &self,
        tenant: &str,
        input: Input,
        add_special_tokens: bool,
    ) -> BoxFuture<'_, Result<Vec<TokenId>, Error>> {
        let most = self.preprocessor.engine.shape.context.max(COUNTED_TOKENS);
        let workers = self.preprocessor.workers.for_tenant(tenant);
        Box::pin(async move {
            let tokenized = self
                .preprocessor
                .tokenize(&workers, input, add_special_tokens, most);
            Ok(tokenized.await?.0)
        })
    }

    fn detokenize(
        &self,
        tenant: &str,
        tokens: Vec<TokenId>,
    ) -> BoxFuture<'_, Result<String, Error>> {
        let workers = self.preprocessor.workers.for_tenant(tenant);
        Box::pin(async move {
            let vocabulary = self.preprocessor.engine.shape.vocabulary;
            if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
                let problem =
                    format!("has token id {token}; this model's ids are below {vocabulary}");
                return Err(Error::invalid("tokens", problem));
            }
            let (tokenizer, bytes) = (self.preprocessor.tokenizer.clone(), size_of_val(&*tokens));
            let decode = move || Ok(tokenizer.decode(&tokens));
            workers.run(bytes, decode).await
        })
    }

    /// A lost engine may come back, so only a loop that has stopped turning fails this.
    fn check_live(&self) -> Result<(), Error> {
        if self.ended.has_changed().is_err() {
            return Err(Error::new(ErrorKind::Stopping, "the step thread has ended"));
        }
        let heartbeat = Duration::from_millis(self.health.heartbeat_ms.load(Relaxed));
        if self.started.elapsed() > heartbeat + 2 * self.step_loop.settings().step_timeout {
            let message = "a step has taken twice engine.step_timeout_ms";
            return Err(Error::new(ErrorKind::Stopping, message));
        }
        Ok(())
    }

    /// Fails while the engine is down. A request that arrives anyway waits for it.
    fn check_ready(&self) -> Result<(), Error> {
        if self.health.engine_is_down.load(Relaxed) {
            let message = "the engine is down, and is being sought again";
            return Err(Error::new(ErrorKind::Stopping, message));
        }
        Ok(())
    }

    fn stop(&self) {
        self.step_loop.send(Command::Stop);
    }

    fn stopped(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { drop(self.ended.clone().changed().await) })
    }
}

/// It leaves out what is measured, so that equal replicas agree.
fn fingerprint(Handshake { shape, device, .. }: &Handshake, commit: Option<&str>) -> String {
    let (execution, mut hasher) = (&device.execution, DefaultHasher::new());
    let setup = (shape, &device.name, &execution.kernels, execution.precision);
    format!("{setup:?} {commit:?}").hash(&mut hasher);
    let (version, hash) = (env!("CARGO_PKG_VERSION"), hasher.finish() as u32);
    format!("brim-{version}-{hash:08x}")
}
