//! Where one step's time went, found by asking what the same work would take in ever larger batches.

use brim_step::{Ceilings, ModelShape};

use crate::limits::BatchLimits;
use crate::step_time::StepTime;
use crate::totals::Totals;
use crate::work::Work;

/// What kept waiting requests out of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Held {
    ByLimit,
    ByKv,
    ByTarget,
}

pub struct Losses<'a> {
    pub model: &'a StepTime,
    pub limits: &'a BatchLimits,
    /// The most rows that the engine takes in a step.
    pub most_rows: usize,
    pub shape: &'a ModelShape,
    /// Without them or a known shape, all that the largest batch would take counts as arithmetic.
    pub peaks: Option<Ceilings>,
}

#[derive(Clone, Copy, Debug)]
pub struct Observed {
    pub work: Work,
    pub sequences: usize,
    pub seconds: f64,
    /// The part of that time for which the host gave the kernels no core.
    pub starved_seconds: f64,
    /// Running and waiting requests, divided by the requests in the step.
    pub demand: f64,
    pub held: Held,
}

impl Losses<'_> {
    /// The nine parts sum to the step's time. Each is the time that one change would save, after the
    /// changes above it:
    ///
    /// | Part | Is saved by |
    /// | --- | --- |
    /// | `starved` | Cores for the kernels |
    /// | `limit`, `kv` | Taking in the requests that waited, as far as the TPOT target allows |
    /// | `target` | Taking in the rest of them |
    /// | `demand` | Traffic enough to fill the batch that the limits and targets allow |
    /// | `other_batch` | Traffic enough, and no limits or targets |
    /// | `kernel` | Running that batch on the roofline |
    /// | `memory` | Never waiting for memory |
    /// | `arithmetic` | Nothing |
    pub fn split(&self, step: Observed) -> Totals {
        let (Self { model, limits, .. }, work) = (self, step.work);
        let scale = (step.seconds - step.starved_seconds) / model.predict(work);
        let per_copy = |copies: f64| scale * model.predict_copies(work, copies) / copies;
        let most = (self.most_rows as f64 / work.rows as f64).max(1.0);
        let wanted = step.demand.clamp(1.0, most);
        let tpot = limits.step_time.as_secs_f64();
        let in_time = model.most_copies(work, 1.0..wanted, tpot);
        let largest = limits.copies_in_pools(work, 0.0).clamp(wanted, most);

        let bounds = self.peaks.filter(|_| self.shape.is_known());
        let [roofline, arithmetic] = bounds.map_or([f64::INFINITY; 2], |peaks| {
            self.at_peaks(work, largest, peaks)
        });

        let mut left = step.seconds;
        let mut reduce_to = |seconds: f64| {
            let saved = (left - seconds).max(0.0);
            left -= saved;
            saved
        };
        let mut totals = Totals {
            starved_seconds: reduce_to(step.seconds - step.starved_seconds),
            ..Totals::default()
        };
        *match step.held {
            Held::ByLimit => &mut totals.limit_seconds,
            Held::ByKv => &mut totals.kv_seconds,
            Held::ByTarget => &mut totals.target_seconds,
        } = reduce_to(per_copy(in_time));
        totals.target_seconds += reduce_to(per_copy(wanted));
        totals.demand_seconds =
            reduce_to(scale * model.full_batch_seconds(work, step.sequences, limits));
        totals.other_batch_seconds = reduce_to(per_copy(largest));
        totals.kernel_seconds = reduce_to(roofline);
        totals.memory_seconds = reduce_to(arithmetic);
        totals.arithmetic_seconds = reduce_to(0.0);
        totals
    }

    /// The seconds for `work` on the roofline, as one of that many copies in a step, and for its
    /// arithmetic alone.
    fn at_peaks(&self, work: Work, copies: f64, peaks: Ceilings) -> [f64; 2] {
        let arithmetic = work.flops(self.shape) as f64 / peaks.flops_per_second;
        let matrices = work.matrices();
        let rows = (work.rows as f64 * copies) as u64;
        let in_batch = Work {
            rows,
            experts: self.model.experts(rows) as u64,
            ..matrices
        };
        let weights = in_batch.weight_bytes(self.shape);
        let for_matrices = matrices.flops(self.shape) as f64 / peaks.flops_per_second;
        let reading = |bytes: f64| bytes / peaks.bytes_per_second;
        // The matrices and attention are separate kernels, so each has its own knee.
        let roofline = for_matrices.max(reading(weights as f64 / copies))
            + (arithmetic - for_matrices).max(reading(work.cache_bytes(self.shape) as f64));
        [roofline, arithmetic]
    }
}
