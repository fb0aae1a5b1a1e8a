//! Several models behind one endpoint, on one device.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use brim_runtime::{Model, Turn};
use brim_server::{Loader, LocalSettings, ModelSettings, Source};
use futures::future::{BoxFuture, join_all};
use serde_json::{Value, json};

use crate::rig::*;
use crate::scripted::Script;
use crate::tokenizers::bytes;

const MIB: usize = 1 << 20;

/// A model of 1 MiB that answers with its own name.
#[derive(Default)]
struct Counted {
    script: Arc<Script>,
    loads: AtomicUsize,
    unloads: AtomicUsize,
    is_damaged: AtomicBool,
}

impl Loader for Counted {
    fn bytes(&self) -> BoxFuture<'static, Result<usize>> {
        Box::pin(async { Ok(MIB) })
    }

    fn load(&self, _: Turn) -> BoxFuture<'static, Result<Model>> {
        let load = || {
            ensure!(!self.is_damaged.load(SeqCst), "a damaged file");
            self.loads.fetch_add(1, SeqCst);
            Ok(Plan::default().load(&self.script))
        };
        Box::pin(std::future::ready(load()))
    }

    fn unload(&self, _: Model) {
        self.unloads.fetch_add(1, SeqCst);
    }
}

impl Counted {
    fn counts(&self) -> [usize; 2] {
        [self.loads.load(SeqCst), self.unloads.load(SeqCst)]
    }
}

fn add(settings: &mut Settings, name: &str, change: impl Fn(&mut LocalSettings)) -> Arc<Counted> {
    let loader = Arc::new(Counted::default());
    *loader.script.answer.lock().unwrap() = bytes(name);
    let mut local = settings.local(loader.clone());
    change(&mut local);
    settings.other_models.push(ModelSettings {
        aliases: vec![format!("{name}-alias")],
        ..model(name, Source::Local(local))
    });
    loader
}

async fn answer(server: &Server, model: &str) -> String {
    server.answer(json!({"model": model})).await.0
}

fn long(model: &str, tokens: usize) -> Value {
    completion(json!({"model": model, "max_tokens": tokens, "ignore_eos": true}))
}

async fn listed(server: &Server, key: &str) -> Vec<Value> {
    let request = client()
        .get(format!("{}/v1/models", server.http))
        .bearer_auth(key);
    let list: Value = request.send().await.unwrap().json().await.unwrap();
    list["data"]
        .as_array()
        .unwrap()
        .iter()
        .map(|model| model["id"].clone())
        .collect()
}

#[tokio::test]
async fn a_request_gets_the_model_that_it_names_if_its_tenant_may_use_it() {
    let mut plan = Plan::default();
    add(&mut plan.settings, "two", |_| ());
    let mut settings = plan.settings.clone();
    let server = plan.start(&bytes("one")).await;
    for (name, expected) in [("owner/model", "one"), ("two", "two"), ("two-alias", "two")] {
        assert_eq!(answer(&server, name).await, expected);
    }
    assert_eq!(server.metric("requests_total", &["two", "stop"]).await, 4.0);

    settings.access = tenants(&["all", "some"]);
    settings
        .access
        .accounts
        .get_mut("some")
        .unwrap()
        .quota
        .models = Some(vec!["two-alias".into()]);
    server.reloads.unbounded_send(Ok(settings)).unwrap();
    until("keys apply", async || {
        server.get("/v1/models").await.status() == 401
    })
    .await;
    assert_eq!(listed(&server, "some").await, ["two"]);
    assert_eq!(listed(&server, "all").await, ["owner/model", "two"]);
    for (key, model, status) in [
        ("some", "two", 200),
        ("some", "owner/model", 404),
        ("all", "owner/model", 200),
    ] {
        let request = client()
            .post(format!("{}{CHAT}", server.http))
            .bearer_auth(key);
        let response = request
            .json(&chat(json!({"model": model})))
            .send()
            .await
            .unwrap();
        assert_eq!(response.status(), status, "{key} {model}");
    }
}

#[tokio::test]
async fn a_swamped_model_takes_turns_with_another_and_their_device_is_billed_once() {
    let mut plan = Plan::default();
    let two = add(&mut plan.settings, "two", |_| ());
    let before_start = Instant::now();
    let server = plan.start(&[]).await;
    let after_start = Instant::now();
    for script in [&server.script, &two.script] {
        *script.step_time.lock().unwrap() = Duration::from_millis(2);
    }
    let swamp = Vec::from_iter((0..20).map(|_| server.spawn(TEXT, long("owner/model", 5000))));
    server.until_step(10).await;
    let steps = server.script.steps.load(SeqCst);
    server.ok(TEXT, long("two", 100)).await;
    assert!(server.script.steps.load(SeqCst) > steps + 20);
    assert!(swamp.iter().all(|request| !request.is_finished()));

    let passed = after_start.elapsed().as_secs_f64();
    let booked = async || server.metric("device_seconds_total", &[]).await;
    until("the time is booked", async || booked().await >= passed).await;
    let metrics = server.metrics().await;
    let [seconds, usd] =
        ["device_seconds_total", "cost_usd_total"].map(|name| sum(&metrics, name, &[]).unwrap());
    assert!(seconds <= before_start.elapsed().as_secs_f64());
    assert!((usd / (0.01 * seconds) - 1.0).abs() < 1e-6);
}

#[tokio::test]
async fn a_model_loads_once_for_its_first_requests_and_makes_room_by_unloading_the_least_used() {
    let mut plan = Plan::default();
    plan.settings.max_loaded_bytes = Some(2 * MIB);
    let [a, b, c] = ["a", "b", "c"]
        .map(|name| add(&mut plan.settings, name, |local| local.is_on_demand = true));
    let server = plan.start(&[]).await;
    let counts = || [a.counts(), b.counts(), c.counts()];
    assert_eq!(counts(), [[0, 0]; 3]);
    assert_eq!(
        join_all((0..4).map(|_| answer(&server, "a"))).await,
        ["a"; 4]
    );
    for name in ["b", "a", "c"] {
        assert_eq!(answer(&server, name).await, name);
    }
    assert_eq!(counts(), [[1, 0], [1, 1], [1, 0]]);

    b.is_damaged.store(true, SeqCst);
    let error = server.refusal(CHAT, chat(json!({"model": "b"})), 500).await;
    assert!(error["message"].to_string().contains("can't be loaded"));
    b.is_damaged.store(false, SeqCst);
    assert_eq!(answer(&server, "b").await, "b");
}

#[tokio::test]
async fn a_model_is_unloaded_when_idle_and_never_in_the_middle_of_a_request() {
    let mut plan = Plan::default();
    let two = add(&mut plan.settings, "two", |local| {
        (local.is_on_demand, local.unload_after) = (true, Some(Duration::from_millis(1)))
    });
    *two.script.step_time.lock().unwrap() = Duration::from_millis(5);
    let server = plan.start(&[]).await;
    assert_eq!(
        server.ok(TEXT, long("two", 120)).await["usage"]["completion_tokens"],
        120
    );
    until("it is unloaded", async || two.counts() == [1, 1]).await;
    assert_eq!(answer(&server, "two").await, "two");
}

#[tokio::test]
async fn a_reload_adds_a_model_and_lets_a_removed_one_finish() {
    let plan = Plan::default();
    let (without, mut with) = (plan.settings.clone(), plan.settings.clone());
    let two = add(&mut with, "two", |_| ());
    let server = plan.start(&bytes("one")).await;
    two.is_damaged.store(true, SeqCst);
    server.reloads.unbounded_send(Ok(with.clone())).unwrap();
    server.until_metric("config_reload_failed", &[], 1.0).await;
    assert_eq!(listed(&server, "").await, ["owner/model"]);

    two.is_damaged.store(false, SeqCst);
    server.reloads.unbounded_send(Ok(with)).unwrap();
    until("it is added", async || listed(&server, "").await.len() == 2).await;
    *two.script.step_time.lock().unwrap() = Duration::from_millis(20);
    let open = server.spawn(TEXT, long("two", 500));
    until("it has begun", async || two.script.steps.load(SeqCst) > 0).await;
    server.reloads.unbounded_send(Ok(without)).unwrap();
    until("it is removed", async || {
        listed(&server, "").await.len() == 1
    })
    .await;
    server.refusal(TEXT, long("two", 1), 404).await;
    *two.script.step_time.lock().unwrap() = Duration::ZERO;
    assert_eq!(open.await.unwrap()["usage"]["completion_tokens"], 500);
    until("it is unloaded", async || two.counts() == [1, 1]).await;
    assert_eq!(answer(&server, "owner/model").await, "one");
}
