use std::sync::Arc;
use std::time::Duration;

use brim_accounting::{Accounting, Books, Deployment, Terms};
use brim_gateway::{Gateway, Listeners, ServedModel, Settings, Stop};
use brim_meter::{BatchLimits, PriceSource, Prices, Targets};
use brim_step::ModelShape;
use futures::channel::mpsc;
use reqwest::{RequestBuilder, Response};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use crate::scripted::Scripted;

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";

pub struct Server {
    http: String,
    pub grpc: String,
    /// Serves the model `first`, and answers "Hello world".
    pub first: Arc<Scripted>,
    /// Serves the model `second`, and answers "Bonjour".
    pub second: Arc<Scripted>,
    pub accounting: Arc<Accounting>,
    /// Those of `first`.
    pub books: Arc<Books>,
    pub stops: mpsc::UnboundedSender<Stop>,
    pub task: JoinHandle<anyhow::Result<()>>,
}

pub fn terms() -> Terms {
    let second = Duration::from_secs(1);
    Terms {
        prices: Prices::rented(1.0, PriceSource::Example, [1.0; 2]),
        policy: "fixed",
        targets: Targets {
            ttft: second,
            tpot: second,
        },
        batch_limits: BatchLimits {
            sequences: 8,
            step_tokens: 64,
            kv_positions: 128,
            step_time: second,
            window_positions: None,
            states: None,
        },
    }
}

const SHAPE: ModelShape = ModelShape {
    layers: 1,
    hidden: 16,
    intermediate: 16,
    heads: 1,
    kv_heads: 1,
    head_size: 16,
    vocabulary: 16,
    context: 100,
    weight_bytes: 2,
    ..ModelShape::UNKNOWN
};

pub async fn start() -> Server {
    start_with(Settings::default()).await
}

pub async fn start_with(settings: Settings) -> Server {
    start_with_ledger(settings, None).await
}

pub async fn start_with_ledger(settings: Settings, ledger: Option<brim_ledger::Options>) -> Server {
    let first = Arc::new(Scripted::new("first", &["Hello", " world"]));
    let second = Arc::new(Scripted::new("second", &["Bonjour"]));
    let own = brim_accounting::Settings {
        tenants: Vec::new(),
        needs_ledger: false,
    };
    let accounting = Accounting::start(own, ledger, |_| false).unwrap();
    let served = |backend: &Arc<Scripted>| {
        let deployment = Deployment {
            shape: SHAPE,
            ..Deployment::named(backend.name, None, "scripted")
        };
        ServedModel {
            name: backend.name.into(),
            aliases: Vec::new(),
            backend: backend.clone(),
            books: accounting.open_books(deployment, terms()).unwrap(),
        }
    };
    let models = vec![served(&first), served(&second)];
    let books = models[0].books.clone();
    let gateway = Gateway::new(models, accounting.clone(), Default::default(), settings);
    let bind = async || TcpListener::bind("127.0.0.1:0").await.unwrap();
    let listeners = Listeners {
        http: bind().await,
        grpc: bind().await,
        admin: None,
    };
    let url = |listener: &TcpListener| format!("http://{}", listener.local_addr().unwrap());
    let (stops, stopped) = mpsc::unbounded();
    Server {
        http: url(&listeners.http),
        grpc: url(&listeners.grpc),
        first,
        second,
        accounting,
        books,
        stops,
        task: tokio::spawn(async move { brim_gateway::serve(&gateway, listeners, stopped).await }),
    }
}

/// Trusts no certificates: reading the system's takes longer than most requests.
fn client() -> reqwest::Client {
    reqwest::Client::builder()
        .tls_certs_only([])
        .build()
        .unwrap()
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

/// The data of each server-sent event; `[DONE]` becomes a string.
pub async fn events(response: Response) -> Vec<Value> {
    let text = response.text().await.unwrap();
    let data = text.lines().filter_map(|line| line.strip_prefix("data: "));
    data.map(|data| data.parse().unwrap_or(data.into()))
        .collect()
}

impl Server {
    pub async fn get(&self, route: &str) -> Response {
        let request = client().get(format!("{}{route}", self.http));
        request.send().await.unwrap()
    }

    pub fn request(&self, route: &str, body: Value) -> RequestBuilder {
        client().post(format!("{}{route}", self.http)).json(&body)
    }

    pub async fn post(&self, route: &str, body: Value) -> Response {
        self.request(route, body).send().await.unwrap()
    }

    pub async fn json(&self, route: &str, body: Value) -> Value {
        self.post(route, body).await.json().await.unwrap()
    }

    /// How many requests are booked with `outcome`.
    pub async fn booked(&self, outcome: &str) -> f64 {
        let page = self.get("/metrics").await.text().await.unwrap();
        let label = format!("outcome=\"{outcome}\"");
        (page.lines())
            .filter(|line| line.starts_with("brim_requests_total{") && line.contains(&label))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }
}
