//! Gated DeltaNet, one position after another, so that a result doesn't depend on where chunks end.
//!
//! A layer's state is each value head's matrix and then the convolution's earlier inputs. A matrix's
//! columns don't affect one another, so it is kept as `[strip of columns][key dimension][column]`,
//! and a strip stays in the first cache for all of a chunk's rows.

use std::ops::Range;

use anyhow::{Context, Result};
use brim_step::StateId;

use super::activation::times_sigmoid;
use super::memory::{Arena, Buffer, CACHE_LINE};
use super::norm;
use super::rows::{Operand, Rows};
use super::simd::Simd;
use crate::checkpoint::MAX_RECURRENT_SIZE;
use crate::device::{Recurrence, Setup};
use crate::model::{CONVOLUTION, DeltaNet};

const EARLIER: usize = CONVOLUTION - 1;
/// Columns in a strip, where a head's divide by it. A strip then takes at most 16 KiB.
const STRIP_COLUMNS: usize = 32;
/// How far ahead a state is asked for.
const PREFETCH_BYTES: usize = 4 << 10;

/// Rows of one chunk, up to a save. They work in the state that is saved to.
pub struct Segment {
    pub rows: Range<usize>,
    /// `None` at a sequence's start.
    pub from: Option<StateId>,
    pub to: StateId,
}

pub struct States {
    numbers: Buffer<f32>,
    pub net: DeltaNet,
    layers: usize,
    epsilon: f32,
}

/// One layer's work in one step.
pub struct Scan<'a> {
    pub states: &'a States,
    /// Among the recurrent layers.
    pub layer: usize,
    pub weights: &'a Recurrence<Vec<f32>>,
    pub projected: &'a Rows,
    pub controls: &'a Rows,
    pub output: &'a Operand,
}

impl States {
    pub fn new(
        net: DeltaNet,
        Setup {
            model, capacity, ..
        }: &Setup,
    ) -> Result<Self> {
        let layers = model.recurrent_index(model.layers.len());
        Ok(Self {
            numbers: (Arena::default().zeroed(capacity.states * layers * net.state_len()))
                .context("can't make the pool of states; lower engine.kv_cache_mib")?,
            net,
            layers,
            epsilon: model.norm_epsilon,
        })
    }
}

/// Every method needs the step's states to be validated, and that head of that chunk to itself.
impl Scan<'_> {
    fn state(&self, state: StateId) -> *mut f32 {
        let States {
            numbers,
            net,
            layers,
            ..
        } = self.states;
        numbers.at((state as usize * layers + self.layer) * net.state_len())
    }

    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    unsafe fn columns(&self, row: usize, first: usize, count: usize) -> &mut [f32] {
        // SAFETY: passed on to the caller.
        unsafe { (self.projected.values).part_mut(row * self.projected.stride + first, count) }
    }

    /// Of queries, keys and values together.
    pub fn heads(&self) -> usize {
        2 * self.states.net.key_heads + self.states.net.value_heads
    }

    /// Runs the convolution and its activation in place. Queries and keys are then scaled to length 1.
    #[inline(always)]
    pub unsafe fn convolve<S: Simd>(&self, s: S, segments: &[Segment], head: usize) {
        let net = &self.states.net;
        let (channels, keys_end) = (net.channels(), 2 * net.key_heads * net.key_size);
        let (first, size) = match head.checked_sub(2 * net.key_heads) {
            None => (head * net.key_size, net.key_size),
            Some(value_head) => (keys_end + value_head * net.value_size, net.value_size),
        };
        let kept = |state, back: usize| {
            (self.state(state)).wrapping_add(net.key_size * net.width() + back * channels + first)
        };
        let mut earlier = [[0.0; MAX_RECURRENT_SIZE]; EARLIER];
        // SAFETY: passed on to the caller.
        unsafe {
            if let Some(from) = segments[0].from {
                for (back, inputs) in earlier.iter_mut().enumerate() {
                    kept(from, back).copy_to(inputs.as_mut_ptr(), size);
                }
            }
            for segment in segments {
                for row in segment.rows.clone() {
                    let values = self.columns(row, first, size);
                    for at in (0..size).step_by(S::LANES) {
                        let (mut sum, mut newer) = (s.splat(0.0), s.read(&values[at..]));
                        for tap in (0..CONVOLUTION).rev() {
                            let weights =
                                s.read(&self.weights.convolution[tap * channels + first + at..]);
                            sum = s.mul_add(weights, newer, sum);
                            if let Some(inputs) =
                                tap.checked_sub(1).map(|back| &mut earlier[back][at..])
                            {
                                let older = s.read(inputs);
                                s.write(inputs, std::mem::replace(&mut newer, older));
                            }
                        }
                        s.write(&mut values[at..], times_sigmoid(s, sum, sum));
                    }
                    if first < keys_end {
                        let scale = (dot(s, values, values) + 1e-6).sqrt().recip();
                        values.iter_mut().for_each(|value| *value *= scale);
                    }
                }
                for (back, inputs) in earlier.iter().enumerate() {
                    kept(segment.to, back).copy_from(inputs.as_ptr(), size);
                }
            }
        }
    }

    /// Takes a value head through the chunk, and writes its normed and gated output.
    #[inline(always)]
    pub unsafe fn recur<S: Simd>(&self, s: S, segments: &[Segment], head: usize) {
        let (net, size) = (&self.states.net, self.states.net.value_size);
        // SAFETY: passed on to the caller.
        unsafe {
            match (size.is_multiple_of(STRIP_COLUMNS), STRIP_COLUMNS / S::LANES) {
                (true, 2) => self.strips::<S, 2>(s, segments, head),
                (true, _) => self.strips::<S, 4>(s, segments, head),
                (false, _) => self.strips::<S, 1>(s, segments, head),
            }
            for row in segments.iter().flat_map(|segment| segment.rows.clone()) {
                let values = self.columns(row, net.channels() - net.width() + head * size, size);
                let gates = self.columns(row, net.channels() + head * size, size);
                let (scale, to) = (
                    s.splat(norm::scale(s, values, self.states.epsilon)),
                    self.output.row(row),
                );
                for at in (0..size).step_by(S::LANES) {
                    let normed = s.mul(
                        s.mul(s.read(&values[at..]), scale),
                        s.read(&self.weights.gains[at..]),
                    );
                    let gate = s.read(&gates[at..]);
                    s.store(
                        to.at(head * size + at),
                        times_sigmoid(s, s.mul(normed, gate), gate),
                    );
                }
            }
        }
    }

    /// Replaces the head's values by its outputs.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn strips<S: Simd, const WIDE: usize>(&self, s: S, segments: &[Segment], head: usize) {
        let (net, columns) = (&self.states.net, WIDE * S::LANES);
        let (size, key_head) = (net.key_size, net.key_head(head));
        let query_scale = s.splat((size as f32).sqrt().recip());
        for first in (head * net.value_size..(head + 1) * net.value_size).step_by(columns) {
            for segment in segments {
                let strip = |state| self.state(state).wrapping_add(first * size);
                let to = strip(segment.to);
                let mut from = segment.from.map_or(to, strip);
                if segment.from.is_none() {
                    // SAFETY: passed on to the caller.
                    unsafe { to.write_bytes(0, size * columns) };
                }
                for row in segment.rows.clone() {
                    let part = |first| {
                        self.projected
                            .values
                            .part(row * self.projected.stride + first, size)
                    };
                    let (queries, keys) = (
                        part(key_head * size),
                        part((net.key_heads + key_head) * size),
                    );
                    let [strength, decay] = self.strength_and_decay(row, head);
                    let (decays, overlap) = (s.splat(decay), s.splat(dot(s, queries, keys)));
                    let [mut recalled, mut read, mut change] = [[s.splat(0.0); WIDE]; 3];
                    // SAFETY: passed on to the caller.
                    unsafe {
                        for (at, (&query, &key)) in queries.iter().zip(keys).enumerate() {
                            for i in 0..WIDE {
                                let old = s.load(from.add(at * columns + i * S::LANES));
                                recalled[i] = s.mul_add(old, s.splat(key), recalled[i]);
                                read[i] = s.mul_add(old, s.splat(query), read[i]);
                            }
                            for line in (0..columns).step_by(CACHE_LINE / size_of::<f32>()) {
                                s.prefetch(
                                    from.add(at * columns + line)
                                        .wrapping_byte_add(PREFETCH_BYTES),
                                );
                            }
                        }
                        let values =
                            self.columns(row, net.channels() - net.width() + first, columns);
                        for (i, values) in values.chunks_exact_mut(S::LANES).enumerate() {
                            let missing = s.mul_add(recalled[i], s.splat(-decay), s.read(values));
                            change[i] = s.mul(missing, s.splat(strength));
                            let output = s.mul_add(overlap, change[i], s.mul(decays, read[i]));
                            s.write(values, s.mul(output, query_scale));
                        }
                        for (at, &key) in keys.iter().enumerate() {
                            for i in 0..WIDE {
                                let at = at * columns + i * S::LANES;
                                let decayed = s.mul(s.load(from.add(at)), decays);
                                s.store(to.add(at), s.mul_add(s.splat(key), change[i], decayed));
                            }
                        }
                    }
                    from = to;
                }
            }
        }
    }

    #[inline(always)]
    fn strength_and_decay(&self, row: usize, head: usize) -> [f32; 2] {
        let controls = self.controls.row(row);
        let input = controls[controls.len() / 2 + head] + self.weights.decay_biases[head];
        let softplus = input.max(0.0) + (-input.abs()).exp().ln_1p();
        let log_decay = -self.weights.decay_rates[head] * softplus;
        // A decay that small would leave subnormal numbers, which are slow to multiply.
        let decay = if log_decay < -40.0 {
            0.0
        } else {
            log_decay.exp()
        };
        [(1.0 + (-controls[head]).exp()).recip(), decay]
    }
}

#[inline(always)]
fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = s.splat(0.0);
    for (a, b) in a.chunks_exact(S::LANES).zip(b.chunks_exact(S::LANES)) {
        sums = s.mul_add(s.read(a), s.read(b), sums);
    }
    s.sum_lanes(sums)
}
