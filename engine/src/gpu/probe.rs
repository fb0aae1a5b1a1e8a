//! A card's ceilings: measured, and as its maker rates them.

use anyhow::Result;
use brim_step::{Ceilings, RatedCard};
use half::bf16;

use super::driver::{Card, ColumnMajor, Driver, Gemm, Launch};

const ROUNDS: usize = 5;

pub fn rated(name: &str) -> Option<Ceilings> {
    RatedCard::named(name).map(|card| card.ceilings)
}

/// Sizes grow with the card: an H100 multiplies 8,448-square matrices and reads about 1 GiB.
pub fn measure<D: Driver>(driver: &mut D, card: &Card) -> Result<Ceilings> {
    let (side, bytes) = (64 * card.multiprocessors, card.multiprocessors << 23);
    let over_card = |kernel| Launch {
        kernel,
        grid: [8 * card.multiprocessors, 1, 1],
        threads: 256,
    };
    let memory = driver.allocate(bytes.max(8 * side * side))?;
    driver.launch(
        over_card(c"fill_noise"),
        &[memory.into(), (2 * side * side).into()],
    )?;

    let mut best_rate = |amount: usize, round: &dyn Fn(&mut D) -> Result<()>| {
        let mut best = 0.0_f64;
        for _ in 0..ROUNDS {
            // The first run keeps the card busy while the timed one is queued.
            round(driver)?;
            driver.start_clock()?;
            round(driver)?;
            best = best.max(amount as f64 / driver.time()?.as_secs_f64());
        }
        Ok::<_, anyhow::Error>(best)
    };
    let square = |index: usize| ColumnMajor {
        address: memory.skip::<bf16>(index * side * side),
        leading: side,
    };
    let product = Gemm {
        m: side,
        n: side,
        k: side,
        a: square(0),
        b: square(1),
        beta: 0.0,
        c: square(2),
    };
    let reading = [memory.into(), (bytes / 16).into(), memory.into()];
    let ceilings = Ceilings {
        flops_per_second: best_rate(2 * side.pow(3), &|driver| driver.gemm(product))?,
        bytes_per_second: best_rate(bytes, &|driver| {
            driver.launch(over_card(c"read_all"), &reading)
        })?,
    };
    driver.free(memory)?;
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
            rated(name).map(|rated| rated.flops_per_second),
            teraflops,
            "{name}"
        );
    }
}
