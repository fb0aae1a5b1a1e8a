//! Chooses a token from a row of logits, with no full sort.
//!
//! Top-k and top-p come down to one cutoff on a token's weight. Tokens that tie with it are kept.

use brim_step::{Adjustment, Sampled, Sampling, Scored, TokenId};

use super::simd::{MAX_LANES, Simd};
use crate::logits::LogitsProcessor;

/// `logits` is padded to whole vectors past `vocabulary`, and `scratch` is as long as it.
#[inline(always)]
pub fn sample<S: Simd>(
    s: S,
    logits: &mut [f32],
    vocabulary: usize,
    (sampling, processor, draw): (&Sampling, LogitsProcessor, Option<f32>),
    end_tokens: &[TokenId],
    scratch: &mut [f32],
) -> Option<Sampled> {
    if !all_finite(s, logits, vocabulary) {
        return None;
    }
    logits[vocabulary..].fill(f32::NEG_INFINITY);

    let mut sampled = Sampled::default();
    let mut log_total = 0.0;
    if let Some(alternatives) = sampling.logprobs {
        let highest = highest(s, logits);
        log_total = highest + weigh(s, logits, highest, 1.0, scratch).ln();
        sampled.top_len = usize::from(alternatives).min(vocabulary);
        rank(logits, &mut sampled.top[..sampled.top_len], log_total);
    }
    let scored = |token: usize, logit: f32| Scored {
        token: token as TokenId,
        logprob: sampling.logprobs.map_or(0.0, |_| logit - log_total),
    };
    if let Some(token) = processor.forced {
        sampled.chosen = scored(token as usize, logits[token as usize]);
        return Some(sampled);
    }
    adjust(logits, processor);
    if !sampling.may_end {
        for &token in end_tokens {
            logits[token as usize] = f32::NEG_INFINITY;
        }
    }

    let highest = highest(s, logits);
    let token = match draw {
        None => first_equal(logits, highest)?,
        Some(draw) => {
            let total = weigh(s, logits, highest, sampling.temperature.recip(), scratch);
            let cutoff = cutoff(&mut scratch[..vocabulary], total, sampling);
            // Finding the cutoff reordered the weights.
            weigh(s, logits, highest, sampling.temperature.recip(), scratch);
            pick(&scratch[..vocabulary], cutoff.max(sampling.min_p), draw)?
        }
    };
    sampled.chosen = scored(token, unadjusted(logits[token], token, processor));
    Some(sampled)
}

#[inline(always)]
fn adjust(logits: &mut [f32], processor: LogitsProcessor) {
    for Adjustment {
        token,
        damping,
        shift,
    } in processor.adjustments
    {
        let logit = &mut logits[*token as usize];
        *logit = shift
            + if *logit > 0.0 {
                *logit / damping
            } else {
                *logit * damping
            };
    }
    for (logits, word) in logits.chunks_mut(32).zip(processor.mask) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 1 {
                *logit
            } else {
                f32::NEG_INFINITY
            };
        }
    }
}

/// The model's own logit, which is what a log-probability reports.
fn unadjusted(logit: f32, token: usize, processor: LogitsProcessor) -> f32 {
    let adjustment = processor
        .adjustments
        .iter()
        .find(|adjustment| adjustment.token as usize == token);
    adjustment.map_or(logit, |Adjustment { damping, shift, .. }| {
        match logit - shift {
            damped if damped > 0.0 => damped * damping,
            damped => damped / damping,
        }
    })
}

#[inline(always)]
fn all_finite<S: Simd>(s: S, logits: &mut [f32], vocabulary: usize) -> bool {
    logits[vocabulary..].fill(0.0);
    let mut zeros = s.splat(0.0);
    for vector in logits.chunks_exact(S::LANES) {
        zeros = s.add(zeros, s.mul(s.read(vector), s.splat(0.0)));
    }
    s.sum_lanes(zeros) == 0.0
}

#[inline(always)]
fn highest<S: Simd>(s: S, logits: &[f32]) -> f32 {
    let mut highest = s.splat(f32::NEG_INFINITY);
    for vector in logits.chunks_exact(S::LANES) {
        highest = s.max(highest, s.read(vector));
    }
    s.max_lanes(highest)
}

#[inline(always)]
fn first_equal(logits: &[f32], value: f32) -> Option<usize> {
    // Testing a whole group with no early exit lets the compiler use vectors.
    let holds = |group: &[f32]| group.iter().fold(false, |found, &l| found | (l == value));
    let start = logits.chunks_exact(MAX_LANES).position(holds)? * MAX_LANES;
    Some(start + logits[start..].iter().position(|&l| l == value)?)
}

/// Writes `exp((logit - highest) * sharpness)` and gives the total.
#[inline(always)]
fn weigh<S: Simd>(s: S, logits: &[f32], highest: f32, sharpness: f32, weights: &mut [f32]) -> f32 {
    let mut total = s.splat(0.0);
    for (logits, weights) in logits
        .chunks_exact(S::LANES)
        .zip(weights.chunks_exact_mut(S::LANES))
    {
        let weight = s.exp(s.mul(s.add(s.read(logits), s.splat(-highest)), s.splat(sharpness)));
        s.write(weights, weight);
        total = s.add(total, weight);
    }
    s.sum_lanes(total)
}

/// Fills `top` with the likeliest tokens; of equals, the lower id comes first.
fn rank(logits: &[f32], top: &mut [Scored], log_total: f32) {
    let Some(last) = top.len().checked_sub(1) else {
        return;
    };
    top.iter_mut()
        .for_each(|entry| entry.logprob = f32::NEG_INFINITY);
    for (token, &logprob) in (0..).zip(logits) {
        if logprob > top[last].logprob {
            let place = top.partition_point(|entry| entry.logprob >= logprob);
            top.copy_within(place..last, place + 1);
            top[place] = Scored { token, logprob };
        }
    }
    top.iter_mut().for_each(|entry| entry.logprob -= log_total);
}

/// The lowest weight that top-k and then top-p keep. Reorders `weights`.
fn cutoff(mut weights: &mut [f32], mut total: f32, sampling: &Sampling) -> f32 {
    let descending = |a: &f32, b: &f32| b.total_cmp(a);
    let mut cutoff = f32::MIN_POSITIVE;
    let top_k = sampling.top_k as usize;
    if (1..weights.len()).contains(&top_k) {
        cutoff = cutoff.max(*weights.select_nth_unstable_by(top_k - 1, descending).1);
        weights = keep_from(weights, cutoff);
        total = weights.iter().sum();
    }
    if sampling.top_p < 1.0 {
        // Weights under this can't add up to the share that top-p drops. The top weight is 1.
        let negligible = ((1.0 - sampling.top_p) * total / weights.len() as f32).min(1.0);
        weights = keep_from(weights, negligible.max(cutoff));
        weights.sort_unstable_by(descending);
        let mut wanted = f64::from(sampling.top_p * total);
        for &weight in &*weights {
            cutoff = weight;
            wanted -= f64::from(weight);
            if wanted <= 0.0 {
                break;
            }
        }
    }
    cutoff
}

fn keep_from(weights: &mut [f32], lowest: f32) -> &mut [f32] {
    let mut kept = 0;
    for index in 0..weights.len() {
        let weight = weights[index];
        weights[kept] = weight;
        kept += usize::from(weight >= lowest);
    }
    &mut weights[..kept]
}

/// The first kept token at which the running total passes `draw` of the whole.
#[inline(always)]
fn pick(weights: &[f32], cutoff: f32, draw: f32) -> Option<usize> {
    let kept = |&weight: &f32| if weight >= cutoff { weight } else { 0.0 };
    let group_total = |group: &[f32]| f64::from(group.iter().map(kept).sum::<f32>());
    let total: f64 = weights.chunks(MAX_LANES).map(group_total).sum();
    let mut left = total * f64::from(draw);
    for (index, group) in weights.chunks(MAX_LANES).enumerate() {
        let total = group_total(group);
        if left < total {
            let mut running = 0.0;
            let offset = group.iter().position(|weight| {
                running += kept(weight);
                left < f64::from(running)
            });
            return Some(index * MAX_LANES + offset?);
        }
        left -= total;
    }
    weights.iter().rposition(|&weight| weight >= cutoff)
}
