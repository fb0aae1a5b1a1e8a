//! Compiles the GPU kernels with nvcc, for the `cuda` feature.

use std::collections::BTreeSet;
use std::env;
use std::error::Error;
use std::path::Path;
use std::process::Command;

/// A100, L4 and L40S, Hopper, and the two kinds of Blackwell. Later cards take Hopper's PTX.
const ARCHITECTURES: [u32; 5] = [80, 89, 90, 100, 120];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return Ok(());
    }
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-env-changed=NVCC");
    let nvcc = env::var("NVCC").unwrap_or("nvcc".into());
    let output = Command::new(&nvcc)
        .args([
            "--fatbin",
            "-std=c++17",
            "-O3",
            "--threads=0",
            "--Werror=all-warnings",
        ])
        .args(["--resource-usage", "kernels/kernels.cu"])
        .args(ARCHITECTURES.map(|arch| format!("-gencode=arch=compute_{arch},code=sm_{arch}")))
        .arg("-gencode=arch=compute_90,code=compute_90")
        .arg("-o")
        .arg(Path::new(&env::var("OUT_DIR")?).join("kernels.fatbin"))
        .output()
        .map_err(|error| {
            format!("can't run {nvcc} ({error}); put CUDA 13's nvcc on PATH, or set NVCC")
        })?;
    let report = String::from_utf8_lossy(&output.stderr);
    eprint!("{report}");
    if !output.status.success() {
        return Err(format!("{nvcc} failed").into());
    }

    // The binding, the emulator and the sanitizer's run all take the kernels from that list.
    let compiled: BTreeSet<_> = (report.split("Compiling entry function '").skip(1))
        .filter_map(|rest| rest.split('\'').next())
        .collect();
    if compiled != include_str!("kernels/names.txt").lines().collect() {
        return Err(format!("kernels/names.txt must list exactly {compiled:?}").into());
    }
    Ok(())
}
