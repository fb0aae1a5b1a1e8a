//! The kernels that this CPU has for each instruction set, fastest first.

use brim_step::{DeviceInfo, DeviceKind, Kernels, ModelShape, Precision};

use crate::cpu::InstructionSet;
use crate::cpu::integer::{self, IntegerKernels, Plain};
use crate::cpu::pairs::{self, PairKernels, Widened};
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

fn native_bf16_kernels(set: InstructionSet) -> Vec<Box<dyn PairKernels>> {
    let mut found = Vec::new();
    #[cfg(target_arch = "x86_64")]
    if let Some(s) = Avx512::detect().filter(|_| set == InstructionSet::Avx512) {
        #[cfg(target_os = "linux")]
        found.push(pairs::boxed(Some(Widened(s)), Amx::detect(s)));
        found.push(pairs::boxed(pairs::x86::Avx512Bf16::detect(s), NONE));
    }
    #[cfg(target_arch = "aarch64")]
    if set == InstructionSet::Neon {
        found.push(pairs::boxed(pairs::neon::NeonBf16::detect(Neon), NONE));
    }
    found.into_iter().flatten().collect()
}

pub fn bf16_kernels<S: Simd>(simd: S, set: InstructionSet) -> Vec<Box<dyn PairKernels>> {
    let mut found = native_bf16_kernels(set);
    found.extend(pairs::boxed(Some(Widened(simd)), NONE));
    found
}

/// Without VNNI, AVX-512 multiplies them no faster than it does f32.
pub fn int16_kernels(set: InstructionSet) -> Vec<Box<dyn PairKernels>> {
    #[cfg(target_arch = "x86_64")]
    let found = {
        use pairs::x86::{Avx2Int16, Avx2VnniInt16, Avx512VnniInt16};
        let avx512 = Avx512::detect().filter(|_| set == InstructionSet::Avx512);
        let avx2 = Avx2::detect().filter(|_| set == InstructionSet::Avx2);
        [
            pairs::boxed(avx512.and_then(Avx512VnniInt16::detect), NONE),
            pairs::boxed(avx2.and_then(Avx2VnniInt16::detect), NONE),
            pairs::boxed(avx2.and_then(Avx2Int16::detect), NONE),
        ]
    };
    #[cfg(not(target_arch = "x86_64"))]
    let (found, _) = ([None], set);
    found.into_iter().flatten().collect()
}

pub fn has_int16(set: InstructionSet) -> bool {
    !int16_kernels(set).is_empty()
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
        // It saves arithmetic alone, and a model that pools has no decodes to wait for memory.
        (Precision::Exact, _) if shape.pooling.is_some() && has_int16(set) => {
            Some(Precision::Int16)
        }
        (Precision::Exact, 1..) => Some(Precision::Bf16),
        // The last integer kernel is plain Rust.
        (Precision::Exact | Precision::Bf16, 0) if integer_kernels(set).len() > 1 => {
            Some(Precision::Int8)
        }
        _ => None,
    }
}
