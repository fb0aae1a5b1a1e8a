//! Splits a step's measured time among its sequences, in the step-time model's proportions.

use brim_meter::{EnergySource, Held, Losses, Observed, Power, TokenKind, Totals, Work};
use brim_step::StepResult;

use crate::draft::Limit;
use crate::roster::Roster;

/// Gives what the step adds to the books, but for its time itself and the tokens that it gave.
pub fn charge(
    roster: &mut Roster,
    (work, limit): (Work, Limit),
    result: &StepResult,
    power: Power,
    losses: &Losses,
) -> Totals {
    let Losses {
        model,
        limits,
        shape,
        ..
    } = *losses;
    let (chunks, seconds) = (
        roster.running.iter().filter(|s| s.planned > 0).count(),
        result.elapsed.as_secs_f64(),
    );
    let scale = seconds / model.predict(work);
    let fullness = model.full_batch_seconds(work, chunks, limits) / model.predict(work);
    let share = model.shares(work, chunks);
    // Padding is shared by rows, in whole FLOPs that sum to it.
    let padding_to =
        |row: u64| u128::from(result.padding_flops) * u128::from(row) / u128::from(work.rows);

    let mut totals = Totals {
        steps: 1.0,
        step_sequences: chunks as f64,
        bytes: work.step_bytes(shape) as f64,
        flops: (work.flops(shape) + result.padding_flops) as f64,
        ..losses.split(Observed {
            work,
            sequences: chunks,
            seconds,
            starved_seconds: result.starved.as_secs_f64(),
            demand: (roster.running.len() + roster.queue.len()) as f64 / chunks as f64,
            held: match limit {
                Limit::MaxSequences | Limit::MaxStepTokens => Held::ByLimit,
                Limit::Kv => Held::ByKv,
                Limit::Demand | Limit::Tpot | Limit::Ttft | Limit::Occupancy => Held::ByTarget,
            },
        })
    };
    if work.rows > 2 * work.samples.max(1) {
        (
            totals.prefill_flops,
            totals.prefill_bytes,
            totals.prefill_seconds,
        ) = (totals.flops, totals.bytes, seconds);
    }
    let mut row = 0;
    for sequence in roster.running.iter_mut().filter(|s| s.planned > 0) {
        let (part, end) = (
            sequence.with_drafts(sequence.drafts.len()),
            sequence.computed + sequence.planned,
        );
        let busy = scale * share(part);
        roster.shares.charge(sequence.account, sequence.class, busy);
        let padding = (padding_to(row + part.rows) - padding_to(row)) as u64;
        let again = sequence
            .positions(
                sequence.computed,
                end.min(sequence.furthest).saturating_sub(sequence.computed),
            )
            .flops(shape);
        let tab = &mut sequence.tab;
        tab.device_seconds += busy;
        tab.joules += busy * power.watts;
        tab.cost += busy * power.usd_per_second;
        tab.modelled_energy |= power.source == EnergySource::Modelled;
        tab.flops += part.flops(shape) + padding;
        tab.padding_flops += padding;
        tab.recomputed_flops += again;
        row += part.rows;

        totals.recomputed_flops += again as f64;
        totals.prompt_tokens += end
            .min(sequence.prompt_len)
            .saturating_sub(sequence.furthest) as f64;
        let kind = if sequence.computed < sequence.prompt_len {
            TokenKind::Prompt
        } else {
            TokenKind::Output
        };
        let [_, in_step, in_full_batch, alone] = totals.of_kind(kind);
        *in_step += busy;
        *in_full_batch += busy * fullness;
        *alone += scale * model.predict(part);
    }
    totals
}
