//! What a device did over some time, and the rates and ratios that follow.

use std::collections::BTreeMap;

use brim_step::Ceilings;
use serde::Serialize;

use crate::amounts;
use crate::bill::TimeSource;
use crate::energy::{EnergySource, Power};
use crate::prices::{JOULES_A_KWH, PriceSource, Prices};

/// What the device is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// A step is running.
    Busy,
    /// There is work, and no step is running.
    Stalled,
    Idle,
    /// An upstream is serving requests that did not come through brim.
    Bypassed,
}

impl State {
    pub const ALL: [Self; 4] = [Self::Busy, Self::Stalled, Self::Idle, Self::Bypassed];

    pub fn name(self) -> &'static str {
        ["busy", "stalled", "idle", "bypassed"][self as usize]
    }

    pub fn is_working(self) -> bool {
        matches!(self, Self::Busy | Self::Bypassed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Prompt,
    Output,
}

impl TokenKind {
    pub const ALL: [Self; 2] = [Self::Prompt, Self::Output];

    pub fn name(self) -> &'static str {
        ["prompt", "output"][self as usize]
    }

    pub fn in_words(self) -> &'static str {
        ["uncached prompt", "output"][self as usize]
    }
}

/// Which time a token is priced by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    AllIn,
    Busy,
    FullBatch,
    Serial,
}

impl Basis {
    pub const ALL: [Self; 4] = [Self::AllIn, Self::Busy, Self::Serial, Self::FullBatch];

    pub fn name(self) -> &'static str {
        ["all_in", "busy", "full_batch", "serial"][self as usize]
    }

    pub fn in_words(self) -> &'static str {
        [
            "All-in, with idle time",
            "While busy",
            "In full batches (estimate)",
            "One at a time (estimate)",
        ][self as usize]
    }
}

amounts! {
    /// The ledger stores these by name.
    Totals {
        busy_seconds,
        stalled_seconds,
        idle_seconds,
        busy_joules,
        stalled_joules,
        idle_joules,
        busy_usd,
        stalled_usd,
        idle_usd,
        /// The energy counter's joules less those booked.
        correction_joules,
        correction_usd,
        /// Time in any state whose energy was modelled, and whose price was an example.
        modelled_seconds,
        example_seconds,
        /// Tokens computed, so without cached ones, and the time that they took or would have taken.
        prompt_tokens,
        prompt_seconds,
        prompt_full_batch_seconds,
        prompt_serial_seconds,
        output_tokens,
        output_seconds,
        output_full_batch_seconds,
        output_serial_seconds,
        steps,
        step_sequences,
        /// All FLOPs executed, and all bytes that had to be read.
        flops,
        bytes,
        /// The part of `flops` that computed a position again.
        recomputed_flops,
        /// All waste, recomputing included. It is known only once a request has ended.
        wasted_flops,
        /// FLOPs, bytes and time of the steps that were mostly prefill.
        prefill_flops,
        prefill_bytes,
        prefill_seconds,
        /// Busy time by where it went, which [`crate::Losses`] explains.
        starved_seconds,
        limit_seconds,
        kv_seconds,
        target_seconds,
        demand_seconds,
        other_batch_seconds,
        memory_seconds,
        kernel_seconds,
        arithmetic_seconds,
        bypassed_seconds,
        bypassed_joules,
        bypassed_usd,
        /// The part of busy time that was split by the timing of an upstream's streams.
        estimated_seconds,
        /// The part of busy time whose FLOPs are not known, and so are missing from the counts.
        uncounted_seconds,
    }
}

/// `None` if there is nothing to divide by.
pub fn ratio(amount: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| amount / whole)
}

impl Totals {
    pub fn of_time(state: State, seconds: f64, power: Power, source: PriceSource) -> Self {
        let mut totals = Self {
            modelled_seconds: if power.source == EnergySource::Modelled {
                seconds
            } else {
                0.0
            },
            example_seconds: if source == PriceSource::Example {
                seconds
            } else {
                0.0
            },
            ..Self::default()
        };
        let [time, joules, usd] = totals.in_state(state);
        (*time, *joules, *usd) = (
            seconds,
            seconds * power.watts,
            seconds * power.usd_per_second,
        );
        totals
    }

    /// Its seconds, joules and dollars.
    pub fn in_state(&mut self, state: State) -> [&mut f64; 3] {
        match state {
            State::Busy => [
                &mut self.busy_seconds,
                &mut self.busy_joules,
                &mut self.busy_usd,
            ],
            State::Stalled => [
                &mut self.stalled_seconds,
                &mut self.stalled_joules,
                &mut self.stalled_usd,
            ],
            State::Idle => [
                &mut self.idle_seconds,
                &mut self.idle_joules,
                &mut self.idle_usd,
            ],
            State::Bypassed => [
                &mut self.bypassed_seconds,
                &mut self.bypassed_joules,
                &mut self.bypassed_usd,
            ],
        }
    }

    /// Tokens, then seconds: busy, in full batches and alone.
    pub fn of_kind(&mut self, kind: TokenKind) -> [&mut f64; 4] {
        match kind {
            TokenKind::Prompt => [
                &mut self.prompt_tokens,
                &mut self.prompt_seconds,
                &mut self.prompt_full_batch_seconds,
                &mut self.prompt_serial_seconds,
            ],
            TokenKind::Output => [
                &mut self.output_tokens,
                &mut self.output_seconds,
                &mut self.output_full_batch_seconds,
                &mut self.output_serial_seconds,
            ],
        }
    }

    /// The same time and energy at other prices.
    pub fn at(mut self, prices: &Prices) -> Self {
        for state in State::ALL {
            let [seconds, joules, usd] = self.in_state(state);
            *usd = prices.usd(*seconds, *joules);
        }
        self.correction_usd = prices.usd(0.0, self.correction_joules);
        self.example_seconds = if prices.source == PriceSource::Example {
            self.seconds()
        } else {
            0.0
        };
        self
    }

    pub fn seconds(&self) -> f64 {
        self.busy_seconds + self.stalled_seconds + self.idle_seconds + self.bypassed_seconds
    }

    pub fn joules(&self) -> f64 {
        let booked = self.busy_joules + self.stalled_joules + self.idle_joules;
        booked + self.bypassed_joules + self.correction_joules
    }

    pub fn usd(&self) -> f64 {
        self.own_usd() + self.bypassed_usd
    }

    /// What brim's own traffic has to pay for.
    pub fn own_usd(&self) -> f64 {
        self.busy_usd + self.stalled_usd + self.idle_usd + self.correction_usd
    }

    pub fn time_source(&self) -> TimeSource {
        match self.estimated_seconds > 0.0 {
            true => TimeSource::Estimated,
            false => TimeSource::Measured,
        }
    }

    /// Whether the counts of FLOPs miss under 1% of the busy time.
    pub fn has_flops(&self) -> bool {
        self.uncounted_seconds <= 0.01 * self.busy_seconds
    }

    pub fn useful_flops(&self) -> f64 {
        (self.flops - self.wasted_flops).max(0.0)
    }

    pub fn price_source(&self) -> PriceSource {
        if self.example_seconds > 0.0 {
            PriceSource::Example
        } else {
            PriceSource::Configured
        }
    }

    /// Counts as measured if under 1% of the time was modelled, as it is before the first reading.
    pub fn energy_source(&self) -> EnergySource {
        if self.modelled_seconds < 0.01 * self.seconds() {
            EnergySource::Measured
        } else {
            EnergySource::Modelled
        }
    }

    /// `None` without such tokens.
    pub fn usd_per_million(mut self, kind: TokenKind, basis: Basis) -> Option<f64> {
        let [tokens, busy, full_batch, serial] = self.of_kind(kind).map(|amount| *amount);
        let (seconds, usd) = match basis {
            Basis::AllIn => (busy, self.own_usd()),
            Basis::Busy => (busy, self.busy_usd),
            // A step of prompts alone may be larger, and so cheaper, than the TPOT target lets a full batch be.
            Basis::FullBatch => (full_batch.min(busy).min(serial), self.busy_usd),
            Basis::Serial => (serial, self.busy_usd),
        };
        ratio(1e6 * usd * ratio(seconds, self.busy_seconds)?, tokens)
    }

    /// How many times as long its work would take one request at a time. An estimate.
    pub fn batching_gain(&self) -> Option<f64> {
        let serial = self.prompt_serial_seconds + self.output_serial_seconds;
        ratio(serial, self.prompt_seconds + self.output_seconds)
    }

    /// All-in.
    pub fn usd_per_useful_pflop(&self) -> Option<f64> {
        ratio(self.own_usd(), self.useful_flops() / 1e15).filter(|_| self.has_flops())
    }

    /// By the device's own energy, in every state.
    pub fn useful_flops_per_kwh(&self) -> Option<f64> {
        let kwh = (self.joules() - self.bypassed_joules) / JOULES_A_KWH;
        ratio(self.useful_flops(), kwh).filter(|_| self.has_flops())
    }

    /// The headline figures, for JSON.
    pub fn figures(&self) -> impl Serialize + use<> {
        #[derive(Serialize)]
        struct Figures {
            busy_seconds: f64,
            stalled_seconds: f64,
            idle_seconds: f64,
            bypassed_seconds: f64,
            joules: f64,
            capacity_used: f64,
            mean_batch: Option<f64>,
            batching_gain: Option<f64>,
            usd_per_million_tokens: BTreeMap<&'static str, BTreeMap<&'static str, Option<f64>>>,
            usd_per_useful_pflop: Option<f64>,
            useful_flops_per_kwh: Option<f64>,
        }
        let bases = |kind| {
            Basis::ALL
                .map(|basis| (basis.name(), self.usd_per_million(kind, basis)))
                .into()
        };
        Figures {
            busy_seconds: self.busy_seconds,
            stalled_seconds: self.stalled_seconds,
            idle_seconds: self.idle_seconds,
            bypassed_seconds: self.bypassed_seconds,
            joules: self.joules(),
            capacity_used: self.capacity_used(),
            mean_batch: self.mean_batch(),
            batching_gain: self.batching_gain(),
            usd_per_million_tokens: TokenKind::ALL.map(|kind| (kind.name(), bases(kind))).into(),
            usd_per_useful_pflop: self.usd_per_useful_pflop(),
            useful_flops_per_kwh: self.useful_flops_per_kwh(),
        }
    }

    /// The mean number of requests in a step.
    pub fn mean_batch(&self) -> Option<f64> {
        ratio(self.step_sequences, self.steps)
    }

    pub fn busy_share(&self) -> f64 {
        self.per_second(self.busy_seconds)
    }

    pub fn capacity_used(&self) -> f64 {
        self.per_second(self.prompt_full_batch_seconds + self.output_full_batch_seconds)
    }

    pub fn mfu(&self, ceilings: &Ceilings) -> f64 {
        self.per_second(self.useful_flops()) / ceilings.flops_per_second
    }

    pub fn mbu(&self, ceilings: &Ceilings) -> f64 {
        self.per_second(self.bytes) / ceilings.bytes_per_second
    }

    pub fn per_second(&self, amount: f64) -> f64 {
        ratio(amount, self.seconds()).unwrap_or(0.0)
    }
}
