//! What a format or a precision costs in quality: how far its predictions are from a reference's.

use std::path::Path;

use anyhow::{Result, ensure};
use brim_step::{BLOCK_TOKENS, BlockId, Precision, Sampling, Step, TokenId};

use crate::load::{Options, open, read_shape};
use crate::sampling::log_total;

/// The text is cut into windows, and the second half of each is scored, as llama.cpp's perplexity tool does.
const WINDOW: usize = 512;
/// That tool leaves out tokens whose log-probability in the reference is this or less.
const LEAST_LOGPROB: f64 = -16.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Quality {
    pub positions: usize,
    /// In nats.
    pub mean_kl_divergence: f64,
    pub same_top_token: f64,
}

/// Of `options`, against the same files at exact precision with a 16-bit KV cache.
pub fn quality(path: &Path, options: &Options, tokens: &[TokenId]) -> Result<Quality> {
    let exact = Options {
        precision: Precision::Exact,
        kv_cache_int8: false,
        ..options.clone()
    };
    quality_against((path, &exact), (path, options), tokens)
}

/// Of any form of a model against any other, on a text's tokens. It holds both at once.
pub fn quality_against(
    reference: (&Path, &Options),
    judged: (&Path, &Options),
    tokens: &[TokenId],
) -> Result<Quality> {
    let open_for_one_window = |(path, options): (&Path, &Options)| {
        let shape = read_shape(path)?;
        anyhow::ensure!(
            shape.pooling.is_none(),
            "this model pools, so it has no tokens to judge"
        );
        // Windows and states may have only half of the pool, and keys may take twice their usual bytes.
        let pool_bytes =
            2 * (2 * WINDOW * shape.kv_bytes_per_position() + shape.costs().state_bytes);
        let options = Options {
            kv_cache_mib: Some(pool_bytes.div_ceil(crate::MIB)),
            max_step_tokens: WINDOW,
            max_sequences: WINDOW / 2,
            ..options.clone()
        };
        open(path, &options)
    };
    let (shape, other) = (read_shape(reference.0)?, read_shape(judged.0)?);
    ensure!(
        shape.vocabulary == other.vocabulary,
        "{} has a vocabulary of {} and {} has one of {}, so they can't be compared",
        reference.0.display(),
        shape.vocabulary,
        judged.0.display(),
        other.vocabulary
    );
    let window = WINDOW.min(shape.context).min(other.context);
    ensure!(
        tokens.len() >= window,
        "the text has {} tokens; judging quality needs {window}",
        tokens.len()
    );

    let (mut exact, mut lower) = (
        open_for_one_window(reference)?,
        open_for_one_window(judged)?,
    );
    let (table, mut quality) = (
        Vec::from_iter(0..window.div_ceil(BLOCK_TOKENS) as BlockId),
        Quality::default(),
    );
    for tokens in tokens.chunks_exact(window) {
        let mut step = Step::default();
        step.push(0, &tokens[..=window / 2], &table, Some(Sampling::GREEDY));
        step.add_drafts(&tokens[window / 2 + 1..window - 1]);
        step.set_own_caches(&shape, 0);
        let (exact, lower) = (exact.logits(&step)?, lower.logits(&step)?);
        for (exact, lower) in exact
            .chunks(shape.vocabulary)
            .zip(lower.chunks(shape.vocabulary))
        {
            let [(exact_top, exact_total), (lower_top, lower_total)] =
                [exact, lower].map(top_and_log_total);
            let pairs = exact
                .iter()
                .zip(lower)
                .map(|(&p, &q)| (f64::from(p) - exact_total, f64::from(q) - lower_total))
                .filter(|&(p, _)| p > LEAST_LOGPROB);
            quality.mean_kl_divergence += pairs.map(|(p, q)| p.exp() * (p - q)).sum::<f64>();
            quality.same_top_token += f64::from(exact_top == lower_top);
            quality.positions += 1;
        }
    }
    quality.mean_kl_divergence /= quality.positions as f64;
    quality.same_top_token /= quality.positions as f64;
    Ok(quality)
}

fn top_and_log_total(logits: &[f32]) -> (usize, f64) {
    let top = (0..logits.len())
        .max_by(|&a, &b| logits[a].total_cmp(&logits[b]))
        .unwrap_or(0);
    (top, log_total(logits))
}
