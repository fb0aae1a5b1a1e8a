//! What `brim check` finds out about a device, with no model.

use std::time::Duration;

use anyhow::Result;
use brim_step::{Counter, DeviceInfo};

use crate::counters::Monitor;
use crate::device::{Device, Setup, WithDevice};
use crate::precision::Precision;
use crate::self_test::{Case, KernelCheck};
use crate::target::Target;

/// Long enough for two samples from NVML or RAPL, and for an exporter to time out.
const LISTENING: Duration = Duration::from_millis(600);
const EXPORTER_TIME_OUT: Duration = Duration::from_secs(2);

pub struct Check {
    pub device: DeviceInfo,
    /// The worst result for each kernel, over several head layouts.
    pub kernels: Vec<KernelCheck>,
    /// Each counter's value, or why it has none.
    pub counters: Vec<(Counter, Result<f64, String>)>,
}

pub fn check(target: Target, dcgm_url: Option<&str>) -> Result<Check> {
    let (device, kernels) = target.with_device(Examine)?;
    let monitor = Monitor::start(&device.kind, dcgm_url)?;
    std::thread::sleep(LISTENING + dcgm_url.map_or(Duration::ZERO, |_| EXPORTER_TIME_OUT));
    Ok(Check {
        device,
        kernels,
        counters: monitor.explain(),
    })
}

struct Examine;

impl WithDevice for Examine {
    type Output = (DeviceInfo, Vec<KernelCheck>);

    fn call<D: Device>(
        self,
        open: impl Fn(&Setup) -> Result<D>,
        free_bytes: Option<usize>,
    ) -> Result<Self::Output> {
        let first = Case::with_heads(6, 2, 64);
        let mut worst = first.clone().call(&open, free_bytes)?;
        let long = Case::new(2, 1, 64, vec![vec![600, 1], vec![1, 1]]);
        for case in [
            Case::with_heads(8, 2, 128),
            Case::with_heads(3, 3, 80),
            long,
        ] {
            for (worst, check) in worst.iter_mut().zip(case.call(&open, free_bytes)?) {
                worst.error = worst.error.max(check.error);
            }
        }
        let int8 = Case {
            precision: Precision::Int8,
            ..first.clone()
        }
        .call(&open, free_bytes)?;
        worst.extend(
            int8.into_iter()
                .filter(|check| check.kernel == "matrix product")
                .map(|check| KernelCheck {
                    kernel: "8-bit product",
                    ..check
                }),
        );
        // The CPU's memory probe is as large as the pool, which here is 256 MiB.
        let mut setup = first.plan().0;
        setup.capacity.kv_blocks = 1 << 14;
        Ok((open(&setup)?.describe()?, worst))
    }
}
