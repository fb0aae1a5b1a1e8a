use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use brim_loadtest::*;
use brim_meter::Targets;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep_until};

/// Chunks, each with its milliseconds from the start of the answer; or a status to fail with.
/// A string that ends in an empty line is sent as it is.
pub type Reply = Result<Vec<(u64, Value)>, u16>;

pub const MODEL: &str = "<script>alert(1)</script>";

pub struct Mock {
    pub url: String,
    pub seen: Arc<Mutex<Vec<(HeaderMap, Value)>>>,
}

pub fn text(text: &str) -> Value {
    json!({"choices": [{"text": text}]})
}

pub fn end(tokens: usize) -> Value {
    json!({"choices": [{"text": "", "finish_reason": "length"}], "usage": {"prompt_tokens": 10, "completion_tokens": tokens}})
}

pub fn one_token_after(ms: u64) -> Reply {
    Ok(vec![(ms, text("a")), (ms, end(1))])
}

impl Mock {
    /// Answers `seats` requests at a time. `reply` is given each request's number.
    pub async fn start(seats: usize, reply: fn(usize) -> Reply) -> Self {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let (log, seats) = (seen.clone(), Arc::new(Semaphore::new(seats)));
        let complete = async move |headers: HeaderMap, Json(body): Json<Value>| {
            let number = {
                let mut log = log.lock().unwrap();
                log.push((headers, body));
                log.len() - 1
            };
            let chunks = match reply(number) {
                Ok(chunks) => chunks,
                Err(status) => {
                    let error = json!({"error": {"message": "=1+1 <b>\u{1b}"}});
                    return (StatusCode::from_u16(status).unwrap(), Json(error)).into_response();
                }
            };
            let (seat, start) = (seats.acquire_owned().await, Instant::now());
            let events = stream::iter(chunks).then(move |(ms, chunk)| {
                let _held = &seat;
                async move {
                    sleep_until(start + Duration::from_millis(ms)).await;
                    Ok::<_, Infallible>(match chunk {
                        Value::String(whole) if whole.ends_with("\n\n") => whole,
                        Value::String(data) => format!("data: {data}\n\n"),
                        data => format!("data: {data}\n\n"),
                    })
                }
            });
            (
                [("content-type", "text/event-stream")],
                Body::from_stream(events),
            )
                .into_response()
        };
        let routes = Router::new()
            .route("/v1/completions", post(complete.clone()))
            .route("/v1/chat/completions", post(complete))
            .route(
                "/v1/models",
                get(async || Json(json!({"data": [{"id": MODEL}]}))),
            );
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = listener.local_addr().unwrap().to_string();
        let listener =
            axum::serve::ListenerExt::tap_io(listener, |socket| socket.set_nodelay(true).unwrap());
        tokio::spawn(axum::serve(listener, routes).into_future());
        Self { url, seen }
    }

    pub async fn target(&self, name: &str) -> Target {
        let valuation = Valuation {
            usd_per_hour: Some(3.6),
            ..Valuation::default()
        };
        Target::connect(name, &Connection::to(&self.url), valuation)
            .await
            .unwrap()
    }

    pub async fn measure(&self, workload: Workload) -> Report {
        measure(&session(workload), &[self.target("mock").await]).await
    }

    pub fn prompts(&self) -> Vec<Vec<u32>> {
        let seen = self.seen.lock().unwrap();
        seen.iter()
            .map(|(_, body)| serde_json::from_value(body["prompt"].clone()).unwrap())
            .collect()
    }
}

pub fn group() -> Group {
    Group {
        name: "all".into(),
        share: 1.0,
        prompt_tokens: Length::fixed(10),
        output_tokens: Length::fixed(4),
        prefix_tokens: 0,
        prefixes: 1,
        targets: Targets {
            ttft: Duration::from_secs(60),
            tpot: Duration::from_secs(60),
        },
        sends_targets: false,
        service_tier: None,
        api_key: None,
    }
}

pub fn one_by_one(requests: usize) -> Workload {
    Workload {
        source: Source::Synthetic(vec![group()]),
        arrivals: Arrivals::Closed,
        clients: Some(1),
        extent: Extent::Requests(requests),
        seed: 1,
    }
}

pub fn session(workload: Workload) -> Session {
    Session {
        workload,
        repeats: 1,
        warm_up: 0,
        prompt_seed: None,
        stop: watch::channel(false).1,
        on_progress: Box::new(|_, _| ()),
    }
}

pub async fn measure(session: &Session, targets: &[Target]) -> Report {
    let mut report = Report::new("Test", &session.workload, false);
    session.measure(targets, &mut report).await.unwrap();
    report
}

pub fn result(report: &Report) -> Value {
    report.json()["targets"][0]["result"].take()
}

/// A delay can only run over, and the slack is well under what each mistake would add or take away.
#[track_caller]
pub fn assert_ms(found: &Value, expected: f64) {
    assert!(
        (0.97 * expected..expected + 190.0).contains(&found.as_f64().unwrap()),
        "{found} is not {expected}"
    );
}
