//! The engine's end. It ends when the engine fails or hangs, for a supervisor to start it again.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use brim_grpc::engine::drive_response::Body;
use brim_grpc::engine::{DriveRequest, DriveResponse, engine_server};
use brim_hub::Weights;
use brim_step::{Engine, InvalidStep, StepResult};
use futures::stream::{self, BoxStream, StreamExt};
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tonic::transport::{Server, server::TcpIncoming};
use tonic::{Request, Response, Status, Streaming};

use crate::wire;

#[derive(Default)]
struct Counts {
    epochs: AtomicU64,
    /// Odd while a job is being run.
    job_edges: AtomicU64,
}

struct Job {
    epoch: u64,
    request: DriveRequest,
    answer: oneshot::Sender<DriveResponse>,
}

pub async fn serve(
    engine: Box<dyn Engine>,
    weights: Weights,
    listener: TcpListener,
    token: &str,
    step_timeout: Duration,
) -> Result<()> {
    let (counts, (jobs, inbox)) = (Arc::<Counts>::default(), mpsc::channel());
    let api = Api {
        handshake: DriveResponse {
            body: Some(Body::Handshake(wire::write_handshake(
                engine.handshake(),
                weights,
            ))),
            counters: Vec::new(),
        },
        token_hash: Sha256::digest(token).into(),
        counts: counts.clone(),
        jobs,
    };
    let ((outcome, ended), theirs) = (oneshot::channel(), counts.clone());
    std::thread::Builder::new()
        .name("brim-step".into())
        .spawn(move || outcome.send(work(engine, &inbox, &theirs)))?;
    let served = Server::builder().serve_with_incoming(
        engine_server::EngineServer::new(api).max_decoding_message_size(wire::MAX_MESSAGE_BYTES),
        TcpIncoming::from(listener).with_nodelay(Some(true)),
    );
    tokio::select! {
        served = served => served.context("the engine's server failed"),
        outcome = ended => outcome.context("the engine panicked")?,
        hung = watch(&counts, step_timeout) => hung,
    }
}

fn work(mut engine: Box<dyn Engine>, inbox: &mpsc::Receiver<Job>, counts: &Counts) -> Result<()> {
    // A step of an earlier epoch would write to blocks that have new owners.
    for job in inbox
        .iter()
        .filter(|job| job.epoch == counts.epochs.load(SeqCst))
    {
        counts.job_edges.fetch_add(1, SeqCst);
        let mut result = StepResult::default();
        let step = job.request.step.map(wire::read_step);
        let body = Some(
            match step.map_or(Ok(()), |step| engine.run(&step, &mut result)) {
                Ok(()) => Body::Result(wire::write_result(&result)),
                Err(error) if error.is::<InvalidStep>() => Body::InvalidStep(error.to_string()),
                Err(error) => return Err(anyhow!(error).context("the engine failed")),
            },
        );
        let counters = wire::write_counters(engine.counters());
        counts.job_edges.fetch_add(1, SeqCst);
        let _ = job.answer.send(DriveResponse { body, counters });
    }
    Ok(())
}

async fn watch(counts: &Counts, step_timeout: Duration) -> Result<()> {
    loop {
        let before = counts.job_edges.load(SeqCst);
        tokio::time::sleep(step_timeout).await;
        if before % 2 == 1 && counts.job_edges.load(SeqCst) == before {
            bail!("a step has taken longer than engine.step_timeout_ms, {step_timeout:?}");
        }
    }
}

struct Api {
    handshake: DriveResponse,
    token_hash: [u8; 32],
    counts: Arc<Counts>,
    jobs: mpsc::Sender<Job>,
}

#[tonic::async_trait]
impl engine_server::Engine for Api {
    type DriveStream = BoxStream<'static, Result<DriveResponse, Status>>;

    async fn drive(
        &self,
        request: Request<Streaming<DriveRequest>>,
    ) -> Result<Response<Self::DriveStream>, Status> {
        let token = request
            .metadata()
            .get_bin(wire::TOKEN_KEY)
            .and_then(|token| token.to_bytes().ok());
        // Comparing hashes gives nothing away by the time that it takes.
        if token.is_none_or(|token| Sha256::digest(token)[..] != self.token_hash) {
            return Err(Status::unauthenticated(format!(
                "{} is not this engine's",
                crate::TOKEN_VARIABLE
            )));
        }
        if request
            .metadata()
            .get(wire::VERSION_KEY)
            .is_none_or(|version| version != wire::VERSION)
        {
            return Err(Status::failed_precondition(format!(
                "the engine is of version {}, and the proxy is not",
                wire::VERSION
            )));
        }
        let (epoch, jobs) = (
            self.counts.epochs.fetch_add(1, SeqCst) + 1,
            self.jobs.clone(),
        );
        let answers = request.into_inner().then(move |request| {
            let jobs = jobs.clone();
            async move {
                let (request, (answer, answered)) = (request?, oneshot::channel());
                let _ = jobs.send(Job {
                    epoch,
                    request,
                    answer,
                });
                answered.await.map_err(|_| {
                    Status::aborted("the engine has failed, or another proxy has taken it")
                })
            }
        });
        Ok(Response::new(
            stream::iter([Ok(self.handshake.clone())])
                .chain(answers)
                .boxed(),
        ))
    }
}
