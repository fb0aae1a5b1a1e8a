//! What the GPU device asks of a card. CUDA implements it, and so does the emulator, so that grid
//! sizes, argument order and cuBLAS's conventions are tested with no card.

use std::ffi::{CStr, c_void};
use std::time::Duration;

use anyhow::Result;

/// An address in the card's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Address {
    pub fn skip<T>(self, count: usize) -> Self {
        Self(self.0 + (count * size_of::<T>()) as u64)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Argument {
    Pointer(Address),
    Int(i32),
    Float(f32),
}

impl From<Address> for Argument {
    fn from(address: Address) -> Self {
        Self::Pointer(address)
    }
}

/// Sizes are bounded when a config is read, far below 2^31.
impl From<usize> for Argument {
    fn from(size: usize) -> Self {
        Self::Int(size as i32)
    }
}

impl From<f32> for Argument {
    fn from(number: f32) -> Self {
        Self::Float(number)
    }
}

/// The list of pointers that a launch takes. They point into `arguments`.
pub fn pointers_to(arguments: &[Argument]) -> [*mut c_void; 16] {
    let mut pointers = [std::ptr::null_mut(); 16];
    for (index, argument) in arguments.iter().enumerate() {
        pointers[index] = match argument {
            Argument::Pointer(value) => std::ptr::from_ref(value) as *mut c_void,
            Argument::Int(value) => std::ptr::from_ref(value) as *mut c_void,
            Argument::Float(value) => std::ptr::from_ref(value) as *mut c_void,
        };
    }
    pointers
}

#[derive(Clone, Copy, Debug)]
pub struct Launch {
    pub kernel: &'static CStr,
    pub grid: [usize; 3],
    pub threads: usize,
}

/// A column-major matrix.
#[derive(Clone, Copy, Debug)]
pub struct ColumnMajor {
    pub address: Address,
    /// Numbers from the start of one column to the next.
    pub leading: usize,
}

/// `c = transpose(a) * b + beta * c` as cuBLAS takes it: `a` is k × m and `b` is k × n in bf16, and
/// `c` is m × n in f32.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: ColumnMajor,
    pub b: ColumnMajor,
    pub beta: f32,
    pub c: ColumnMajor,
}

#[derive(Clone, Debug)]
pub struct Card {
    pub name: String,
    /// As NVML spells it. CUDA and NVML number cards differently.
    pub uuid: String,
    pub multiprocessors: usize,
    pub free_bytes: usize,
}

/// Calls take effect in order. Only downloads and [`Driver::time`] wait for the card.
pub trait Driver: Send + 'static {
    type Graph: Send;

    fn card(&mut self) -> Result<Card>;

    /// Zeroed memory, which lives until it is freed or the driver is dropped.
    fn allocate(&mut self, bytes: usize) -> Result<Address>;
    fn free(&mut self, address: Address) -> Result<()>;
    fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()>;
    fn download(&mut self, from: Address, bytes: &mut [u8]) -> Result<()>;

    fn launch(&mut self, launch: Launch, arguments: &[Argument]) -> Result<()>;
    fn gemm(&mut self, gemm: Gemm) -> Result<()>;

    /// Until [`Driver::end_capture`], launches and products are recorded and not run.
    fn begin_capture(&mut self) -> Result<()>;
    fn end_capture(&mut self) -> Result<Self::Graph>;
    fn replay(&mut self, graph: &Self::Graph) -> Result<()>;

    fn start_clock(&mut self) -> Result<()>;
    /// Waits for the card, and gives its time since [`Driver::start_clock`].
    fn time(&mut self) -> Result<Duration>;
}
