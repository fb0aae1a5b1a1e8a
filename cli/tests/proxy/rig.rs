use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use brim_accounting::Account;
use brim_gateway::{Access, Limits, Listeners, Role, Stop, Tls, hash_key};
use brim_meter::{PriceSource, Prices, StepTimeModel, Targets, Work};
use brim_runtime::{GenerationConfig, Model};
use brim_server::{Lent, Loader, LocalSettings, LocalTerms, ModelSettings, Source};
use brim_step::{Capacity, TokenId};
use brim_text::Tokenizer;
use eventsource_stream::Eventsource;
use futures::StreamExt;
use reqwest::Response;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::scripted::{Script, ScriptedEngine};
use crate::tokenizers;

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";

/// A server with one model of its own, unless `model_name` is empty.
#[derive(Clone)]
pub struct Settings {
    pub model_name: String,
    pub batching: brim_batcher::Settings,
    pub step_timeout: Duration,
    pub prices: Prices,
    pub other_models: Vec<ModelSettings>,
    pub max_loaded_bytes: Option<usize>,
    pub ledger: Option<brim_ledger::Options>,
    pub needs_ledger: bool,
    pub access: Access,
    pub limits: Limits,
    pub tls: Option<Tls>,
}

impl Settings {
    /// A model on the same device and terms as its own.
    pub fn local(&self, loader: Arc<dyn Loader>) -> LocalSettings {
        let terms = LocalTerms {
            batching: self.batching,
            prices: self.prices,
        };
        LocalSettings {
            device: "cpu".into(),
            loader,
            terms: Arc::new(move |_| Ok(terms)),
            is_on_demand: false,
            unload_after: None,
            step_timeout: self.step_timeout,
            asked_revision: None,
        }
    }

    fn with(self, own: &Lent) -> brim_server::Settings {
        let own = model(
            &self.model_name,
            Source::Local(self.local(Arc::new(own.clone()))),
        );
        let own = (!self.model_name.is_empty()).then_some(own);
        brim_server::Settings {
            models: own.into_iter().chain(self.other_models).collect(),
            gateway: brim_gateway::Settings {
                access: self.access,
                limits: self.limits,
                tls: self.tls,
            },
            max_loaded_bytes: self.max_loaded_bytes,
            needs_ledger: self.needs_ledger,
        }
    }
}

pub fn model(name: &str, source: Source) -> ModelSettings {
    ModelSettings {
        name: Some(name.into()),
        aliases: Vec::new(),
        identity: name.into(),
        source,
    }
}

pub struct Plan {
    pub folder: TempDir,
    pub capacity: Capacity,
    pub settings: Settings,
    pub has_admin_address: bool,
    pub commit: Option<String>,
    /// If absent, they are beside the ledger.
    pub jobs: Option<brim_jobs::Options>,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            folder: tokenizers::folder(&tokenizers::byte_level(), &tokenizers::config()),
            capacity: Capacity {
                kv_blocks: 8000,
                step_tokens: 64,
                step_sequences: 8,
                ..Capacity::default()
            },
            has_admin_address: false,
            commit: None,
            jobs: None,
            settings: Settings {
                model_name: "owner/model".into(),
                batching: brim_batcher::Settings {
                    max_queue: 100,
                    speculation: false,
                    targets: Targets {
                        ttft: Duration::from_secs(600),
                        tpot: Duration::from_secs(60),
                    },
                    occupancy: brim_batcher::Occupancy::Ignored,
                    ..Default::default()
                },
                step_timeout: Duration::from_secs(60),
                prices: Prices::rented(36.0, PriceSource::Configured, [5.0, 20.0]),
                other_models: Vec::new(),
                max_loaded_bytes: None,
                ledger: None,
                needs_ledger: false,
                access: Access::default(),
                limits: Limits {
                    reader_timeout: Duration::from_secs(600),
                    ..Limits::default()
                },
                tls: None,
            },
        }
    }
}

#[derive(Clone)]
pub struct Server {
    pub http: String,
    pub grpc: String,
    pub admin: String,
    pub script: Arc<Script>,
}

pub struct Running {
    server: Server,
    pub stops: futures::channel::mpsc::UnboundedSender<Stop>,
    pub reloads: futures::channel::mpsc::UnboundedSender<anyhow::Result<Settings>>,
    pub task: JoinHandle<anyhow::Result<()>>,
}

impl std::ops::Deref for Running {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl Running {
    pub async fn stop(self) -> anyhow::Result<()> {
        self.stops.unbounded_send(Stop::Now).unwrap();
        self.task.await.unwrap()
    }
}

/// Each has its name for a key.
pub fn tenants(names: &[&str]) -> Access {
    let account = |name: &str| Account {
        tenant: name.into(),
        ..Account::default()
    };
    Access {
        keys: names
            .iter()
            .map(|&name| (hash_key(name), Role::Tenant(name.into())))
            .collect(),
        accounts: names
            .iter()
            .map(|&name| (name.into(), account(name)))
            .collect(),
    }
}

impl Plan {
    pub fn with_ledger(folder: &std::path::Path) -> Self {
        let mut plan = Self::default();
        plan.settings.ledger = Some(brim_ledger::Options {
            path: folder.join("brim.db"),
            replica: "one".into(),
            keep: Duration::from_secs(3600),
            ..Default::default()
        });
        plan
    }

    pub fn load(&self, script: &Arc<Script>) -> Model {
        let roofline = |rows: usize| {
            (
                Work::positions(0, rows),
                Duration::from_micros(250 * rows.max(8) as u64),
            )
        };
        Model {
            engine: Box::new(ScriptedEngine::new(self.capacity, script.clone())),
            step_time: StepTimeModel::fit(&[1, 2, 4, 8, 16, 32].map(roofline)),
            tokenizer: Arc::new(Tokenizer::load(self.folder.path()).unwrap()),
            defaults: GenerationConfig::load(self.folder.path()).unwrap(),
            commit: self.commit.clone(),
        }
    }

    pub async fn start(self, answer: &[TokenId]) -> Running {
        let script = Arc::new(Script::default());
        *script.answer.lock().unwrap() = answer.to_vec();
        let (own, ledger) = (Lent::new(self.load(&script)), self.settings.ledger.clone());
        let bind = async || TcpListener::bind("127.0.0.1:0").await.unwrap();
        let listeners = Listeners {
            http: bind().await,
            grpc: bind().await,
            admin: Some(bind().await).filter(|_| self.has_admin_address),
        };
        let url = |listener: &TcpListener| format!("http://{}", listener.local_addr().unwrap());
        let server = Server {
            http: url(&listeners.http),
            grpc: url(&listeners.grpc),
            admin: url(listeners.admin.as_ref().unwrap_or(&listeners.http)),
            script,
        };
        let (stops, stopped) = futures::channel::mpsc::unbounded();
        let (reloads, reloaded) = futures::channel::mpsc::unbounded();
        let jobs = self.jobs.or(ledger
            .as_ref()
            .map(|ledger| brim_jobs::Options::beside(&ledger.path)));
        let started = brim_server::Server::start(self.settings.with(&own), ledger).await;
        if let (Ok(server), Some(jobs)) = (&started, jobs) {
            server.take_jobs(jobs);
        }
        let reloaded = reloaded.map(move |new: anyhow::Result<Settings>| Ok(new?.with(&own)));
        let task = tokio::spawn(async { started?.serve(listeners, reloaded, stopped).await });
        Running {
            server,
            stops,
            reloads,
            task,
        }
    }
}

pub async fn start(answer: &[TokenId]) -> Running {
    Plan::default().start(answer).await
}

/// Trusts no certificates: reading the system's takes longer than most requests.
pub fn client() -> reqwest::Client {
    let builder = reqwest::Client::builder().tls_certs_only([]);
    builder.build().unwrap()
}

pub fn merged(mut base: Value, more: &Value) -> Value {
    base.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    base
}

pub fn chat(more: Value) -> Value {
    merged(
        json!({"model": "owner/model", "messages": [{"role": "user", "content": "Hi"}]}),
        &more,
    )
}

pub fn completion(more: Value) -> Value {
    merged(json!({"prompt": "Hi<go>", "max_tokens": 1000}), &more)
}

/// The data of each event; `[DONE]` becomes a string.
pub async fn events(response: Response) -> Vec<Value> {
    assert_eq!(response.status(), 200);
    let data = response
        .bytes_stream()
        .eventsource()
        .map(|event| event.unwrap().data);
    data.map(|data| serde_json::from_str(&data).unwrap_or(data.into()))
        .collect()
        .await
}

pub fn texts(events: &[Value]) -> Vec<&str> {
    let choices = events.iter().map(|event| &event["choices"][0]);
    choices
        .filter_map(|c| c["delta"]["content"].as_str().or(c["text"].as_str()))
        .collect()
}

pub async fn until(what: &str, condition: impl AsyncFn() -> bool) {
    for _ in 0..6000 {
        if condition().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it never happened that {what}");
}

/// The sum of a metric's samples that have every one of `labels`.
pub fn sum(metrics: &str, name: &str, labels: &[&str]) -> Option<f64> {
    let lines = metrics
        .lines()
        .filter(|line| line.starts_with(&format!("brim_{name}{{")));
    let lines = lines.filter(|line| {
        labels
            .iter()
            .all(|label| line.contains(&format!("\"{label}\"")))
    });
    lines
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .reduce(|a, b| a + b)
}

impl Server {
    pub async fn channel(&self) -> tonic::transport::Channel {
        tonic::transport::Channel::from_shared(self.grpc.clone())
            .unwrap()
            .connect()
            .await
            .unwrap()
    }

    pub async fn get(&self, route: &str) -> Response {
        let request = client().get(format!("{}{route}", self.http));
        request.send().await.unwrap()
    }

    pub async fn post(&self, route: &str, body: impl ToString) -> Response {
        let request = client().post(format!("{}{route}", self.http));
        request.body(body.to_string()).send().await.unwrap()
    }

    /// Sends a request from a task of its own; aborting the task closes the connection.
    pub fn spawn(&self, route: &'static str, body: Value) -> JoinHandle<Value> {
        let server = self.clone();
        tokio::spawn(async move {
            let text = server.post(route, body).await.text().await.unwrap();
            serde_json::from_str(&text).unwrap_or(text.into())
        })
    }

    pub async fn ok(&self, route: &str, body: Value) -> Value {
        let response = self.post(route, &body).await;
        let (status, answer) = (response.status(), response.json().await.unwrap());
        assert_eq!(status, 200, "{body} gave {answer}");
        answer
    }

    /// The `error` of a response that must have `status`.
    pub async fn refusal(&self, route: &str, body: impl ToString, status: u16) -> Value {
        let response = self.post(route, body.to_string()).await;
        assert_eq!(response.status(), status, "{:.200}", body.to_string());
        response.json::<Value>().await.unwrap()["error"].take()
    }

    pub async fn stream(&self, route: &str, body: Value) -> Vec<Value> {
        events(
            self.post(route, merged(body, &json!({"stream": true})))
                .await,
        )
        .await
    }

    /// A chat's text and finish reason, which must be the same streamed and whole.
    pub async fn answer(&self, more: Value) -> (String, String) {
        let whole = self.ok(CHAT, chat(more.clone())).await["choices"][0].take();
        let events = self.stream(CHAT, chat(more)).await;
        assert_eq!(whole["message"]["content"], texts(&events).concat());
        assert_eq!(
            whole["finish_reason"],
            events[events.len() - 2]["choices"][0]["finish_reason"]
        );
        (
            texts(&events).concat(),
            whole["finish_reason"].as_str().unwrap().into(),
        )
    }

    /// The prompt that a request becomes.
    pub async fn rendered(&self, body: Value) -> Value {
        self.ok("/detokenize", self.ok("/tokenize", body).await)
            .await["prompt"]
            .take()
    }

    pub async fn metrics(&self) -> String {
        self.get("/metrics").await.text().await.unwrap()
    }

    pub async fn metric(&self, name: &str, labels: &[&str]) -> f64 {
        sum(&self.metrics().await, name, labels).unwrap()
    }

    pub async fn until_metric(&self, name: &str, labels: &[&str], value: f64) {
        until(&format!("{name} {labels:?} is {value}"), async || {
            self.metric(name, labels).await == value
        })
        .await;
    }

    pub async fn until_step(&self, number: usize) {
        until("the step began", async || {
            self.script.steps.load(SeqCst) >= number
        })
        .await;
    }

    pub async fn assert_empty(&self) {
        for gauge in [
            "requests_running",
            "requests_waiting",
            "kv_cache_usage_ratio",
        ] {
            assert_eq!(self.metric(gauge, &[]).await, 0.0, "{gauge}");
        }
    }
}
