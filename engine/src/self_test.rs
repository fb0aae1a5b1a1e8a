//! Holds each of a device's kernels to the reference: candle on the CPU, one row at a time.
//!
//! Both run the same ragged steps over a random one-layer model, and their values are compared
//! after each operation, so the first check that fails names the kernel at fault.

use anyhow::Result;
use brim_step::{
    Adjustment, BLOCK_TOKENS, BlockId, Capacity, ModelShape, Precision, Sampled, Sampling, Step,
};
use candle_core::{DType, Tensor};
use fastrand::Rng;

use crate::candle::CandlePlatform;
use crate::checkpoint::{Family, Model};
use crate::device::{Device, Platform, Select, Setup, WithPlatform, Write};
use crate::rotary::{Rotary, Scaling};
use crate::sampling::sample_step;
use crate::validate::Validator;
use crate::weights::Weights::Dense;

const KERNELS: [&str; 8] = [
    "embedding",
    "norm",
    "matrix product",
    "rotary",
    "attention",
    "head bias and norm",
    "gated product",
    "output head",
];
/// Set by rounding to eight bits, which peaked attention magnifies.
const INT8_TOLERANCE: f32 = 6e-2;
/// Against the reference's own bf16. A last-bit difference in an input can round the other way.
const BF16_TOLERANCE: f32 = 2e-2;
/// Against the reference's own FP8. A last-bit difference in an input can round to the next E4M3
/// number, a sixteenth away, which peaked attention magnifies.
const FP8_TOLERANCE: f32 = 0.15;
/// Sampling is checked on the device's own logits, so only its own rounding counts.
const LOGPROB_TOLERANCE: f32 = 1e-3;

#[derive(Clone, Debug)]
pub struct KernelCheck {
    pub kernel: &'static str,
    /// The largest difference, relative to the largest value. For sampling it is the largest
    /// difference in log-probability, and infinite if a token differs.
    pub error: f32,
    pub tolerance: f32,
}

impl KernelCheck {
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

#[derive(Clone, Debug)]
pub struct Case {
    pub shape: ModelShape,
    pub dtype: DType,
    pub precision: Precision,
    pub deterministic: bool,
    /// For each step, how many tokens each sequence adds.
    pub steps: Vec<Vec<usize>>,
    pub seed: u64,
}

/// What a device computed in one step.
struct Trace {
    /// One for each of [`KERNELS`].
    values: Vec<Vec<f32>>,
    sampled: Vec<Option<Sampled>>,
}

impl WithPlatform for Case {
    type Output = Vec<KernelCheck>;

    fn call(&self, platform: &impl Platform) -> Result<Vec<KernelCheck>> {
        let (setup, steps) = self.plan();
        let found = self.trace(platform.open(&setup)?, &setup, &steps)?;
        // Devices round to int8 in ways of their own, so those are held to the exact model.
        let (precision, tolerance) = match self.precision {
            Precision::Exact => (Precision::Exact, platform.tolerance()),
            Precision::Int8 => (
                Precision::Exact,
                INT8_TOLERANCE.max(2.0 * platform.tolerance()),
            ),
            // The weights are rounded alike, so only the inputs' eight bits count.
            Precision::Int4 => (
                Precision::Int4,
                INT8_TOLERANCE.max(2.0 * platform.tolerance()),
            ),
            Precision::Bf16 => (
                Precision::Bf16,
                BF16_TOLERANCE.max(2.0 * platform.tolerance()),
            ),
            Precision::Fp8 => (Precision::Fp8, FP8_TOLERANCE),
        };
        // The reference has no 8-bit cache.
        let tolerance = tolerance
            + if self.shape.kv_int8 {
                INT8_TOLERANCE
            } else {
                0.0
            };
        let reference = CandlePlatform::cpu(1)?.open(&Setup {
            precision,
            kv_cache_int8: false,
            deterministic: true,
            ..setup.clone()
        })?;
        let expected = self.trace(reference, &setup, &steps)?;

        let mut checks = Vec::new();
        for (index, kernel) in KERNELS.into_iter().enumerate() {
            let errors = found.iter().zip(&expected);
            checks.push(KernelCheck {
                kernel,
                error: worst(
                    errors.map(|(f, e)| relative_error(&f.values[index], &e.values[index])),
                ),
                tolerance,
            });
        }
        let errors = steps.iter().zip(&found);
        checks.push(KernelCheck {
            kernel: "sampling",
            error: worst(errors.map(|(step, trace)| sampling_error(step, trace, &setup.model))),
            tolerance: LOGPROB_TOLERANCE,
        });
        Ok(checks)
    }
}

impl Case {
    /// Prompts that end inside, at and past a block's edge, then decodes beside a prompt's next
    /// chunk, then decodes alone.
    pub fn with_heads(heads: usize, kv_heads: usize, head_size: usize) -> Self {
        Self::new(
            heads,
            kv_heads,
            head_size,
            vec![vec![37, 16, 1, 70], vec![1, 1, 19, 1], vec![1, 1, 1, 0]],
        )
    }

    pub fn new(heads: usize, kv_heads: usize, head_size: usize, steps: Vec<Vec<usize>>) -> Self {
        Self {
            shape: ModelShape {
                layers: 2,
                hidden: 80,
                intermediate: 112,
                heads,
                kv_heads,
                head_size,
                vocabulary: 203,
                context: 4096,
                window: None,
                weight_bytes: 2,
                stored: None,
                kv_int8: false,
            },
            dtype: DType::BF16,
            precision: Precision::Exact,
            deterministic: false,
            steps,
            seed: 1,
        }
    }

    pub fn plan(&self) -> (Setup, Vec<Step>) {
        let mut random = Rng::with_seed(self.seed);
        let sequences = self.steps[0].len();
        let length = |sequence: usize| self.steps.iter().map(|step| step[sequence]).sum::<usize>();
        let table_len = (0..sequences)
            .map(length)
            .max()
            .unwrap_or(0)
            .div_ceil(BLOCK_TOKENS);
        let mut blocks: Vec<BlockId> = (0..(sequences * table_len) as BlockId).collect();
        random.shuffle(&mut blocks);

        let mut starts = vec![0; sequences];
        let mut steps = vec![Step::default(); self.steps.len()];
        for (step, counts) in steps.iter_mut().zip(&self.steps) {
            for ((&count, start), table) in
                counts.iter().zip(&mut starts).zip(blocks.chunks(table_len))
            {
                if count > 0 {
                    let vocabulary = self.shape.vocabulary as u32;
                    let tokens: Vec<_> = (0..count).map(|_| random.u32(..vocabulary)).collect();
                    let sampling =
                        (count == 1 || random.bool()).then(|| random_sampling(&mut random));
                    step.push(*start, &tokens, table, sampling);
                    steer_at_random(step, &self.shape, &mut random);
                    *start += count;
                }
            }
        }
        let setup = Setup {
            model: Model {
                shape: self.shape,
                family: Family::Llama,
                unrotated_layers: Vec::new(),
                norm_epsilon: 1e-5,
                rotary: Rotary {
                    theta: 10_000.0,
                    scaling: Scaling::None,
                },
                tied_embeddings: true,
                end_tokens: (0..self.shape.vocabulary as u32).step_by(3).collect(),
            },
            capacity: Capacity {
                kv_blocks: blocks.len(),
                step_tokens: steps
                    .iter()
                    .map(|step| step.tokens.len())
                    .max()
                    .unwrap_or(0),
                step_sequences: sequences,
            },
            precision: self.precision,
            kv_cache_int8: self.shape.kv_int8,
            deterministic: self.deterministic,
            graphs: false,
        };
        (setup, steps)
    }

    fn trace<D: Device>(&self, mut device: D, setup: &Setup, steps: &[Step]) -> Result<Vec<Trace>> {
        let (shape, capacity) = (self.shape, setup.capacity);
        let (width, inner) = (shape.hidden, shape.intermediate);
        let (queries, keys) = (
            shape.heads * shape.head_size,
            shape.kv_heads * shape.head_size,
        );
        let mut random = Rng::with_seed(self.seed);
        // Large enough that attention is peaked: an average would hide a wrong position.
        let mut weights = |outputs: usize, inputs: usize| {
            let scale = 6.0 / (inputs as f32).sqrt();
            let values = (0..outputs * inputs).map(|_| (random.f32() - 0.5) * scale);
            let values = Tensor::from_iter(values, &candle_core::Device::Cpu)?;
            values.reshape((outputs, inputs))?.to_dtype(self.dtype)
        };
        let identity =
            |size| Tensor::eye(size, DType::F32, &candle_core::Device::Cpu)?.to_dtype(self.dtype);

        let d = &mut device;
        let table = weights(shape.vocabulary, width)?;
        let (table, head) = (d.table(Dense(table.clone()))?, d.matrix(&[Dense(table)])?);
        let gains = d.gains(&(weights(1, width)?.squeeze(0)? + 1.0)?)?;
        let to_qkv = d.matrix(&[
            Dense(weights(queries, width)?),
            Dense(weights(keys, width)?),
            Dense(weights(keys, width)?),
        ])?;
        let from_attended = d.matrix(&[Dense(weights(width, queries)?)])?;
        let gate_up =
            d.gated_matrix(Dense(weights(inner, width)?), Dense(weights(inner, width)?))?;
        let down = d.matrix(&[Dense(weights(width, inner)?)])?;
        let bias = d.gains(&weights(1, queries + 2 * keys)?.squeeze(0)?)?;
        let head_norms = d.gains(&(weights(1, 2 * shape.head_size)?.squeeze(0)? + 1.0)?)?;
        let unchanged = d.matrix(&[Dense(identity(width)?)])?;
        let mut hidden = d.rows(capacity.step_tokens, width)?;
        let mut shown = d.rows(capacity.step_tokens, width)?;
        let mut qkv = d.head_rows(capacity.step_tokens, queries + 2 * keys)?;
        let mut logits = d.rows(capacity.step_sequences, shape.vocabulary)?;
        let (mut normed, mut attended) = (d.operand(width)?, d.operand(queries)?);
        let mut gated = d.operand(inner)?;

        let (mut validator, mut traces) = (Validator::new(shape, capacity), Vec::new());
        for step in steps {
            let (rows, layer) = (step.tokens.len(), shape.layers - 1);
            let wanted = step.chunks.iter().filter(|c| c.sampling.is_some()).count();
            let mut values = Vec::new();
            d.run(validator.check(step)?, |d: &mut D| {
                d.embed(&table, &mut hidden)?;
                values.push(d.read(&hidden, rows)?);
                d.norm(Select::All, &hidden, &gains, &mut normed)?;
                d.linear(&normed, &unchanged, Write::Replace, &mut shown)?;
                values.push(d.read(&shown, rows)?);
                d.linear(&normed, &to_qkv, Write::Replace, &mut qkv)?;
                values.push(d.read(&qkv, rows)?);
                d.rotate_and_store(layer, &mut qkv)?;
                let rotated = d.read(&qkv, rows)?;
                values.push(
                    rotated
                        .chunks(queries + 2 * keys)
                        .flat_map(|row| &row[..queries])
                        .copied()
                        .collect(),
                );
                d.attend(layer, &qkv, &mut attended)?;
                d.linear(&attended, &from_attended, Write::Add, &mut hidden)?;
                values.push(d.read(&hidden, rows)?);
                d.linear(&normed, &to_qkv, Write::Replace, &mut qkv)?;
                d.adjust_heads(Some(&bias), Some(&head_norms), &mut qkv)?;
                values.push(d.read(&qkv, rows)?);
                d.gated_linear(&normed, &gate_up, &mut gated)?;
                d.linear(&gated, &down, Write::Add, &mut hidden)?;
                values.push(d.read(&hidden, rows)?);
                d.norm(Select::Sampled, &hidden, &gains, &mut normed)?;
                d.linear(&normed, &head, Write::Replace, &mut logits)?;
                values.push(d.read(&logits, wanted)?);
                d.sample(&mut logits)
            })?;
            let mut sampled = Vec::new();
            d.take_sampled(&mut sampled)?;
            traces.push(Trace { values, sampled });
        }
        Ok(traces)
    }
}

fn random_sampling(random: &mut Rng) -> Sampling {
    Sampling {
        temperature: [0.0, 1e-4, 0.7, 1.0, 2.0][random.usize(..5)],
        top_k: [0, 0, 1, 5, 40, 100_000][random.usize(..6)],
        top_p: [1.0, 1.0, 0.9, 0.5, 1e-9][random.usize(..5)],
        min_p: [0.0, 0.0, 0.05, 1.0][random.usize(..4)],
        seed: random.u64(..),
        logprobs: [None, Some(0), Some(5), Some(20)][random.usize(..4)],
        may_end: random.bool(),
    }
}

fn steer_at_random(step: &mut Step, shape: &ModelShape, random: &mut Rng) {
    let tokens = (0..shape.vocabulary as u32).step_by(random.usize(2..400));
    let adjust = |token| Adjustment {
        token,
        damping: 0.5 + random.f32(),
        shift: 6.0 * (random.f32() - 0.5),
    };
    let adjustments: Vec<_> = tokens.skip(1).map(adjust).collect();
    let mask: Vec<_> = (0..shape.mask_words() * random.usize(..2))
        .map(|_| random.u32(..))
        .collect();
    match random.u8(..8) {
        0 => step.score(1, Some(random.u32(..shape.vocabulary as u32))),
        1..4 => step.steer(&adjustments, &mask),
        _ => {}
    }
}

/// The largest, with NaN counted as infinite.
fn worst(errors: impl Iterator<Item = f32>) -> f32 {
    errors
        .map(|e| if e.is_nan() { f32::INFINITY } else { e })
        .fold(0.0, f32::max)
}

fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    if found.len() != expected.len() {
        return f32::INFINITY;
    }
    let largest = worst(expected.iter().map(|value| value.abs()));
    worst(
        found
            .iter()
            .zip(expected)
            .map(|(f, e)| (f - e).abs() / largest),
    )
}

fn sampling_error(step: &Step, trace: &Trace, model: &Model) -> f32 {
    let logits = &trace.values[KERNELS.len() - 1];
    worst(
        (sample_step(step, logits, model.shape.vocabulary, &model.end_tokens).into_iter())
            .enumerate()
            .map(|(row, expected)| {
                let (Some(Some(found)), Some(expected)) = (trace.sampled.get(row), expected) else {
                    return f32::INFINITY;
                };
                let top = found.top.iter().zip(&expected.top).take(expected.top_len);
                worst(
                    top.chain([(&found.chosen, &expected.chosen)])
                        .map(|(f, e)| match f.token == e.token {
                            true => (f.logprob - e.logprob).abs(),
                            false => f32::INFINITY,
                        }),
                )
            }),
    )
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::cpu::{InstructionSet, with_platform};

    /// Ragged steps over random head layouts.
    pub fn random_case(seed: u64, head_sizes: &[usize]) -> Case {
        let mut random = Rng::with_seed(seed);
        let (kv_heads, sequences) = (random.usize(1..=3), random.usize(1..=5));
        let counts = [1, 1, 1, 2, 3, 7, 15, 16, 17, 33, 70];
        let mut step = || {
            (0..sequences)
                .map(|_| counts[random.usize(..counts.len())])
                .collect()
        };
        let steps = vec![step(), step(), vec![1; sequences]];
        let heads = kv_heads * [1, 2, 3, 4, 7, 8][random.usize(..6)];
        let head_size = head_sizes[random.usize(..head_sizes.len())];
        let mut case = Case::new(heads, kv_heads, head_size, steps);
        case.shape.window = [None, None, Some(1), Some(16), Some(21), Some(50)][random.usize(..6)];
        Case { seed, ..case }
    }

    fn assert_passes(case: &Case, threads: usize) {
        for set in InstructionSet::available() {
            for check in with_platform(set, threads, case).unwrap() {
                assert!(check.passed(), "{set:?}: {check:?} in {case:?}");
            }
        }
    }

    #[test]
    fn every_instruction_set_matches_the_reference_on_ragged_batches() {
        for seed in 0..24 {
            let case = Case {
                dtype: [DType::BF16, DType::F16, DType::F32][seed as usize % 3],
                ..random_case(seed, &[16, 48, 64, 80, 128])
            };
            assert_passes(&case, 1 + seed as usize % 2 * 2);
        }
    }

    #[test]
    fn every_instruction_set_matches_the_reference_in_eight_bits() {
        for seed in 0..9 {
            let dtype = [DType::BF16, DType::F16, DType::F32][seed as usize % 3];
            assert_passes(
                &Case {
                    dtype,
                    precision: Precision::Int8,
                    ..random_case(seed, &[16, 48, 64])
                },
                3,
            );
        }
    }

    #[test]
    fn every_instruction_set_matches_the_reference_in_four_bits_and_bf16() {
        for seed in 0..6 {
            let case = Case {
                dtype: [DType::BF16, DType::F16, DType::F32][seed as usize % 3],
                precision: [Precision::Int4, Precision::Bf16][seed as usize % 2],
                ..random_case(seed, &[16, 48, 64])
            };
            assert_passes(&case, 3);
        }
    }

    #[test]
    fn every_instruction_set_matches_the_reference_with_an_eight_bit_kv_cache() {
        for seed in 0..6 {
            let mut case = random_case(seed, &[16, 48, 64, 128]);
            case.shape.kv_int8 = true;
            assert_passes(&case, 2);
        }
    }

    #[test]
    fn candle_in_batches_matches_itself_row_by_row() {
        let candle = CandlePlatform::cpu(2).unwrap();
        for seed in 0..24 {
            let case = Case {
                precision: Precision::ALL[seed as usize % 3 + if seed < 18 { 0 } else { 2 }],
                ..random_case(seed, &[16, 48, 128, 256])
            };
            for check in case.call(&candle).unwrap() {
                assert!(check.passed(), "{check:?} in {case:?}");
            }
        }
    }

    #[test]
    fn every_row_count_has_a_right_kernel() {
        let steps = (1..=27).map(|rows| vec![rows]).collect();
        assert_passes(&Case::new(1, 1, 16, steps), 2);
    }

    #[test]
    fn sampling_matches_a_full_sort() {
        assert_passes(&Case::new(1, 1, 16, vec![vec![1; 60]; 10]), 2);
    }
}
