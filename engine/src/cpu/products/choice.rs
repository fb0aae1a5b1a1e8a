//! The kernels that this CPU has for each instruction set, fastest first.

use brim_step::{DeviceInfo, DeviceKind, Kernels, ModelShape, Precision};

use crate::cpu::InstructionSet;
use crate::cpu::bf16::{self, Bf16Kernels, Widened};
use crate::cpu::integer::{self, IntegerKernels, Plain};
use crate::cpu::simd::Simd;
#[cfg(target_arch = "aarch64")]
use crate::cpu::simd::neon::Neon;
#[cfg(target_arch = "x86_64")]
use crate::cpu::simd::x86::{Avx2, Avx512};
use crate::cpu::tiles::NoTiles;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
use crate::cpu::tiles::amx::Amx;

const NONE: Option<NoTiles> = Some(NoTiles);

pub fn integer_kernels(set: InstructionSet) -> Vec<Box<dyn IntegerKernels>> {
    let mut found = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        use integer::x86::{Avx2Bytes, Avx2Vnni, Avx512Bytes, Avx512Vnni};
        if let Some(s) = Avx512::detect().filter(|_| set == InstructionSet::Avx512) {
            #[cfg(target_os = "linux")]
            found.push(integer::boxed(Avx512Vnni::detect(s), Amx::detect(s)));
            found.push(integer::boxed(Avx512Vnni::detect(s), NONE));
            found.push(integer::boxed(Avx512Bytes::detect(s), NONE));
        }
        if let Some(s) = Avx2::detect().filter(|_| set == InstructionSet::Avx2) {
            found.push(integer::boxed(Avx2Vnni::detect(s), NONE));
            found.push(integer::boxed(Avx2Bytes::detect(s), NONE));
        }
    }
    #[cfg(target_arch = "aarch64")]
    if set == InstructionSet::Neon {
        found.push(integer::boxed(integer::neon::NeonDot::detect(Neon), NONE));
    }
    found.push(integer::boxed(Some(Plain), NONE));
    found.into_iter().flatten().collect()
}

fn native_bf16_kernels(set: InstructionSet) -> Vec<Box<dyn Bf16Kernels>> {
    let mut found = Vec::new();
    #[cfg(target_arch = "x86_64")]
    if let Some(s) = Avx512::detect().filter(|_| set == InstructionSet::Avx512) {
        #[cfg(target_os = "linux")]
        found.push(bf16::boxed(Some(Widened(s)), Amx::detect(s)));
        found.push(bf16::boxed(bf16::x86::Avx512Bf16::detect(s), NONE));
    }
    #[cfg(target_arch = "aarch64")]
    if set == InstructionSet::Neon {
        found.push(bf16::boxed(bf16::neon::NeonBf16::detect(Neon), NONE));
    }
    found.into_iter().flatten().collect()
}

pub fn bf16_kernels<S: Simd>(simd: S, set: InstructionSet) -> Vec<Box<dyn Bf16Kernels>> {
    let mut found = native_bf16_kernels(set);
    found.extend(bf16::boxed(Some(Widened(simd)), NONE));
    found
}

/// The mildest precision that this CPU has faster instructions for than the one in use, if any.
pub fn faster_precision(
    set: InstructionSet,
    device: &DeviceInfo,
    shape: &ModelShape,
) -> Option<Precision> {
    let is_tuned_cpu =
        matches!(device.kind, DeviceKind::Cpu { .. }) && device.execution.kernels == Kernels::Tuned;
    if !is_tuned_cpu || crate::cpu::is_in_whole_numbers(device.execution.precision, shape) {
        return None;
    }
    match (device.execution.precision, native_bf16_kernels(set).len()) {
        (Precision::Exact, 1..) => Some(Precision::Bf16),
        // The last integer kernel is plain Rust.
        (Precision::Exact | Precision::Bf16, 0) if integer_kernels(set).len() > 1 => {
            Some(Precision::Int8)
        }
        _ => None,
    }
}
