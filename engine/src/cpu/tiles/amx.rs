//! AMX itself. Its intrinsics are not in stable Rust, and the compiler never uses its registers.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use super::{Tiles, shapes};
use crate::cpu::simd::intrinsics;
use crate::cpu::simd::x86::Avx512;

#[derive(Clone, Copy)]
pub struct Amx(());

impl Amx {
    /// A CPU with AVX-512 has the page of CPUID that names AMX.
    pub fn detect(_: Avx512) -> Option<Self> {
        const BF16_TILE_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        static IS_USABLE: LazyLock<bool> = LazyLock::new(|| {
            // SAFETY: every x86-64 CPU has the instruction.
            #[allow(unused_unsafe)]
            let features = unsafe { __cpuid_count(7, 0) }.edx;
            features & BF16_TILE_AND_INT8 == BF16_TILE_AND_INT8 && is_permitted()
        });
        IS_USABLE.then_some(Self(()))
    }
}

/// Linux saves the tiles only for a process that has asked it to.
fn is_permitted() -> bool {
    const ARCH_PRCTL: i64 = 158;
    const ARCH_REQ_XCOMP_PERM: u64 = 0x1023;
    const XFEATURE_XTILEDATA: u64 = 18;
    let status: i64;
    // SAFETY: the call touches none of this process's memory.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") ARCH_PRCTL => status,
            in("rdi") ARCH_REQ_XCOMP_PERM, in("rsi") XFEATURE_XTILEDATA,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    status == 0
}

impl Tiles for Amx {
    intrinsics! {
        unsafe fn configure(columns: usize, input_bytes: usize) {
            // The first palette; then each tile's bytes in a row, in 16 bits; then its rows.
            let mut config = [0_u8; 64];
            config[0] = 1;
            for (tile, (rows, bytes)) in shapes(columns, input_bytes).into_iter().enumerate() {
                (config[16 + 2 * tile], config[48 + tile]) = (bytes as u8, rows as u8);
            }
            asm!("ldtilecfg [{}]", in(reg) config.as_ptr(), options(nostack, preserves_flags))
        }
        unsafe fn release() { asm!("tilerelease", options(nomem, nostack, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn zero<const TILE: u8>(self) {
        // SAFETY: passed on to the caller.
        unsafe { asm!("tilezero tmm{}", const TILE, options(nomem, nostack, preserves_flags)) }
    }

    #[inline(always)]
    unsafe fn load<const TILE: u8>(self, from: *const u8, stride: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {}*1]", const TILE, in(reg) from, in(reg) stride,
                options(readonly, nostack, preserves_flags),
            )
        }
    }

    #[inline(always)]
    unsafe fn store<const TILE: u8>(self, to: *mut u8, stride: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            asm!(
                "tilestored [{} + {}*1], tmm{}", in(reg) to, in(reg) stride, const TILE,
                options(nostack, preserves_flags),
            )
        }
    }

    #[inline(always)]
    unsafe fn dot_bytes<const SUMS: u8, const INPUTS: u8, const WEIGHTS: u8>(self) {
        // SAFETY: passed on to the caller.
        unsafe {
            asm!(
                "tdpbsud tmm{}, tmm{}, tmm{}", const SUMS, const INPUTS, const WEIGHTS,
                options(nomem, nostack, preserves_flags),
            )
        }
    }

    #[inline(always)]
    unsafe fn dot_bf16<const SUMS: u8, const INPUTS: u8, const WEIGHTS: u8>(self) {
        // SAFETY: passed on to the caller.
        unsafe {
            asm!(
                "tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const INPUTS, const WEIGHTS,
                options(nomem, nostack, preserves_flags),
            )
        }
    }
}
