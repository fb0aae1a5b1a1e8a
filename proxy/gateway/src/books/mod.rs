//! The server's running totals, as Prometheus metrics.
//!
//! Counters are floats: a GPU's FLOPs would pass 2^64 within a day.

mod device;
mod maker;
mod requests;
mod steps;

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use brim_batcher::{Accuracy, Batcher, Budget, Tenant};
use brim_meter::{
    Basis, EnergyMeter, Pace, Power, Prices, Profile, Recent, State, StepTime, TokenKind, Totals,
};
use brim_step::{Counters, DeviceKind, Handshake, Step};
use prometheus::{Counter, CounterVec, Gauge, GaugeVec, Opts, Registry, Result, TextEncoder};

use crate::Settings;
use crate::service::Usage;
use device::DeviceGauges;
use maker::Maker;
pub use requests::Outcome;
use requests::RequestMetrics;
use steps::StepMetrics;

/// In the order of [`State`].
const STATES: [&str; 3] = ["busy", "stalled", "idle"];

pub struct Books {
    registry: Registry,
    started: Instant,
    model: String,
    engine: Handshake,
    /// Also held while time is booked and while a scrape reads, so that a scrape's books balance.
    live: Mutex<Live>,
    device: DeviceGauges,
    pub steps: StepMetrics,
    pub requests: RequestMetrics,

    info: GaugeVec,
    targets: GaugeVec,
    reload_failed: Gauge,

    uptime: Gauge,
    seconds: [Counter; 3],
    joules: [Counter; 3],
    usd: CounterVec,
    stalled_usd: Counter,
    idle_usd: Counter,

    usd_per_million: GaugeVec,
    capacity_used: Gauge,
    mfu: Gauge,
    mbu: Gauge,
}

struct Live {
    prices: Prices,
    recent: Recent,
    energy: EnergyMeter,
    counters: Counters,
    steps: u64,
    step_time: StepTime,
    accuracy: Accuracy,
}

impl Books {
    pub fn new(settings: &Settings, engine: &Handshake, batcher: &Batcher) -> Result<Self> {
        let model = [("model".to_owned(), settings.model_name.clone())];
        let make = Maker(Registry::new_custom(
            Some("brim".into()),
            Some(model.into()),
        )?);
        let (ceilings, source) = engine.device.peaks();
        for (name, help, peak) in [
            (
                "peak_flops_per_second",
                "The arithmetic ceiling behind MFU.",
                ceilings.flops_per_second,
            ),
            (
                "peak_bytes_per_second",
                "The memory bandwidth behind MBU.",
                ceilings.bytes_per_second,
            ),
        ] {
            make.constant(Opts::new(name, help).const_label("source", source), peak)?;
        }
        let usd = Opts::new(
            "cost_usd_total",
            "Dollars, at the price that brim_info names.",
        );
        let usd = make.add(CounterVec::new(usd, &["state", "tenant"]))?;
        let live = Live {
            prices: settings.prices,
            recent: Recent::default(),
            energy: EnergyMeter::default(),
            counters: Counters::default(),
            steps: 0,
            step_time: *batcher.step_time(),
            accuracy: batcher.accuracy(),
        };
        let info = ["version", "device", "policy", "price_source"];
        let per_million = "Over the last minute. The full_batch and serial bases are estimates.";
        let capacity_used = "An estimate of the time that the last minute's work would take in full batches, over wall time.";
        let states = |name, help| make.counters(Opts::new(name, help), "state", STATES);
        let books = Self {
            started: Instant::now(),
            model: settings.model_name.clone(),
            engine: engine.clone(),
            live: Mutex::new(live),
            device: DeviceGauges::new(&make)?,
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

            uptime: make.gauge(
                "uptime_seconds",
                "Wall time when device time was last booked.",
            )?,
            seconds: states(
                "device_seconds_total",
                "Time in each state, each timed on its own.",
            )?,
            joules: states(
                "energy_joules_total",
                "Energy; modelled unless brim_energy_measured is 1.",
            )?,
            stalled_usd: usd.with_label_values(&["stalled", ""]),
            idle_usd: usd.with_label_values(&["idle", ""]),
            usd,

            usd_per_million: make.gauges(
                "cost_usd_per_million_tokens",
                per_million,
                &["kind", "basis"],
            )?,
            capacity_used: make.gauge("capacity_used_ratio", capacity_used)?,
            mfu: make.gauge(
                "mfu_ratio",
                "Useful FLOP/s over the peak, in the last minute.",
            )?,
            mbu: make.gauge(
                "mbu_ratio",
                "Bytes that had to move over peak bandwidth, in the last minute.",
            )?,
            registry: make.0,
        };
        books.configure(settings);
        books.steps.load(batcher.load());
        Ok(books)
    }

    pub fn configure(&self, settings: &Settings) {
        let mut live = self.live();
        live.prices = settings.prices;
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
        let everyone = settings.tenants.is_empty().then(Tenant::default);
        for Tenant { name, .. } in settings.tenants.values().chain(&everyone) {
            self.requests.introduce(name);
            self.usd.with_label_values(&["busy", name]);
        }
    }

    pub fn reload_failed(&self) {
        self.reload_failed.set(1.0);
    }

    /// The server's clock.
    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// Gives the power that the time was booked at. A busy step's dollars follow in [`Books::step`].
    pub fn time(&self, state: State, elapsed: Duration) -> Power {
        let (now, seconds) = (self.now(), elapsed.as_secs_f64());
        let Live {
            prices,
            recent,
            energy,
            ..
        } = &mut *self.live();
        recent.add(
            now,
            Totals {
                wall: seconds,
                ..Totals::default()
            },
        );
        let power = energy.spend(state, seconds, prices);
        self.uptime.set(now.as_secs_f64());
        self.seconds[state as usize].inc_by(seconds);
        self.joules[state as usize].inc_by(seconds * power.watts);
        match state {
            State::Busy => {}
            State::Stalled => self.stalled_usd.inc_by(seconds * power.usd_per_second),
            State::Idle => self.idle_usd.inc_by(seconds * power.usd_per_second),
        }
        power
    }

    pub fn counters(&self, counters: Counters) {
        let live = &mut *self.live();
        let joules =
            counters[brim_step::Counter::EnergyJoules as usize].map(|reading| reading.value);
        live.energy.observe(joules, &live.prices);
        live.counters = counters;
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
        self.steps.load(batcher.load());
        let mut live = self.live();
        for (tenant, seconds) in batcher.last_step_by_tenant() {
            self.usd
                .with_label_values(&["busy", tenant])
                .inc_by(seconds * power.usd_per_second);
        }
        live.recent.add(self.now(), totals);
        (live.steps, live.step_time, live.accuracy) =
            (live.steps + 1, *batcher.step_time(), batcher.accuracy());
    }

    pub fn request(&self, tenant: &str, outcome: Outcome, usage: &Usage, pace: &Pace) {
        let (mut live, now) = (self.live(), self.now());
        self.requests.outcome(tenant, outcome);
        self.requests.usage(tenant, usage, pace);
        live.recent
            .take_back(now, usage.receipt.wasted_flops, now - pace.arrived());
    }

    pub fn profile(&self) -> Profile {
        let (
            live,
            Handshake {
                shape,
                capacity,
                device,
                ..
            },
        ) = (self.live(), &self.engine);
        let [busy, idle] =
            [State::Busy, State::Idle].map(|state| live.energy.power(state, &live.prices));
        Profile {
            format_version: Profile::FORMAT_VERSION,
            model: self.model.clone(),
            device: device.name.clone(),
            is_gpu: matches!(device.kind, DeviceKind::Gpu { .. }),
            shape: *shape,
            capacity: *capacity,
            peaks: device.peaks().0,
            steps: live.steps,
            step_seconds: live.step_time,
            stall_seconds: self.seconds[State::Stalled as usize].get() / live.steps.max(1) as f64,
            step_error: live.accuracy.median_error,
            usd_per_hour: busy.usd_per_second * 3600.0,
            price_source: live.prices.source,
            idle_watts: idle.watts,
            busy_watts: busy.watts,
            energy_source: busy.source,
        }
    }

    pub fn render(&self) -> Result<String> {
        let live = self.live();
        self.device.show(&live.counters, &live.energy, &live.prices);
        let (minute, (ceilings, _)) = (live.recent.totals(), self.engine.device.peaks());
        self.capacity_used.set(minute.capacity_used());
        self.mfu.set(minute.mfu(&ceilings));
        self.mbu.set(minute.mbu(&ceilings));
        self.usd_per_million.reset();
        for (kind, kind_name) in [(TokenKind::Prompt, "prompt"), (TokenKind::Output, "output")] {
            for (basis, basis_name) in [
                (Basis::AllIn, "all_in"),
                (Basis::Busy, "busy"),
                (Basis::FullBatch, "full_batch"),
                (Basis::Serial, "serial"),
            ] {
                if let Some(usd) = minute.usd_per_million(kind, basis, &live.prices) {
                    self.usd_per_million
                        .with_label_values(&[kind_name, basis_name])
                        .set(usd);
                }
            }
        }
        let families = self.registry.gather();
        drop(live);
        TextEncoder::new().encode_to_string(&families)
    }

    fn live(&self) -> MutexGuard<'_, Live> {
        self.live
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}
