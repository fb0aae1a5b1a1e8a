//! Sampling in plain loops on the host, summed in f64. It defines which token a row of logits gives:
//! the candle device uses it, and the tuned kernels are held to it.

use brim_step::{Sampled, Sampling, Scored, Step, TokenId};
use rayon::prelude::*;

use crate::draw::draw;
use crate::logits::LogitsProcessor;

/// A token for each sampled row of the step. `logits` holds those rows, one after another.
pub fn sample_step(
    step: &Step,
    logits: &[f32],
    vocabulary: usize,
    end_tokens: &[TokenId],
) -> Vec<Option<Sampled>> {
    let wanted: Vec<_> = (step.chunks.iter())
        .flat_map(|chunk| chunk.sampled().map(move |sampled| (chunk, sampled)))
        .collect();
    (wanted.into_par_iter().zip(logits.par_chunks(vocabulary)))
        .map(|((chunk, (row, position, sampling)), logits)| {
            let processor =
                LogitsProcessor::new(&step.rules(chunk, row), &step.adjustments, &step.masks);
            sample(logits, (&sampling, processor), position, end_tokens)
        })
        .collect()
}

#[derive(Clone, Copy)]
struct Candidate {
    token: usize,
    logit: f32,
}

fn candidates(logits: &[f32]) -> Vec<Candidate> {
    let candidate = |(token, &logit)| Candidate { token, logit };
    logits.iter().enumerate().map(candidate).collect()
}

/// The likeliest first, and of equals the lower id.
fn by_rank(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

/// The first `count` by rank, in order.
fn likeliest(mut candidates: Vec<Candidate>, count: usize) -> Vec<Candidate> {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, by_rank);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(by_rank);
    candidates
}

fn sample(
    logits: &[f32],
    (sampling, processor): (&Sampling, LogitsProcessor),
    position: usize,
    end_tokens: &[TokenId],
) -> Option<Sampled> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return None;
    }
    let log_total = sampling.logprobs.map(|_| log_total(logits));
    let scored = |token: usize| Scored {
        token: token as TokenId,
        logprob: log_total.map_or(0.0, |total| (f64::from(logits[token]) - total) as f32),
    };
    let mut sampled = Sampled::default();
    if let Some(count) = sampling.logprobs {
        for candidate in likeliest(candidates(logits), count.into()) {
            sampled.top[sampled.top_len] = scored(candidate.token);
            sampled.top_len += 1;
        }
    }
    sampled.chosen = scored(match processor.forced {
        Some(token) => token as usize,
        None => {
            let banned = if sampling.may_end { &[] } else { end_tokens };
            choose(allowed(logits, processor, banned), sampling, position)?
        }
    });
    Some(sampled)
}

/// The log of the softmax's denominator.
pub fn log_total(logits: &[f32]) -> f64 {
    let highest = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let weights = logits.iter().map(|&l| (f64::from(l) - highest).exp());
    highest + weights.sum::<f64>().ln()
}

/// In id order, with their adjusted logits.
fn allowed(logits: &[f32], processor: LogitsProcessor, banned: &[TokenId]) -> Vec<Candidate> {
    let mut allowed = candidates(logits);
    for adjustment in processor.adjustments {
        let logit = &mut allowed[adjustment.token as usize].logit;
        *logit = adjustment.shift
            + if *logit > 0.0 {
                *logit / adjustment.damping
            } else {
                *logit * adjustment.damping
            };
    }
    allowed.retain(|&Candidate { token, .. }| {
        (processor.mask.is_empty() || processor.mask[token / 32] & (1 << (token % 32)) != 0)
            && !banned.contains(&(token as TokenId))
    });
    allowed
}

/// Top-k, then top-p, then min-p. Each keeps the tokens that tie with its last.
fn choose(mut kept: Vec<Candidate>, sampling: &Sampling, position: usize) -> Option<usize> {
    let best = *kept.iter().min_by(|a, b| by_rank(a, b))?;
    let Some(draw) = draw(sampling, position) else {
        return Some(best.token);
    };
    let weight = |candidate: &Candidate| {
        (f64::from(candidate.logit - best.logit) / f64::from(sampling.temperature)).exp()
    };
    let first_past = |candidates: &[Candidate], share: f32| {
        let weights: Vec<_> = candidates.iter().map(weight).collect();
        let mut left = f64::from(share) * weights.iter().sum::<f64>();
        let passes = |weight: &f64| {
            left -= weight;
            left < 0.0
        };
        candidates[weights.iter().position(passes).unwrap_or(weights.len() - 1)]
    };
    if sampling.top_k > 0 {
        let last = *likeliest(kept.clone(), sampling.top_k as usize).last()?;
        kept.retain(|candidate| candidate.logit >= last.logit);
    }
    if sampling.top_p < 1.0 {
        let last = first_past(&likeliest(kept.clone(), usize::MAX), sampling.top_p);
        kept.retain(|candidate| candidate.logit >= last.logit);
    }
    if sampling.min_p > 0.0 {
        kept.retain(|candidate| weight(candidate) >= f64::from(sampling.min_p));
    }
    Some(first_past(&kept, draw).token)
}
