//! One epoch, from the proxy's end: a call, and perhaps the child process behind it.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use brim_grpc::engine::drive_response::Body;
use brim_grpc::engine::{DriveRequest, DriveResponse, engine_client::EngineClient};
use brim_hub::Weights;
use brim_step::{Counters, Handshake, Step, StepResult};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;
use tokio::sync::mpsc;
use tokio::time::{Instant, error::Elapsed, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::metadata::MetadataValue;
use tonic::{Request, Status, Streaming};

use crate::wire;

/// For an engine to load its model.
const LOAD_TIME_OUT: Duration = Duration::from_secs(1800);
const CONNECT_TIME_OUT: Duration = Duration::from_secs(10);

/// It is given the first engine's handshake, if there was one.
type Launcher = Box<dyn Fn(Option<&Handshake>) -> Result<Command> + Send + Sync>;

pub enum Source {
    /// The process prints its URL when it is ready, and ends when its input closes.
    Child(Launcher),
    Url {
        url: String,
        token: String,
    },
}

pub struct Session {
    pub handshake: Handshake,
    pub weights: Weights,
    asks: mpsc::Sender<DriveRequest>,
    answers: Streaming<DriveResponse>,
    child: Option<Child>,
}

impl Session {
    pub async fn open(source: &Source, first: Option<&Handshake>) -> Result<Self> {
        let launcher = match source {
            Source::Url { url, token } if first.is_none() => return Self::meet(url, token).await,
            Source::Url { url, token } => return Self::connect(url, token).await,
            Source::Child(launcher) => launcher,
        };
        let token = uuid::Uuid::new_v4().to_string();
        let mut command = tokio::process::Command::from(launcher(first)?);
        command
            .env(crate::TOKEN_VARIABLE, &token)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true);
        // A signal to the proxy's group must not end the engine while requests drain.
        #[cfg(unix)]
        command.process_group(0);
        let mut child = command
            .spawn()
            .context("can't start the engine's process")?;
        let mut lines =
            BufReader::new(child.stdout.take().context("the engine has no output")?).lines();
        let url = timeout(LOAD_TIME_OUT, lines.next_line())
            .await
            .context("the engine's process never became ready")??;
        let url = url.context("the engine's process ended before it was ready")?;
        tracing::info!(pid = child.id(), "the engine's process is ready");
        Ok(Self {
            child: Some(child),
            ..Self::connect(&url, &token).await?
        })
    }

    /// An engine that was started beside its proxy may not be listening yet, or may still be loading.
    async fn meet(url: &str, token: &str) -> Result<Self> {
        let started = Instant::now();
        loop {
            let error = match Self::connect(url, token).await {
                Ok(session) => return Ok(session),
                Err(error) => error,
            };
            if error.is::<Elapsed>() && started.elapsed() < LOAD_TIME_OUT {
                tracing::info!("waiting for the engine at {url} to load");
            } else if error.is::<tonic::transport::Error>() && started.elapsed() < CONNECT_TIME_OUT
            {
                sleep(Duration::from_millis(100)).await;
            } else {
                return Err(error);
            }
        }
    }

    async fn connect(url: &str, token: &str) -> Result<Self> {
        let call = async {
            let mut client = EngineClient::connect(url.to_owned())
                .await?
                .max_decoding_message_size(wire::MAX_MESSAGE_BYTES);
            let (asks, outbox) = mpsc::channel(1);
            let mut request = Request::new(ReceiverStream::new(outbox));
            let metadata = request.metadata_mut();
            metadata.insert_bin(wire::TOKEN_KEY, MetadataValue::from_bytes(token.as_bytes()));
            metadata.insert(wire::VERSION_KEY, MetadataValue::from_static(wire::VERSION));
            let mut answers = client.drive(request).await.map_err(in_words)?.into_inner();
            let handshake = match next(&mut answers).await?.body {
                Some(Body::Handshake(handshake)) => wire::read_handshake(handshake),
                _ => None,
            };
            let (handshake, weights) = handshake.context("its handshake is not valid")?;
            anyhow::Ok(Self {
                handshake,
                weights,
                asks,
                answers,
                child: None,
            })
        };
        let connected = timeout(CONNECT_TIME_OUT, call)
            .await
            .context("it does not answer")
            .flatten();
        connected.with_context(|| format!("can't use the engine at {url}"))
    }

    pub async fn ask(
        &mut self,
        step: Option<&Step>,
        patience: Duration,
    ) -> Result<(StepResult, Counters)> {
        let exchange = async {
            // If the call has ended, its answers say why.
            let request = DriveRequest {
                step: step.map(wire::write_step),
            };
            let _ = self.asks.send(request).await;
            let DriveResponse { body, counters } = next(&mut self.answers).await?;
            match body {
                Some(Body::Result(result)) => Ok((
                    wire::read_result(result, step, &self.handshake.shape)?,
                    wire::read_counters(&counters),
                )),
                Some(Body::InvalidStep(problem)) => Err(anyhow!(problem)),
                _ => Err(anyhow!("it gave no result")),
            }
        };
        let silent =
            |_| anyhow!("it gave no answer in {patience:?}, which is engine.step_timeout_ms");
        timeout(patience, exchange).await.map_err(silent)?
    }

    /// Waits until a child has given its memory back.
    pub async fn close(self) {
        if let Some(mut child) = self.child {
            let _ = child.kill().await;
        }
    }
}

async fn next(answers: &mut Streaming<DriveResponse>) -> Result<DriveResponse> {
    answers
        .message()
        .await
        .map_err(in_words)?
        .context("it hung up")
}

fn in_words(status: Status) -> anyhow::Error {
    anyhow!("{}", status.message())
}
