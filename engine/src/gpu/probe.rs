//! A card's ceilings: measured, and as its maker rates them.

use anyhow::Result;
use brim_step::{Ceilings, Precision, RatedCard};
use half::bf16;

use super::buffers::Gpu;
use super::cublas::{Format, Gemm};
use super::cuda::Launch;

const ROUNDS: usize = 5;

/// Every card in the table that has FP8 is rated at twice its bf16 arithmetic there.
pub fn rated(name: &str, precision: Precision) -> Option<Ceilings> {
    let mut ceilings = RatedCard::named(name)?.ceilings;
    if precision == Precision::Fp8 {
        ceilings.flops_per_second *= 2.0;
    }
    Some(ceilings)
}

fn best_rate(gpu: &mut Gpu, amount: usize, round: impl Fn(&mut Gpu) -> Result<()>) -> Result<f64> {
    let mut best = 0.0_f64;
    for _ in 0..ROUNDS {
        // The first run keeps the card busy while the timed one is queued.
        round(gpu)?;
        gpu.cuda.start_clock()?;
        round(gpu)?;
        gpu.cuda.stop_clock()?;
        best = best.max(amount as f64 / gpu.cuda.elapsed()?.as_secs_f64());
    }
    Ok(best)
}

/// Sizes grow with the card: an H100 multiplies 8,448-square matrices and reads about 1 GiB.
pub fn measure(gpu: &mut Gpu) -> Result<Ceilings> {
    let multiprocessors = gpu.cuda.card.multiprocessors;
    let (side, bytes) = (64 * multiprocessors, multiprocessors << 23);
    let over_card = |kernel| Launch::new(kernel, [8 * multiprocessors, 1], 256);
    let memory = gpu
        .cuda
        .allocate(bytes.max(3 * side * side * size_of::<bf16>()))?;
    let square = |index: usize| memory.skip::<bf16>(index * side * side);
    let product = Gemm {
        m: side,
        n: side,
        k: side,
        a: square(0),
        b: square(1),
        c: square(2),
        c_stride: side,
        c_format: Format::Bf16,
        adds: false,
    };
    let reading = [memory.into(), (bytes / 16).into(), memory.into()];
    // SAFETY: the allocation holds the three squares, and the bytes that are read.
    let ceilings = unsafe {
        (gpu.cuda).launch(
            over_card("fill_noise"),
            &[memory.into(), (2 * side * side).into()],
        )?;
        Ceilings {
            flops_per_second: best_rate(gpu, 2 * side.pow(3), |gpu| match gpu.setup.precision {
                Precision::Fp8 => gpu.blas.fp8_gemm(&gpu.cuda, product),
                _ => gpu.blas.gemm(&gpu.cuda, product),
            })?,
            bytes_per_second: best_rate(gpu, bytes, |gpu| {
                gpu.cuda.launch(over_card("read_all"), &reading)
            })?,
        }
    };
    gpu.cuda.free(memory)?;
    Ok(ceilings)
}

#[test]
fn a_card_is_rated_only_if_its_name_leaves_no_doubt() {
    for (name, teraflops) in [
        ("NVIDIA H100 80GB HBM3", Some(989e12)),
        ("NVIDIA H100 PCIe", Some(756e12)),
        ("NVIDIA A100-SXM4-80GB", Some(312e12)),
        ("NVIDIA L40S", Some(362e12)),
        ("NVIDIA L40", None),
        ("NVIDIA H200 NVL", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
    ] {
        assert_eq!(
            rated(name, Precision::Exact).map(|rated| rated.flops_per_second),
            teraflops,
            "{name}"
        );
    }
}
