//! Holds each of a device's kernels to the reference: candle on the CPU, one row at a time.
//!
//! Both run the same ragged steps over random weights, and their values are compared
//! after each operation, so the first check that fails names the kernel at fault.

mod case;
mod pooling;
#[cfg(test)]
pub mod tests;
mod trace;

use anyhow::Result;
use brim_step::{Precision, Step};

use crate::candle::CandlePlatform;
use crate::device::{Platform, Setup, WithPlatform};
use crate::model::Model;
use crate::sampling::sample_step;
pub use case::Case;
use trace::Trace;

/// Set by rounding to eight bits, which peaked attention magnifies.
const INT8_TOLERANCE: f32 = 6e-2;
/// A head's numbers are off by up to 1e-3, which peaked attention magnifies.
const INT16_TOLERANCE: f32 = 1e-2;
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
            Precision::Int16 => (Precision::Exact, INT16_TOLERANCE.max(platform.tolerance())),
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
        for (index, &(kernel, _)) in found[0].values.iter().enumerate() {
            let errors = found.iter().zip(&expected);
            checks.push(KernelCheck {
                kernel,
                error: worst(
                    errors.map(|(f, e)| relative_error(&f.values[index].1, &e.values[index].1)),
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
    let (_, logits) = &trace.values[trace.values.len() - 1];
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
