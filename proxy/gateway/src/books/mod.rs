//! The server's running totals. Each amount enters here once, and goes on to the metrics, the
//! dashboard and the ledger.

mod device;
mod maker;
mod money;
mod requests;
mod router;
mod steps;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use brim_batcher::{Accuracy, Batcher, Budget, Limit, Load, Tenant};
use brim_ledger::{Entry, Recorder, Sums};
use brim_meter::{
    EnergyMeter, MINUTE, Pace, Power, Prices, Profile, Recent, State, StepTime, Totals, Typical,
};
use brim_step::{Counter, Counters, DeviceKind, Handshake, Step};
use prometheus::{Gauge, GaugeVec, Registry, TextEncoder};

use crate::Settings;
use crate::health::Health;
use device::DeviceGauges;
use maker::Maker;
use money::MoneyMetrics;
pub use requests::Outcome;
use requests::RequestMetrics;
use steps::StepMetrics;

/// Requests that the dashboard draws on.
const LATEST: usize = 500;
/// How often the ledger is given the step-time model.
const PROFILE_PERIOD: Duration = Duration::from_secs(1);

pub struct Books {
    pub ledger: Option<Arc<Recorder>>,
    pub health: Health,
    pub steps: StepMetrics,
    pub requests: RequestMetrics,
    registry: Registry,
    started: Instant,
    model: String,
    engine: Handshake,
    /// Held while a scrape reads, so that its books balance.
    live: Mutex<Live>,
    device: DeviceGauges,
    money: MoneyMetrics,
    info: GaugeVec,
    targets: GaugeVec,
    reload_failed: Gauge,
    ledger_failing: Gauge,
    unwritten: Gauge,
    engine_up: Gauge,
    restarts: prometheus::Counter,
}

#[derive(Clone)]
pub struct Live {
    pub prices: Prices,
    pub ever: Totals,
    pub recent: Recent<Totals>,
    pub limits: [Recent<f64>; Limit::NAMES.len()],
    pub tenants: BTreeMap<Arc<str>, Sums>,
    /// Newest first.
    pub latest: VecDeque<Entry>,
    pub counters: Counters,
    pub load: Load,
    energy: EnergyMeter,
    step_time: StepTime,
    typical: Typical,
    accuracy: Accuracy,
    booked_at: Duration,
    profiled_at: Duration,
}

impl Books {
    pub fn new(settings: &Settings, engine: &Handshake, batcher: &Batcher) -> Result<Self> {
        let model = [("model".to_owned(), settings.model_name.clone())];
        let make = Maker(Registry::new_custom(
            Some("brim".into()),
            Some(model.into()),
        )?);
        let live = Live {
            prices: settings.prices,
            ever: Totals::default(),
            recent: Recent::default(),
            limits: Default::default(),
            tenants: BTreeMap::new(),
            latest: VecDeque::new(),
            counters: Counters::default(),
            load: batcher.load(),
            energy: EnergyMeter::default(),
            step_time: *batcher.step_time(),
            typical: batcher.typical(),
            accuracy: batcher.accuracy(),
            booked_at: Duration::ZERO,
            profiled_at: Duration::ZERO,
        };
        let start = |options| {
            Recorder::start(
                options,
                settings.prices,
                live.profile(&settings.model_name, engine),
            )
            .map(Arc::new)
        };
        let info = ["version", "device", "policy", "price_source"];
        let books = Self {
            ledger: settings.ledger.clone().map(start).transpose()?,
            started: Instant::now(),
            model: settings.model_name.clone(),
            engine: engine.clone(),
            live: Mutex::new(live),
            device: DeviceGauges::new(&make)?,
            money: MoneyMetrics::new(&make, &engine.device)?,
            steps: StepMetrics::new(&make, engine.capacity.kv_blocks)?,
            requests: RequestMetrics::new(&make)?,
            info: make.gauges(
                "info",
                "What is serving, and where its figures come from.",
                &info,
            )?,
            targets: make.gauges(
                "target_seconds",
                "The configured latency targets.",
                &["kind"],
            )?,
            reload_failed: make.gauge(
                "config_reload_failed",
                "1 while the config file is not the one in use.",
            )?,
            ledger_failing: make.gauge("ledger_failing", "1 while the ledger can't be written.")?,
            unwritten: make.gauge(
                "ledger_unwritten_requests",
                "Requests that are booked only in memory.",
            )?,
            health: Health::default(),
            engine_up: make.gauge(
                "engine_up",
                "0 while the engine is being started or sought again.",
            )?,
            restarts: make.add(prometheus::Counter::new(
                "engine_restarts_total",
                "Times that a lost engine came back.",
            ))?,
            registry: make.0,
        };
        books.engine_up.set(1.0);
        books.configure(settings);
        books.steps.load(batcher.load());
        Ok(books)
    }

    pub fn configure(&self, settings: &Settings) {
        let mut live = self.live();
        live.prices = settings.prices;
        self.describe(&mut live);
        self.reload_failed.set(0.0);
        self.info.reset();
        let (policy, price_source) = (
            settings.batching.policy.name(),
            settings.prices.source.name(),
        );
        self.info
            .with_label_values(&[
                env!("CARGO_PKG_VERSION"),
                &self.engine.device.name,
                policy,
                price_source,
            ])
            .set(1.0);
        let targets = settings.batching.targets;
        for (kind, target) in [("ttft", targets.ttft), ("tpot", targets.tpot)] {
            self.targets
                .with_label_values(&[kind])
                .set(target.as_secs_f64());
        }
        let accounts = &settings.access.accounts;
        let everyone = accounts.is_empty().then(|| Tenant::default().name);
        for name in accounts.keys().chain(&everyone) {
            self.requests.introduce(name);
            self.money.busy_usd(name);
        }
    }

    pub fn reload_failed(&self) {
        self.reload_failed.set(1.0);
    }

    pub fn engine_is_up(&self, is_up: bool) {
        self.health
            .engine_is_down
            .store(!is_up, std::sync::atomic::Ordering::Relaxed);
        self.engine_up.set(is_up.into());
        self.restarts.inc_by(is_up.into());
    }

    pub fn ledger_is_failing(&self) -> bool {
        self.ledger
            .as_ref()
            .is_some_and(|ledger| ledger.is_failing())
    }

    /// The server's clock.
    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// Gives the power that the time was booked at.
    pub fn time(&self, state: State, elapsed: Duration) -> Power {
        let (live, seconds) = (&mut *self.live(), elapsed.as_secs_f64());
        let power = live.energy.spend(state, seconds, &live.prices);
        self.add(
            live,
            Totals::of_time(state, seconds, power, live.prices.source),
        );
        live.booked_at = self.now();
        if live.booked_at > live.profiled_at + PROFILE_PERIOD {
            self.describe(live);
        }
        power
    }

    pub fn counters(&self, counters: Counters) {
        let live = &mut *self.live();
        let joules = counters[Counter::EnergyJoules as usize].map(|reading| reading.value);
        let correction_joules = live.energy.observe(joules, &live.prices);
        if correction_joules != 0.0 {
            self.add(
                live,
                Totals {
                    correction_joules,
                    correction_usd: live.prices.usd(0.0, correction_joules),
                    ..Totals::default()
                },
            );
        }
        live.counters = counters;
    }

    pub fn load(&self, load: Load) {
        self.steps.load(load);
        self.live().load = load;
    }

    pub fn step(
        &self,
        step: &Step,
        budget: Budget,
        totals: Totals,
        power: Power,
        batcher: &Batcher,
    ) {
        self.steps.step(step, budget, batcher.accuracy());
        let live = &mut *self.live();
        for (tenant, seconds) in batcher.last_step_by_tenant() {
            self.money
                .busy_usd(tenant)
                .inc_by(seconds * power.usd_per_second);
        }
        self.add(live, totals);
        live.limits[budget.limit as usize].add(self.now(), 1.0);
        (live.step_time, live.typical, live.accuracy) =
            (*batcher.step_time(), batcher.typical(), batcher.accuracy());
    }

    /// `committed` is called if and when the ledger holds it.
    pub fn request(&self, entry: Entry, pace: &Pace, committed: impl FnOnce() + Send + 'static) {
        let (mut live, now, sums) = (self.live(), self.now(), Sums::of(&entry.bill));
        self.requests.ended(&entry, &sums, pace);
        *live.tenants.entry(entry.labels.tenant.clone()).or_default() += sums;
        live.latest.truncate(LATEST - 1);
        live.latest.push_front(entry.clone());
        let waste = Totals {
            wasted_flops: sums.wasted_flops(),
            ..Totals::default()
        };
        live.ever += waste;
        // Only as much as is likely to lie in the last minute.
        live.recent.add(
            now,
            waste * MINUTE.div_duration_f64(now - pace.arrived()).min(1.0),
        );
        if let Some(ledger) = &self.ledger {
            ledger.time(waste);
            ledger.request(entry, committed);
        }
    }

    pub fn step_time(&self) -> StepTime {
        self.live().step_time
    }

    pub fn profile(&self) -> Profile {
        self.live().profile(&self.model, &self.engine)
    }

    pub fn snapshot(&self) -> Live {
        self.live().clone()
    }

    pub fn render(&self) -> prometheus::Result<String> {
        self.ledger_failing.set(self.ledger_is_failing().into());
        self.unwritten.set(
            self.ledger
                .as_ref()
                .map_or(0.0, |ledger| ledger.unwritten_requests()),
        );
        let live = self.live();
        self.device.show(&live.counters, &live.energy, &live.prices);
        self.money.show(
            live.booked_at.as_secs_f64(),
            live.ever,
            &live.recent.last_minute(self.now()),
        );
        let mut families = self.registry.gather();
        families.extend(router::gauges(
            &self.model,
            live.load,
            self.engine.capacity.kv_blocks,
        )?);
        drop(live);
        TextEncoder::new().encode_to_string(&families)
    }

    /// Writes what the ledger still lacks. It waits for the disk.
    pub fn close(&self) {
        let since_last_step = self.now() - self.live().booked_at;
        self.time(State::Idle, since_last_step);
        self.describe(&mut self.live());
        self.ledger.as_ref().inspect(|ledger| ledger.close());
    }

    fn add(&self, live: &mut Live, totals: Totals) {
        live.ever += totals;
        live.recent.add(self.now(), totals);
        self.ledger.as_ref().inspect(|ledger| ledger.time(totals));
    }

    fn describe(&self, live: &mut Live) {
        live.profiled_at = live.booked_at;
        self.ledger.as_ref().inspect(|ledger| {
            ledger.describe(live.prices, live.profile(&self.model, &self.engine))
        });
    }

    fn live(&self) -> MutexGuard<'_, Live> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Live {
    fn profile(
        &self,
        model: &str,
        Handshake {
            shape,
            capacity,
            device,
            ..
        }: &Handshake,
    ) -> Profile {
        let [busy, idle] =
            [State::Busy, State::Idle].map(|state| self.energy.power(state, &self.prices));
        Profile {
            format_version: Profile::FORMAT_VERSION,
            model: model.into(),
            device: device.name.clone(),
            is_gpu: matches!(device.kind, DeviceKind::Gpu { .. }),
            shape: *shape,
            capacity: *capacity,
            peaks: device.peaks().0,
            steps: self.ever.steps as u64,
            step_seconds: self.typical.step_time(),
            drift: self.typical.drift(),
            stall_seconds: self.ever.stalled_seconds / self.ever.steps.max(1.0),
            step_error: self.accuracy.median_error,
            usd_per_hour: busy.usd_per_second * 3600.0,
            price_source: self.prices.source,
            idle_watts: idle.watts,
            busy_watts: busy.watts,
            energy_source: busy.source,
        }
    }
}
