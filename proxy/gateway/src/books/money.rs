//! Time, energy and money as metrics: running totals, and the last minute's rates.

use brim_meter::{Basis, Diagnosis, State, TokenKind, Totals};
use brim_step::{Ceilings, DeviceInfo};
use prometheus::{Counter, CounterVec, Gauge, GaugeVec, Opts, Result};

use super::maker::Maker;

const STATES: [(State, &str); 3] = [
    (State::Busy, "busy"),
    (State::Stalled, "stalled"),
    (State::Idle, "idle"),
];

pub struct MoneyMetrics {
    ceilings: Ceilings,
    uptime: Gauge,
    seconds: [Counter; 3],
    joules: [Counter; 3],
    usd: CounterVec,
    correction_joules: Gauge,
    correction_usd: Gauge,
    usd_per_million: GaugeVec,
    /// Families with no labels, since only a family can be empty.
    usd_per_pflop: GaugeVec,
    flops_per_kwh: GaugeVec,
    waterfall: GaugeVec,
    capacity_used: Gauge,
    mfu: Gauge,
    mbu: Gauge,
}

impl MoneyMetrics {
    pub fn new(make: &Maker, device: &DeviceInfo) -> Result<Self> {
        let (ceilings, source) = device.peaks();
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
        let states = |name, help| {
            make.counters(Opts::new(name, help), "state", STATES.map(|(_, name)| name))
        };
        let usd = Opts::new(
            "cost_usd_total",
            "Dollars, at the price that brim_info names.",
        );
        let per_million = "Over the last minute. The full_batch and serial bases are estimates.";
        let capacity_used = "An estimate of the time that the last minute's work would take in full batches, over wall time.";
        Ok(Self {
            ceilings,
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
            usd: make.add(CounterVec::new(usd, &["state", "tenant"]))?,
            correction_joules: make.gauge(
                "energy_correction_joules",
                "The energy counter's joules less those booked.",
            )?,
            correction_usd: make.gauge("energy_correction_usd", "What those joules cost.")?,
            usd_per_million: make.gauges(
                "cost_usd_per_million_tokens",
                per_million,
                &["kind", "basis"],
            )?,
            usd_per_pflop: make.gauges(
                "cost_usd_per_useful_pflop",
                "All-in, over the last minute.",
                &[],
            )?,
            flops_per_kwh: make.gauges(
                "useful_flops_per_kwh",
                "Over the last minute; modelled unless brim_energy_measured is 1.",
                &[],
            )?,
            waterfall: make.gauges(
                "waterfall_ratio",
                "An estimate of where the last minute's money went.",
                &["part"],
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
        })
    }

    pub fn busy_usd(&self, tenant: &str) -> Counter {
        self.usd.with_label_values(&["busy", tenant])
    }

    pub fn show(&self, uptime: f64, mut ever: Totals, minute: &Totals) {
        let raise =
            |counter: &Counter, total: f64| counter.inc_by((total - counter.get()).max(0.0));
        self.uptime.set(uptime);
        for (state, name) in STATES {
            let [seconds, joules, usd] = ever.in_state(state);
            raise(&self.seconds[state as usize], *seconds);
            raise(&self.joules[state as usize], *joules);
            if state != State::Busy {
                raise(&self.usd.with_label_values(&[name, ""]), *usd);
            }
        }
        self.correction_joules.set(ever.correction_joules);
        self.correction_usd.set(ever.correction_usd);

        self.capacity_used.set(minute.capacity_used());
        self.mfu.set(minute.mfu(&self.ceilings));
        self.mbu.set(minute.mbu(&self.ceilings));
        for part in Diagnosis::of(minute).waterfall {
            self.waterfall
                .with_label_values(&[part.part])
                .set(part.share);
        }
        let set = |family: &GaugeVec, labels: &[&str], value: Option<f64>| match value {
            Some(value) => family.with_label_values(labels).set(value),
            None => drop(family.remove_label_values(labels)),
        };
        set(&self.usd_per_pflop, &[], minute.usd_per_useful_pflop());
        set(&self.flops_per_kwh, &[], minute.useful_flops_per_kwh());
        for (kind, basis) in TokenKind::ALL
            .into_iter()
            .flat_map(|kind| Basis::ALL.map(|basis| (kind, basis)))
        {
            set(
                &self.usd_per_million,
                &[kind.name(), basis.name()],
                minute.usd_per_million(kind, basis),
            );
        }
    }
}
