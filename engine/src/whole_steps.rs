//! Self-tests that take whole steps through a loaded model, before any block holds a request.
//!
//! They use the model's own shapes, since a library picks its kernels by shape.

use anyhow::{Result, anyhow};
use brim_step::{BLOCK_TOKENS, BlockId, Engine, Sampling, Step, StepResult, TokenId};

use crate::device::Device;
use crate::runner::{Inspected, ModelRunner};

/// Rows that go before the ones under test: the same tile of a product, another, and another product.
const ROWS_BEFORE: [usize; 3] = [1, 70, 127];

fn tokens(engine: &dyn Engine, count: usize) -> Vec<TokenId> {
    let vocabulary = engine.handshake().shape.vocabulary;
    Vec::from_iter((1..=count).map(|index| (index * 7919 % vocabulary) as TokenId))
}

/// Whether graphs work, or why not. `None` on a device that uses none.
pub fn graphs<D: Device>(runner: &mut ModelRunner<D>) -> Result<Option<Result<(), String>>> {
    if runner.device.graphs().is_some() {
        // The second step of a size is captured, and its replay is held to a direct run.
        for token in tokens(runner, 2) {
            let mut step = Step::default();
            step.push(0, &[token], &[0], Some(Sampling::GREEDY));
            step.set_own_caches(&runner.handshake.shape, 0);
            (runner.run(&step, &mut StepResult::default())).map_err(|error| anyhow!(error))?;
        }
    }
    Ok(runner.device.graphs())
}

/// Whether a few tokens give the same logits, bit for bit, one by one as they do together, behind other rows.
pub fn is_batch_invariant(engine: &mut dyn Inspected) -> Result<bool> {
    let (capacity, shape) = (engine.handshake().capacity, engine.handshake().shape);
    let context = shape.context;
    let own = tokens(engine, 3.min(capacity.step_tokens).min(context));
    let mut alone = Vec::new();
    let piece = if shape.needs_whole_prompts() {
        own.len()
    } else {
        1
    };
    for (position, tokens) in own.chunks(piece).enumerate() {
        let mut step = Step::default();
        step.push(position, tokens, &[0], Some(Sampling::GREEDY));
        step.set_own_caches(&shape, 0);
        alone = engine.logits(&step)?;
    }
    let blocks = shape
        .window
        .map_or(capacity.kv_blocks, |_| capacity.window_blocks);
    let room = ((blocks - 1) * BLOCK_TOKENS)
        .min(capacity.step_tokens - own.len())
        .min(context);
    for rows in ROWS_BEFORE.map(|rows| rows.min(room)) {
        let mut step = Step::default();
        if rows > 0 && capacity.step_sequences > 1 && capacity.states != 1 {
            let table = Vec::from_iter(1..=rows.div_ceil(BLOCK_TOKENS) as BlockId);
            step.push(0, &tokens(engine, rows), &table, Some(Sampling::GREEDY));
            step.set_own_caches(&shape, 1);
            // So that the output head has rows before it too.
            step.score(rows.min(capacity.step_sequences - 1), None);
        }
        step.push(0, &own, &[0], Some(Sampling::GREEDY));
        step.set_own_caches(&shape, 0);
        if !engine.logits(&step)?.ends_with(&alone) {
            return Ok(false);
        }
    }
    Ok(true)
}
