//! Breaks the bill down into useful FLOPs and each kind of loss, and suggests what to change.

use serde::Serialize;

use crate::totals::{Totals, ratio};

/// A remedy is listed only if it would save this share of the bill.
const MIN_SAVING: f64 = 0.05;
/// With less of its capacity used, a device half the size would do.
pub const OVERSIZED: f64 = 0.3;

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    /// Its parts sum to the bill.
    pub waterfall: Vec<Part>,
    /// The largest first. They overlap little, but are each an estimate for that change alone.
    pub remedies: Vec<Remedy>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Part {
    pub part: &'static str,
    #[serde(skip)]
    pub in_words: &'static str,
    pub usd: f64,
    pub share: f64,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Remedy {
    pub cause: &'static str,
    pub loss: &'static str,
    pub remedy: &'static str,
    pub usd: f64,
    pub share: f64,
}

impl Diagnosis {
    pub fn of(totals: &Totals) -> Self {
        Self::over(totals, MIN_SAVING)
    }

    /// With the remedies that would save at least that share of the bill.
    pub fn over(totals: &Totals, least_saving: f64) -> Self {
        // A device that is free still has losses; its shares are of time.
        let t = totals;
        let busy_usd = t.busy_usd + t.correction_usd;
        let usd = [t.idle_usd, t.stalled_usd, busy_usd, t.bypassed_usd];
        let seconds = [
            t.idle_seconds,
            t.stalled_seconds,
            t.busy_seconds,
            t.bypassed_seconds,
        ];
        let [idle, stalled, busy, bypassed] = match t.usd() > 0.0 {
            true => usd.map(|usd| usd / t.usd()),
            false => seconds.map(|time| t.per_second(time)),
        };
        let batches = t.limit_seconds
            + t.kv_seconds
            + t.target_seconds
            + t.demand_seconds
            + t.other_batch_seconds;
        let at_best = t.memory_seconds + t.kernel_seconds + t.arithmetic_seconds;
        let per_second = ratio(busy, t.starved_seconds + batches + at_best).unwrap_or(0.0);
        let of_flops = |flops| ratio(flops, t.flops).unwrap_or(0.0).min(1.0);
        // Waste takes its share of the kernels' own losses with it.
        let (wasted, kept) = (of_flops(t.wasted_flops), 1.0 - of_flops(t.wasted_flops));
        let host = stalled + per_second * t.starved_seconds;

        let waterfall = [
            ("idle", "Idle", idle),
            ("host_bound", "Host-bound", host),
            ("small_batches", "Small batches", per_second * batches),
            (
                "memory_bound",
                "Memory-bound decode",
                per_second * t.memory_seconds * kept,
            ),
            (
                "kernel_efficiency",
                "Kernel efficiency",
                per_second * t.kernel_seconds * kept,
            ),
            ("wasted_work", "Wasted work", per_second * at_best * wasted),
            (
                "useful_flops",
                "Useful FLOPs",
                per_second * t.arithmetic_seconds * kept,
            ),
        ];
        let bypassed = (bypassed > 0.0).then_some(("bypassed", "Bypassed brim", bypassed));
        let for_traffic = match t.capacity_used() < OVERSIZED {
            true => {
                "send it more traffic, back-fill it with flex work, or move to a smaller device"
            }
            false => "send it more traffic, or back-fill it with flex work",
        };
        let mut remedies = [
            (
                "traffic",
                "too little traffic",
                for_traffic,
                idle + per_second * t.demand_seconds,
            ),
            (
                "host",
                "a starved host",
                "give the server cores that nothing else uses",
                host,
            ),
            (
                "batch_limit",
                "the batch limits",
                "raise the limits on a step's sequences and tokens",
                per_second * t.limit_seconds,
            ),
            (
                "kv_pool",
                "a full KV pool",
                "give it a larger KV pool",
                per_second * (t.kv_seconds + at_best * of_flops(t.recomputed_flops)),
            ),
            (
                "targets",
                "the latency targets",
                "loosen the TPOT target",
                per_second * t.target_seconds,
            ),
            // Half as many bytes take half as long.
            (
                "precision",
                "waiting for memory",
                "serve at a lower precision, such as int8",
                per_second * t.memory_seconds / 2.0,
            ),
        ];
        remedies.sort_by(|a, b| b.3.total_cmp(&a.3));
        Self {
            waterfall: (bypassed.into_iter().chain(waterfall))
                .map(|(part, in_words, share)| Part {
                    part,
                    in_words,
                    usd: share * t.usd(),
                    share,
                })
                .collect(),
            remedies: (remedies
                .into_iter()
                .filter(|remedy| remedy.3 >= least_saving))
            .map(|(cause, loss, remedy, share)| Remedy {
                cause,
                loss,
                remedy,
                usd: share * t.usd(),
                share,
            })
            .collect(),
        }
    }
}
