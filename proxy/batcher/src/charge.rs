//! Splits a step's measured time among its sequences, in the step-time model's proportions.

use brim_meter::{BatchLimits, EnergySource, Power, Spent, StepTime, Totals, Work};
use brim_step::{ModelShape, StepResult};

use crate::roster::Roster;

/// Gives what the step adds to the books.
pub fn charge(
    roster: &mut Roster,
    work: Work,
    result: &StepResult,
    power: Power,
    (model, limits, shape): (&StepTime, &BatchLimits, &ModelShape),
) -> Totals {
    let chunks = roster.running.iter().filter(|s| s.planned > 0).count();
    let scale = result.elapsed.as_secs_f64() / model.predict(work);
    let fullness = model.full_batch_seconds(work, chunks, limits) / model.predict(work);
    let share = model.shares(work, chunks);
    // Padding is shared by rows, in whole FLOPs that sum to it.
    let padding_to =
        |row: u64| u128::from(result.padding_flops) * u128::from(row) / u128::from(work.rows);

    let mut totals = Totals {
        bytes: work.step_bytes(shape) as f64,
        useful_flops: (work.flops(shape) + result.padding_flops) as f64,
        ..Totals::default()
    };
    let mut row = 0;
    for sequence in roster.running.iter_mut().filter(|s| s.planned > 0) {
        let part = sequence.chunk(sequence.planned);
        let busy = scale * share(part);
        roster.shares.charge(sequence.account, sequence.class, busy);
        let tab = &mut sequence.tab;
        tab.device_seconds += busy;
        tab.joules += busy * power.watts;
        tab.cost += busy * power.usd_per_second;
        tab.modelled_energy |= power.source == EnergySource::Modelled;
        tab.flops += part.flops(shape) + (padding_to(row + part.rows) - padding_to(row)) as u64;
        row += part.rows;

        let end = sequence.computed + sequence.planned;
        totals.prompt.tokens += end
            .min(sequence.prompt_len)
            .saturating_sub(sequence.furthest) as f64;
        totals.output.tokens += part.samples as f64;
        *match sequence.computed < sequence.prompt_len {
            true => &mut totals.prompt,
            false => &mut totals.output,
        } += Spent {
            tokens: 0.0,
            busy,
            full_batch: busy * fullness,
            serial: scale * model.predict(part),
        };
    }
    totals
}
