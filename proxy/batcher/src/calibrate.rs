//! Measures the step-time model at start-up, on dummy steps, before any block holds a request.

use std::time::Duration;

use brim_meter::{StepTimeModel, Work};
use brim_step::{
    BLOCK_TOKENS, BlockId, Engine, EngineError, Handshake, Sampling, Step, StepResult,
};

/// Once a step takes this many times as long as one row, the curve is past its knee and straight.
const PAST_THE_KNEE: u32 = 8;
/// A slow step need be only this far past it, since start-up would wait seconds for the next two.
const SLOW_STEP: Duration = Duration::from_millis(150);
const PAST_THE_KNEE_IF_SLOW: u32 = 4;
/// A shape is repeated until it has had this long, and its median is kept.
const TIME_PER_SHAPE: Duration = Duration::from_millis(60);
const MAX_REPEATS: usize = 5;
const LONG_CONTEXT: usize = 1024;

pub fn calibrate(engine: &mut dyn Engine) -> Result<StepTimeModel, EngineError> {
    let handshake = engine.handshake().clone();
    let mut measurements = Vec::new();
    let mut measure = |sequences, rows, context| {
        let step = dummy_step(&handshake, sequences, rows, context);
        if context > 0 {
            // The first touch of a block can cost a page fault.
            engine.run(&step, &mut StepResult::default())?;
        }
        let elapsed = median_time(engine, &step)?;
        measurements.push((Work::of_step(&step, &handshake.shape), elapsed));
        Ok::<_, EngineError>(elapsed)
    };

    // The first step pays for cold caches and sleeping threads.
    measure(1, 1, 0)?;
    let one_row = measure(1, 1, 0)?;
    let mut rows = 1;
    while 2 * rows <= handshake.capacity.step_tokens {
        rows *= 2;
        let enough = SLOW_STEP.clamp(PAST_THE_KNEE_IF_SLOW * one_row, PAST_THE_KNEE * one_row);
        if measure(1, rows, 0)? > enough {
            break;
        }
    }
    // These tell sampled rows, KV reads and attention pairs apart.
    let some = (rows / 4).max(1);
    measure(some, 1, 0)?;
    measure(some, 1, LONG_CONTEXT / 4)?;
    measure(1, some, LONG_CONTEXT)?;
    Ok(StepTimeModel::fit(&measurements[1..]))
}

/// As near to `sequences` chunks of `rows` tokens after `context` positions as the engine can take.
fn dummy_step(engine: &Handshake, sequences: usize, rows: usize, context: usize) -> Step {
    let capacity = engine.capacity;
    let sequences = sequences
        .min(capacity.step_sequences)
        .min(capacity.kv_blocks);
    let room = (capacity.kv_blocks / sequences * BLOCK_TOKENS).min(engine.shape.context);
    let rows = rows.min(room);
    let start = context.min(room - rows);
    let table_len = (start + rows).div_ceil(BLOCK_TOKENS);

    let mut step = Step::default();
    for first in (0..).step_by(table_len).take(sequences) {
        let table: Vec<BlockId> = (first..).take(table_len).collect();
        step.push(start, &vec![0; rows], &table, Some(Sampling::GREEDY));
    }
    step
}

fn median_time(engine: &mut dyn Engine, step: &Step) -> Result<Duration, EngineError> {
    let (mut result, mut times) = (StepResult::default(), Vec::new());
    while times.len() < MAX_REPEATS && times.iter().sum::<Duration>() < TIME_PER_SHAPE {
        engine.run(step, &mut result)?;
        times.push(result.elapsed);
    }
    times.sort();
    Ok(times[(times.len() - 1) / 2])
}
