//! One upstream server: its connections, its health, its metrics and its device's time. Models that it
//! serves share it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use brim_meter::Prices;
use brim_schedule::{Health, Status, Timeline, lock};
use brim_scrape::dialect::{Dialect, Quantity};
use brim_step::{Ceilings, Counter, Counters};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::wire::{Address, Client, Facts, FindShape, Kind, Listed, Wanted};

const HEALTH_PERIOD: Duration = Duration::from_secs(1);
/// A server that answers no health check and sends no chunk for this long is frozen.
const SILENCE: Duration = Duration::from_secs(5);
const METRICS_PERIOD: Duration = Duration::from_millis(250);
/// A server with no metrics is asked again only this often, in case it has been restarted with them.
const NO_METRICS_PERIOD: Duration = Duration::from_secs(30);

/// It never waits for the device.
pub type ReadCounters = Box<dyn Fn() -> Counters + Send + Sync>;

/// The device behind an upstream, as far as the operator or this machine can tell.
#[derive(Clone, Debug, Default)]
pub struct Hardware {
    pub name: Option<String>,
    pub is_gpu: bool,
    pub peaks: Option<Ceilings>,
}

pub struct Server {
    pub(crate) client: Client,
    pub(crate) status: watch::Sender<Status>,
    pub(crate) timeline: Arc<Mutex<Timeline>>,
    kind: Mutex<Kind>,
    counters: Option<ReadCounters>,
    started: Instant,
    /// When a chunk last came from it, in milliseconds since `started`.
    heard_ms: AtomicU64,
}

impl Server {
    /// It is watched for as long as anything holds it.
    pub fn start(
        address: Address,
        key: Option<String>,
        prices: Prices,
        counters: Option<ReadCounters>,
    ) -> Result<Arc<Self>> {
        let server = Arc::new(Self {
            client: Client::new(address, key)?,
            status: watch::Sender::default(),
            timeline: Arc::new(Timeline::new(prices).into()),
            kind: Mutex::default(),
            counters,
            started: Instant::now(),
            heard_ms: 0.into(),
        });
        tokio::spawn(repeat(Arc::downgrade(&server), |server| async move {
            server.check_health().await
        }));
        tokio::spawn(repeat(Arc::downgrade(&server), |server| async move {
            server.read_metrics().await
        }));
        tokio::spawn(repeat(Arc::downgrade(&server), |server| async move {
            server.book_time()
        }));
        Ok(server)
    }

    pub fn has_key(&self, key: Option<&str>) -> bool {
        self.client.has_key(key)
    }

    pub fn set_prices(&self, prices: Prices) {
        lock(&self.timeline).set_prices(prices);
    }

    pub async fn list(&self) -> Result<Vec<Listed>> {
        let listed = self.client.list().await;
        let (kind, models) =
            listed.with_context(|| format!("can't use {}", self.client.address))?;
        *lock(&self.kind) = kind;
        Ok(models)
    }

    /// Finds a model in what [`Server::list`] gave.
    pub async fn describe(
        &self,
        models: &[Listed],
        wanted: &Wanted,
        find_shape: &FindShape,
    ) -> Result<Facts> {
        let kind = *lock(&self.kind);
        let facts = self.client.describe(kind, models, wanted, find_shape).await;
        facts.with_context(|| format!("can't use {}", self.client.address))
    }

    /// Whether it takes connections and is ready. One that is may still refuse brim's key.
    pub async fn is_up(&self) -> bool {
        self.check_health().await;
        self.status.borrow().health == Health::Up
    }

    pub(crate) fn heard(&self, at: Instant) {
        self.heard_ms
            .store((at - self.started).as_millis() as u64, Relaxed);
    }

    pub(crate) fn set_health(&self, health: Health, why: &str) {
        let address = &self.client.address;
        if self
            .status
            .send_if_modified(|status| std::mem::replace(&mut status.health, health) != health)
        {
            match health {
                Health::Up => tracing::info!("{address} is up again"),
                Health::Down => {
                    tracing::warn!("{address} gets no requests until it is up again: {why}")
                }
                Health::Frozen => tracing::warn!("{address} is taken for frozen: {why}"),
            }
        }
    }

    /// Resolves once it has been frozen for `patience`.
    pub(crate) async fn frozen_for(&self, patience: Duration) {
        let mut status = self.status.subscribe();
        loop {
            let _ = status
                .wait_for(|status| status.health == Health::Frozen)
                .await;
            let thawed = async {
                drop(
                    status
                        .wait_for(|status| status.health != Health::Frozen)
                        .await,
                )
            };
            if tokio::time::timeout(patience, thawed).await.is_err() {
                return;
            }
        }
    }

    /// This and the next two give the pause until their next turn.
    async fn check_health(&self) -> Duration {
        let (asked, route) = (Instant::now(), lock(&self.kind).health_route());
        let silence = async {
            let silent_until = || {
                asked.max(self.started + Duration::from_millis(self.heard_ms.load(Relaxed)))
                    + SILENCE
            };
            while Instant::now() < silent_until() {
                sleep_until(silent_until()).await;
            }
        };
        let answer = async {
            let response = self.client.get(route).send().await?;
            let status = response.status();
            response.bytes().await.map(|_| status)
        };
        tokio::select! {
            biased;
            answer = answer => match answer {
                Ok(status) if status.is_server_error() => self.set_health(Health::Down, &format!("{route} gave HTTP {status}")),
                Ok(_) => self.set_health(Health::Up, ""),
                // A machine that has gone answers no more than one that is frozen.
                Err(error) if error.is_timeout() => self.set_health(Health::Frozen, "it takes no connection"),
                Err(error) => self.set_health(Health::Down, &self.client.lost("can't be reached", error).message),
            },
            () = silence => self.set_health(Health::Frozen, &format!("it has sent nothing for {SILENCE:?}")),
        }
        HEALTH_PERIOD
    }

    async fn read_metrics(&self) -> Duration {
        let is_up = self.status.borrow().health == Health::Up;
        let page = match is_up {
            true => self
                .client
                .look_up(self.client.get("/metrics"))
                .await
                .unwrap_or_default(),
            false => Vec::new(),
        };
        // vLLM's page can have thousands of lines, which would hold up the streams.
        let load =
            tokio::task::spawn_blocking(move || Load::of(&String::from_utf8_lossy(&page))).await;
        let load = load.ok().flatten();
        let mut timeline = lock(&self.timeline);
        timeline.catch_up();
        // SGLang sets its gauges only once in 40 steps.
        let lag = if *lock(&self.kind) == Kind::Sglang {
            12
        } else {
            1
        };
        timeline
            .bypass
            .read(load.map_or(0.0, |load| load.requests), lag);
        // Only a change of health wakes those who wait.
        self.status.send_if_modified(|status| {
            status.kv_usage = load.and_then(|load| load.kv_usage);
            status.preemptions = load.map_or(status.preemptions, |load| load.preemptions as u64);
            false
        });
        match load.is_some() || !is_up || self.started.elapsed() < NO_METRICS_PERIOD / 10 {
            true => METRICS_PERIOD,
            false => NO_METRICS_PERIOD,
        }
    }

    fn book_time(&self) -> Duration {
        let counters = self
            .counters
            .as_ref()
            .map(|read| read())
            .unwrap_or_default();
        let mut timeline = lock(&self.timeline);
        timeline.catch_up();
        timeline.counters(counters);
        self.status.send_if_modified(|status| {
            status.occupancy = counters[Counter::SmOccupancy as usize];
            false
        });
        METRICS_PERIOD
    }
}

async fn repeat<F: Future<Output = Duration>>(
    server: Weak<Server>,
    turn: impl Fn(Arc<Server>) -> F,
) {
    while let Some(server) = server.upgrade() {
        sleep(turn(server).await).await;
    }
}

/// What an upstream's metrics say that it is doing.
#[derive(Clone, Copy)]
struct Load {
    /// Running and waiting.
    requests: f64,
    /// Of the engine with the most room, where there are several.
    kv_usage: Option<f64>,
    preemptions: f64,
}

impl Load {
    fn of(page: &str) -> Option<Self> {
        // Histograms are most of a page.
        let lines = page
            .split_inclusive('\n')
            .filter(|line| !line.contains("_bucket{") && !line.starts_with("brim_"));
        let page: String = lines.collect();
        let samples =
            Vec::from_iter(brim_scrape::samples(&page).filter(|sample| sample.value.is_finite()));
        let readings = Dialect::of(&samples)?.read(&page, &samples);
        let values = |quantity| {
            readings
                .get(&quantity)
                .into_iter()
                .flat_map(|series| series.values().copied())
        };
        Some(Self {
            requests: values(Quantity::Running)
                .chain(values(Quantity::Waiting))
                .sum(),
            kv_usage: values(Quantity::KvUsage).reduce(f64::min),
            preemptions: values(Quantity::Preemptions).sum(),
        })
    }
}
