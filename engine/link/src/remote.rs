//! An engine in another process, which is started or sought again whenever it is lost.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use brim_hub::Weights;
use brim_step::{
    Counter, Counters, DeviceKind, Engine, EngineError, Execution, Handshake, Step, StepResult,
    TokenId,
};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

use crate::session::{Session, Source};

/// How often an idle engine is asked for its counters, which also shows that it is there.
const PING_PERIOD: Duration = Duration::from_millis(100);
/// How long one call of [`Engine::epoch`] waits for a lost engine.
const GLANCE: Duration = Duration::from_millis(10);
/// For a step to leave this process, before the thread turns to other work.
const SENDING: Duration = Duration::from_micros(500);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// It has a runtime of its own, which the calling thread drives, so a step changes no hands.
pub struct Remote {
    session: Option<Session>,
    search: Option<JoinHandle<Session>>,
    runtime: Driver,
    source: Arc<Source>,
    /// What the first engine said, which any later one must match.
    first: (Handshake, Weights),
    handshake: Handshake,
    step_timeout: Duration,
    epoch: u64,
    /// Since a step last worked.
    losses: u32,
    heard: Instant,
    counters: Counters,
    joules: f64,
    /// The energy counter's last reading in this epoch.
    joules_read: Option<f64>,
}

impl Remote {
    /// Blocks until the engine is ready.
    pub fn open(source: Source, step_timeout: Duration) -> Result<Self> {
        let runtime = Driver(Some(Builder::new_current_thread().enable_all().build()?));
        let session = runtime.wait(Session::open(&source, None))?;
        Ok(Self {
            first: (session.handshake.clone(), session.weights.clone()),
            handshake: session.handshake.clone(),
            session: Some(session),
            search: None,
            runtime,
            source: Arc::new(source),
            step_timeout,
            epoch: 0,
            losses: 0,
            heard: Instant::now(),
            counters: Counters::default(),
            joules: 0.0,
            joules_read: None,
        })
    }

    pub(crate) fn weights(&self) -> &Weights {
        &self.first.1
    }

    /// The engine's folder may lack the tokenizer that names them.
    pub(crate) fn add_end_tokens(&mut self, tokens: Vec<TokenId>) {
        let all = &mut self.handshake.end_tokens;
        all.extend(tokens);
        all.sort_unstable();
        all.dedup();
    }

    fn ask(
        &mut self,
        step: Option<&Step>,
        meanwhile: Option<&mut dyn FnMut()>,
    ) -> Result<StepResult> {
        let session = self
            .session
            .as_mut()
            .ok_or_else(|| anyhow!("the engine is down"))?;
        let answer = self.runtime.wait(async {
            let mut answer = std::pin::pin!(session.ask(step, self.step_timeout));
            if let Some(meanwhile) = meanwhile {
                match tokio::time::timeout(SENDING, &mut answer).await {
                    Ok(answer) => return answer,
                    Err(_) => meanwhile(),
                }
            }
            answer.await
        });
        self.heard = Instant::now();
        let (result, counters) = answer.inspect_err(|error| self.lose(error))?;
        self.take_counters(counters);
        Ok(result)
    }

    /// A new engine counts energy from zero.
    fn take_counters(&mut self, counters: Counters) {
        self.counters = counters;
        if let Some(reading) = &mut self.counters[Counter::EnergyJoules as usize] {
            self.joules += reading.value
                - self
                    .joules_read
                    .replace(reading.value)
                    .unwrap_or(reading.value);
            reading.value = self.joules;
        }
    }

    fn lose(&mut self, error: &anyhow::Error) {
        tracing::error!("lost the engine: {error:#}");
        (self.counters, self.joules_read) = (Counters::default(), None);
        let search = search(
            self.session.take(),
            self.source.clone(),
            self.first.clone(),
            self.losses,
        );
        self.search = Some(self.runtime.get().spawn(search));
        self.losses += 1;
    }
}

async fn search(
    lost: Option<Session>,
    source: Arc<Source>,
    (first, weights): (Handshake, Weights),
    mut failures: u32,
) -> Session {
    if let Some(lost) = lost {
        lost.close().await;
    }
    loop {
        tokio::time::sleep((FIRST_PAUSE * (1 << failures.min(16))).min(LONGEST_PAUSE)).await;
        let found = Session::open(&source, Some(&first)).await;
        match found.and_then(|session| can_replace(&session, &first, &weights).map(|()| session)) {
            Ok(session) => return session,
            Err(error) => tracing::warn!("still no engine: {error:#}"),
        }
        failures += 1;
    }
}

fn can_replace(session: &Session, first: &Handshake, weights: &Weights) -> Result<()> {
    ensure!(
        session.weights.sha256 == weights.sha256,
        "the engine now has the weights of {}, after those of {weights}",
        session.weights
    );
    let new = &session.handshake;
    ensure!(
        new.shape == first.shape && new.end_tokens == first.end_tokens,
        "the engine now has another model"
    );
    let how = |engine: &Handshake| {
        let Execution {
            kernels, precision, ..
        } = engine.device.execution;
        (
            std::mem::discriminant(&engine.device.kind),
            kernels,
            precision,
        )
    };
    ensure!(
        how(new) == how(first),
        "the engine now has another kind of device, kernels or precision: {}",
        new.device.kernels_in_words()
    );
    let (has, needed) = (new.capacity, first.capacity);
    ensure!(
        has.holds(&needed),
        "the engine now has less room: {has:?}, after {needed:?}"
    );
    Ok(())
}

impl Engine for Remote {
    fn handshake(&self) -> &Handshake {
        &self.handshake
    }

    fn run(&mut self, step: &Step, result: &mut StepResult) -> Result<(), EngineError> {
        self.run_overlapped(step, result, &mut || ())
    }

    fn run_overlapped(
        &mut self,
        step: &Step,
        result: &mut StepResult,
        meanwhile: &mut dyn FnMut(),
    ) -> Result<(), EngineError> {
        // A CPU's kernels need every core.
        let is_gpu = matches!(self.handshake.device.kind, DeviceKind::Gpu { .. });
        *result = self.ask(Some(step), is_gpu.then_some(meanwhile))?;
        self.losses = 0;
        Ok(())
    }

    fn counters(&mut self) -> Counters {
        let mut counters = self.counters;
        counters
            .iter_mut()
            .flatten()
            .for_each(|reading| reading.age += self.heard.elapsed());
        counters
    }

    fn epoch(&mut self) -> Option<u64> {
        if let Some(search) = &mut self.search {
            let found = self
                .runtime
                .wait(async { tokio::time::timeout(GLANCE, search).await })
                .ok()?;
            (self.session, self.search) = (found.ok(), None);
            self.epoch += 1;
            tracing::info!("the engine is back");
        }
        if self.heard.elapsed() > PING_PERIOD {
            self.ask(None, None).ok()?;
        }
        Some(self.epoch)
    }
}

/// A runtime that may be used, and dropped, inside another.
struct Driver(Option<Runtime>);

impl Driver {
    fn get(&self) -> &Runtime {
        self.0.as_ref().expect("it is taken only when dropped")
    }

    fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        tokio::task::block_in_place(|| self.get().block_on(future))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
