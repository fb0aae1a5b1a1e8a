//! A [`Driver`] that runs the kernels' own source on the CPU, and is as strict as a card.
//!
//! Each buffer ends at a page that can't be touched, so a kernel that overruns one crashes the test.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use half::bf16;
use memmap2::MmapMut;

use super::driver::{Address, Argument, Card, ColumnMajor, Driver, Gemm, Launch, pointers_to};

/// A multiple of every page size.
const GUARD_BYTES: usize = 64 << 10;

unsafe extern "C" {
    fn brim_emulate(
        kernel: *const c_char,
        grid: *const u32,
        threads: u32,
        signature: *const c_char,
        arguments: *mut *mut c_void,
    ) -> *const c_char;
    fn mprotect(address: *mut c_void, bytes: usize, protection: i32) -> i32;
}

#[derive(Default)]
pub struct Emulator {
    /// By first address, with the size that was asked for.
    memory: BTreeMap<u64, (MmapMut, usize)>,
    capture: Option<Vec<Call>>,
    started: Option<Instant>,
}

#[derive(Clone)]
pub enum Call {
    Kernel(Launch, Vec<Argument>),
    Gemm(Gemm),
}

impl Emulator {
    fn pointer<T>(&self, address: Address, count: usize) -> Result<*mut T> {
        let before = self.memory.range(..=address.0).next_back();
        let (start, (_, bytes)) = before.context("an address is in no buffer")?;
        ensure!(
            address.skip::<T>(count).0 <= start + *bytes as u64,
            "an access runs past its buffer"
        );
        Ok(address.0 as *mut T)
    }

    fn not_capturing(&self) -> Result<()> {
        ensure!(
            self.capture.is_none(),
            "a capture takes only launches and products"
        );
        Ok(())
    }

    fn call(&mut self, call: Call) -> Result<()> {
        match (&mut self.capture, call) {
            (Some(calls), call) => calls.push(call),
            (None, Call::Kernel(launch, arguments)) => run_kernel(launch, &arguments)?,
            (None, Call::Gemm(gemm)) => self.multiply(gemm)?,
        }
        Ok(())
    }

    fn multiply(
        &self,
        Gemm {
            m,
            n,
            k,
            a,
            b,
            beta,
            c,
        }: Gemm,
    ) -> Result<()> {
        ensure!(
            m * n * k > 0 && a.leading >= k && b.leading >= k && c.leading >= m,
            "cuBLAS would refuse these sizes"
        );
        let extent = |matrix: ColumnMajor, rows: usize, columns: usize| {
            (columns - 1) * matrix.leading + rows
        };
        let left = self.pointer::<bf16>(a.address, extent(a, k, m))?;
        let right = self.pointer::<bf16>(b.address, extent(b, k, n))?;
        let output = self.pointer::<f32>(c.address, extent(c, m, n))?;
        for (row, column) in (0..m).flat_map(|row| (0..n).map(move |column| (row, column))) {
            // SAFETY: the three extents were checked above.
            unsafe {
                let term = |i| {
                    (*left.add(row * a.leading + i)).to_f32()
                        * (*right.add(column * b.leading + i)).to_f32()
                };
                // cuBLAS picks its kernel, and so its order of summation, by the shape.
                let sum: f32 = (n % k..k).chain(0..n % k).map(term).sum();
                let output = output.add(column * c.leading + row);
                *output = if beta == 0.0 {
                    sum
                } else {
                    sum + beta * *output
                };
            }
        }
        Ok(())
    }
}

fn run_kernel(launch: Launch, arguments: &[Argument]) -> Result<()> {
    let letter = |argument: &Argument| match argument {
        Argument::Pointer(_) => b'p',
        Argument::Int(_) => b'i',
        Argument::Float(_) => b'f',
    };
    let signature = CString::new(arguments.iter().map(letter).collect::<Vec<_>>())?;
    let (grid, mut pointers) = (launch.grid.map(|size| size as u32), pointers_to(arguments));
    // SAFETY: the emulator checks the signature, and a fault is a static string.
    unsafe {
        let fault = brim_emulate(
            launch.kernel.as_ptr(),
            grid.as_ptr(),
            launch.threads as u32,
            signature.as_ptr(),
            pointers.as_mut_ptr(),
        );
        if !fault.is_null() {
            bail!("{launch:?}: {}", CStr::from_ptr(fault).to_string_lossy());
        }
    }
    Ok(())
}

impl Driver for Emulator {
    type Graph = Vec<Call>;

    fn card(&mut self) -> Result<Card> {
        Ok(Card {
            name: "emulated GPU".into(),
            uuid: "GPU-emulated".into(),
            multiprocessors: 2,
            free_bytes: (2 << 30) + (64 << 20),
        })
    }

    fn allocate(&mut self, bytes: usize) -> Result<Address> {
        self.not_capturing()?;
        let usable = bytes.next_multiple_of(GUARD_BYTES);
        let mut map = MmapMut::map_anon(usable + GUARD_BYTES)?;
        let guard = map[usable..].as_mut_ptr();
        // SAFETY: the guard is the mapping's own last pages.
        let status = unsafe { mprotect(guard.cast(), GUARD_BYTES, 0) };
        ensure!(status == 0, "can't make a guard page");
        let address = guard as u64 - bytes.next_multiple_of(16) as u64;
        self.memory.insert(address, (map, bytes));
        Ok(Address(address))
    }

    fn free(&mut self, address: Address) -> Result<()> {
        self.memory
            .remove(&address.0)
            .map(drop)
            .context("freed an address that is no buffer")
    }

    fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        self.not_capturing()?;
        // SAFETY: `pointer` checks the range.
        unsafe {
            self.pointer::<u8>(to, bytes.len())?
                .copy_from(bytes.as_ptr(), bytes.len())
        };
        Ok(())
    }

    fn download(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.not_capturing()?;
        // SAFETY: `pointer` checks the range.
        unsafe {
            self.pointer::<u8>(from, bytes.len())?
                .copy_to(bytes.as_mut_ptr(), bytes.len())
        };
        Ok(())
    }

    fn launch(&mut self, launch: Launch, arguments: &[Argument]) -> Result<()> {
        self.call(Call::Kernel(launch, arguments.to_vec()))
    }

    fn gemm(&mut self, gemm: Gemm) -> Result<()> {
        self.call(Call::Gemm(gemm))
    }

    fn begin_capture(&mut self) -> Result<()> {
        self.not_capturing()?;
        self.capture = Some(Vec::new());
        Ok(())
    }

    fn end_capture(&mut self) -> Result<Vec<Call>> {
        self.capture.take().context("no capture is open")
    }

    fn replay(&mut self, graph: &Vec<Call>) -> Result<()> {
        graph.iter().try_for_each(|call| self.call(call.clone()))
    }

    fn start_clock(&mut self) -> Result<()> {
        self.started = Some(Instant::now());
        self.not_capturing()
    }

    fn time(&mut self) -> Result<Duration> {
        self.not_capturing()?;
        Ok(self.started.context("the clock was not started")?.elapsed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::{Setup, WithDevice};
    use crate::gpu::{Gpu, HEAD_SIZES};
    use crate::precision::Precision;
    use crate::self_test::{Case, tests::random_case};

    fn assert_passes(case: &Case, deterministic: bool) {
        let open = |setup: &Setup| Gpu::new(Emulator::default(), setup, deterministic);
        for check in case.clone().call(open, None).unwrap() {
            assert!(check.passed(), "{check:?} in {case:?}");
        }
    }

    #[test]
    fn kernels_match_the_reference_on_ragged_batches() {
        for seed in 0..12 {
            assert_passes(&random_case(seed, &[64, 128]), seed % 4 == 0);
        }
    }

    #[test]
    fn eight_bit_products_match_the_reference_narrow_and_widened() {
        let mut case = Case {
            precision: Precision::Int8,
            ..Case::with_heads(6, 2, 64)
        };
        assert_passes(&case, false);
        assert_passes(&case, true);
        // More outputs than are widened at once.
        (case.shape.intermediate, case.steps) = (4112, vec![vec![97]]);
        assert_passes(&case, false);
    }

    #[test]
    fn every_head_size_passes_the_start_up_test() {
        for (size, _) in HEAD_SIZES {
            assert_passes(&Case::with_heads(4, 1, size), false);
        }
    }

    #[test]
    fn a_long_decode_is_split_and_more_than_sixteen_heads_can_share_a_kv_head() {
        assert_passes(&Case::new(1, 1, 64, vec![vec![700], vec![1]]), false);
        assert_passes(
            &Case::new(8, 8, 16, vec![vec![600, 1, 1, 1], vec![1; 4]]),
            false,
        );
        assert_passes(&Case::new(20, 1, 16, vec![vec![40, 1], vec![1, 1]]), false);
    }

    #[test]
    fn sampling_matches_a_full_sort() {
        for (vocabulary, sequences) in [(203, 60), (5003, 20)] {
            let mut case = Case::new(1, 1, 16, vec![vec![1; sequences]; 2]);
            case.shape.vocabulary = vocabulary;
            assert_passes(&case, false);
        }
    }

    #[test]
    fn a_launch_that_a_card_would_refuse_is_refused() {
        let arguments = [Address(0).into(), 0_usize.into()];
        let launch = |grid, threads, arguments| {
            run_kernel(
                Launch {
                    kernel: c"fill_noise",
                    grid,
                    threads,
                },
                arguments,
            )
        };
        assert!(launch([1, 1, 1], 32, &arguments).is_ok());
        assert!(launch([0, 1, 1], 32, &arguments).is_err());
        assert!(launch([1, 1, 1], 2048, &arguments).is_err());
        assert!(launch([1, 1, 1], 32, &[arguments[1], arguments[0]]).is_err());
    }
}
