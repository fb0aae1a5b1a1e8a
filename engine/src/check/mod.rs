//! What `brim check` finds out about a device, with no model.

mod report;

use std::time::Duration;

use anyhow::Result;
use brim_step::{Counter, DeviceInfo, Engine, Pooling, PoolingMethod, Precision};

use crate::checkpoint::Checkpoint;
use crate::device::{Platform, Setup, Unusable, WithPlatform};
use crate::runner::ModelRunner;
use crate::self_test::{Case, KernelCheck};
use crate::target::Target;
use crate::weights::samples::MXFP4;
use crate::whole_steps;

/// Long enough for two samples from NVML or RAPL, and for an exporter to time out.
const LISTENING: Duration = Duration::from_millis(600);
const EXPORTER_TIME_OUT: Duration = Duration::from_secs(2);
/// Every size that a tuned kernel is compiled for.
const HEAD_SIZES: [usize; 8] = [16, 32, 64, 80, 96, 128, 256, 512];

pub struct Check {
    pub device: DeviceInfo,
    /// The worst result for each kernel, over several head layouts.
    pub kernels: Vec<KernelCheck>,
    /// Each counter's value, or why it has none.
    pub counters: Vec<(Counter, Result<f64, String>)>,
}

/// It falls back only from kernels that can't run at all, so that wrong ones are shown.
pub fn check(target: Target, dcgm_url: Option<&str>) -> Result<Check> {
    let (mut check, choice) = target.with_platform(&Examine { target, dcgm_url })?;
    choice.record(&mut check.device.execution);
    Ok(check)
}

struct Examine<'a> {
    target: Target,
    dcgm_url: Option<&'a str>,
}

impl WithPlatform for Examine<'_> {
    type Output = Check;

    fn call(&self, platform: &impl Platform) -> Result<Check> {
        let first = Case::with_heads(6, 2, 64);
        let mut kernels = first.call(platform).map_err(Unusable::from)?;
        let layouts = [(2, 1), (3, 3), (4, 1)].into_iter().cycle();
        let sized = (layouts.zip(HEAD_SIZES))
            .map(|((heads, kv_heads), size)| Case::with_heads(heads, kv_heads, size));
        // Long enough that attention is split, and with enough tokens for sampling's largest block.
        let mut large = Case::new(2, 1, 64, vec![vec![600, 1], vec![1, 1]]);
        large.shape.vocabulary = 4099;
        let mixed = [1, 2].map(|seed| Case {
            is_mixed: true,
            seed,
            ..Case::with_heads(2, 1, 64 * seed as usize)
        });
        let pooling = PoolingMethod::ALL.map(|method| {
            let mut case = Case::with_heads(2, 2, 32);
            case.shape.pooling = Some(Pooling {
                method,
                is_bidirectional: method != PoolingMethod::Last,
                has_classifier: false,
            });
            case
        });
        for case in sized.chain([large]).chain(mixed).chain(pooling) {
            for check in case.call(platform)? {
                match kernels
                    .iter_mut()
                    .find(|worst| worst.kernel == check.kernel)
                {
                    Some(worst) => worst.error = worst.error.max(check.error),
                    None => kernels.push(check),
                }
            }
        }
        let at = |precision| Case {
            precision,
            ..first.clone()
        };
        // No precision rounds to MXFP4. As at `int8`, a CPU rounds the inputs of its products.
        let mut mxfp4 = at(Precision::Int8);
        (mxfp4.scheme, mxfp4.shape.hidden) = (Some(MXFP4), 3 * MXFP4.span);
        for (case, kernel) in [
            (at(Precision::Int8), "8-bit product"),
            (at(Precision::Int4), "4-bit product"),
            (mxfp4, "MXFP4 product"),
            (at(Precision::Fp8), "FP8 product"),
        ] {
            match case.call(platform) {
                Ok(checks) => kernels.extend(
                    (checks
                        .into_iter()
                        .filter(|check| check.kernel == "matrix product"))
                    .map(|check| KernelCheck { kernel, ..check }),
                ),
                // These kernels don't have that precision on this device.
                Err(error) if error.is::<Unusable>() => {}
                Err(error) => return Err(error),
            }
        }

        let mut setup = Setup {
            deterministic: self.target.deterministic,
            graphs: self.target.graphs,
            ..first.plan().0
        };
        // The CPU's memory probe is as large as the pool, which here is 256 MiB.
        setup.capacity.kv_blocks = 1 << 14;
        let checkpoint = Checkpoint::made_up(setup.model.clone());
        let mut runner =
            ModelRunner::load(platform.open(&setup)?, &checkpoint, setup, self.dcgm_url)?;
        let verdict = |kernel, passed| KernelCheck {
            kernel,
            error: if passed { 0.0 } else { f32::INFINITY },
            tolerance: 0.0,
        };
        let graphs = whole_steps::graphs(&mut runner)?;
        kernels.extend(graphs.map(|works| verdict("graphs", works.is_ok())));
        if self.target.deterministic {
            let is_invariant = whole_steps::is_batch_invariant(&mut runner)?;
            kernels.push(verdict("batch invariance", is_invariant));
        }

        std::thread::sleep(LISTENING + self.dcgm_url.map_or(Duration::ZERO, |_| EXPORTER_TIME_OUT));
        Ok(Check {
            device: runner.handshake().device.clone(),
            kernels,
            counters: runner.monitor.explain(),
        })
    }
}
