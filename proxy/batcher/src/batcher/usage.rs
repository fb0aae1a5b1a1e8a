//! Splits a step's measured time among its sequences, in the step-time model's proportions.

use brim_meter::{Losses, Observed, TokenKind, Totals, Work};
use brim_step::{Step, StepResult};

use super::Batcher;

impl Batcher {
    /// Adds each sequence's part of the step to its usage and its tenant's. Returns the step's totals,
    /// without its busy time and its output tokens.
    pub(super) fn split_step(&mut self, step: &Step, work: Work, result: &StepResult) -> Totals {
        let (model, limits, shape) = (self.model.current(), &self.limits, &self.engine.shape);
        let (queues, seconds) = (&mut self.queues, result.elapsed.as_secs_f64());
        let chunks = step.chunks.len();
        let scale = seconds / model.predict(work);
        let fullness = model.full_batch_seconds(work, chunks, limits) / model.predict(work);
        let share = model.shares(
            work,
            step.chunks.iter().map(|chunk| chunk.tokens.len() as u64),
        );
        // Padding is shared by rows, in whole FLOPs that sum to it.
        let padding_to =
            |row: u64| u128::from(result.padding_flops) * u128::from(row) / u128::from(work.rows);

        let losses = Losses {
            model,
            limits,
            most_rows: self.engine.capacity.step_tokens,
            shape,
            peaks: Some(self.engine.device.peaks().0),
        };
        let mut totals = losses.split(Observed {
            work,
            sequences: chunks,
            seconds,
            starved_seconds: result.starved.as_secs_f64(),
            demand: (queues.running.len() + queues.waiting.len()) as f64 / chunks as f64,
            held: self.planned_limit.held(),
        });
        (totals.steps, totals.step_sequences) = (1.0, chunks as f64);
        totals.bytes = work.step_bytes(shape) as f64;
        totals.flops = (work.flops(shape) + result.padding_flops) as f64;
        if work.rows > 2 * work.samples.max(1) {
            (totals.prefill_flops, totals.prefill_bytes) = (totals.flops, totals.bytes);
            totals.prefill_seconds = seconds;
        }
        let mut row = 0;
        self.last_step.clear();
        for sequence in queues.running.iter_mut().filter(|s| s.is_scheduled()) {
            let (start, seen) = (sequence.kv.computed, sequence.kv.max_computed);
            let (part, end) = (sequence.scheduled_work(), start + sequence.scheduled.rows);
            let busy = scale * share(part);
            (queues.fair_share).add_usage(sequence.tenant, sequence.class, busy);
            self.last_step.push((sequence.id, busy));
            let padding = (padding_to(row + part.rows) - padding_to(row)) as u64;
            let recomputed = sequence.work(start, end.min(seen).saturating_sub(start), 0);
            let usage = &mut sequence.usage;
            let unbatched = if chunks == 1 {
                busy
            } else {
                scale * model.predict(part)
            };
            usage.device_seconds += busy;
            usage.unbatched_seconds += unbatched;
            usage.flops += part.flops(shape) + padding;
            usage.padding_flops += padding;
            usage.recomputed_flops += recomputed.flops(shape);
            row += part.rows;

            totals.recomputed_flops += recomputed.flops(shape) as f64;
            totals.prompt_tokens += end.min(sequence.prompt_len).saturating_sub(seen) as f64;
            let kind = match start < sequence.prompt_len {
                true => TokenKind::Prompt,
                false => TokenKind::Output,
            };
            let [_, in_step, in_full_batch, alone] = totals.of_kind(kind);
            *in_step += busy;
            *in_full_batch += busy * fullness;
            *alone += unbatched;
        }
        totals
    }
}
