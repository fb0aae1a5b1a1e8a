//! One stream of one card, through CUDA's driver API: memory, launches, graphs and a clock.
//!
//! Calls take effect in order. Only downloads, `free` and [`Cuda::elapsed`] wait for the card. Copies
//! are checked against the allocations. What a kernel reads and writes can't be, so launches are `unsafe`.

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, CudaEvent, CudaFunction, CudaGraph, CudaStream, result, sys};
use cudarc::nvrtc::Ptx;

use super::card::{Card, check_driver};
use crate::device::Unusable;

const FATBIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));
/// The build checks that these are all the kernels that there are.
const KERNEL_NAMES: &str = include_str!("../../kernels/names.txt");
const MOST_ARGUMENTS: usize = 16;
/// The compute capability that has programmatic dependent launch. See `await_earlier_kernels`.
const STARTS_KERNELS_EARLY: i32 = 90;

/// An address in the card's memory. The default is null.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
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

impl From<bool> for Argument {
    fn from(flag: bool) -> Self {
        Self::Int(flag.into())
    }
}

impl From<f32> for Argument {
    fn from(number: f32) -> Self {
        Self::Float(number)
    }
}

/// A kernel's arguments, from values of mixed types.
macro_rules! arguments {
    ($($value:expr),* $(,)?) => { [$($crate::gpu::cuda::Argument::from($value)),*] };
}
pub(super) use arguments;

#[derive(Clone, Copy, Debug)]
pub struct Launch {
    pub kernel: &'static str,
    pub grid: [usize; 2],
    pub threads: usize,
    /// Beyond what the kernel declares. It needs [`Cuda::reserve_shared`] first.
    pub shared_bytes: usize,
}

impl Launch {
    pub fn new(kernel: &'static str, grid: [usize; 2], threads: usize) -> Self {
        Self {
            kernel,
            grid,
            threads,
            shared_bytes: 0,
        }
    }
}

pub struct Graph(CudaGraph);

// SAFETY: CUDA lets a graph move between threads if they don't use it at once, and it isn't `Sync`.
unsafe impl Send for Graph {}

pub struct Cuda {
    pub card: Card,
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
    functions: HashMap<&'static str, CudaFunction>,
    started: CudaEvent,
    ended: CudaEvent,
    /// Each one's size.
    allocations: BTreeMap<Address, usize>,
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<Self> {
        check_driver()?;
        let context = CudaContext::new(ordinal)?;
        let card = Card::of(&context)?;
        card.require(80, "bf16")?;
        let module = (context.load_module(Ptx::from_binary(FATBIN.to_vec())))
            .context("the driver can't load brim's kernels")?;
        // All at once, since a capture may not load one.
        let functions = KERNEL_NAMES
            .lines()
            .map(|name| Ok((name, module.load_function(name)?)));
        let timed = Some(sys::CUevent_flags::CU_EVENT_DEFAULT);
        Ok(Self {
            card,
            stream: context.new_stream()?,
            functions: functions.collect::<Result<_>>()?,
            started: context.new_event(timed)?,
            ended: context.new_event(timed)?,
            allocations: BTreeMap::new(),
            context,
        })
    }

    /// The stream, with its context made current: the engine is loaded on one thread and runs on
    /// another.
    pub fn stream(&self) -> Result<sys::CUstream> {
        self.context.bind_to_thread()?;
        Ok(self.stream.cu_stream())
    }

    /// Zeroed memory, which lives until it is freed or this is dropped.
    pub fn allocate(&mut self, bytes: usize) -> Result<Address> {
        let (stream, bytes) = (self.stream()?, bytes.max(1));
        // SAFETY: the context is current, and the memory is zeroed before anything reads it.
        unsafe {
            let address = result::malloc_sync(bytes).map_err(|error| {
                Unusable(format!(
                    "can't get {} MiB on the GPU: {error}",
                    bytes.div_ceil(1 << 20)
                ))
            })?;
            self.allocations.insert(Address(address), bytes);
            result::memset_d8_async(address, 0, bytes, stream)?;
            Ok(Address(address))
        }
    }

    pub fn free(&mut self, address: Address) -> Result<()> {
        (self.allocations.remove(&address)).context("freed an address that is no allocation")?;
        self.stream.synchronize()?;
        // SAFETY: the address came from `allocate`, and no work that uses it is queued.
        Ok(unsafe { result::free_sync(address.0) }?)
    }

    fn check_range(&self, address: Address, bytes: usize) -> Result<()> {
        let before = self.allocations.range(..=address).next_back();
        ensure!(
            before.is_some_and(|(start, &size)| address.0 - start.0 + bytes as u64 <= size as u64),
            "a copy of {bytes} bytes is outside the card's allocations"
        );
        Ok(())
    }

    pub fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            self.check_range(to, bytes.len())?;
            // SAFETY: the range is allocated, and CUDA stages pageable memory before the call returns.
            unsafe { result::memcpy_htod_async(to.0, bytes, self.stream()?)? };
        }
        Ok(())
    }

    pub fn download(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        if !bytes.is_empty() {
            self.check_range(from, bytes.len())?;
            // SAFETY: the range is allocated, and `bytes` stays borrowed until the stream has finished.
            unsafe { result::memcpy_dtoh_async(bytes, from.0, self.stream()?)? };
        }
        Ok(self.stream.synchronize()?)
    }

    fn function(&self, kernel: &str) -> Result<&CudaFunction> {
        (self.functions.get(kernel)).with_context(|| format!("there is no kernel {kernel}"))
    }

    /// Opts in to a launch's shared memory, and gives how many of its blocks the card runs at once.
    pub fn reserve_shared(&mut self, launch: Launch) -> Result<usize> {
        use sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as MOST;

        self.stream()?;
        let function = self.function(launch.kernel)?;
        function.set_attribute(MOST, launch.shared_bytes as i32)?;
        let each = function.occupancy_max_active_blocks_per_multiprocessor(
            launch.threads as u32,
            launch.shared_bytes,
            None,
        )?;
        Ok(each as usize * self.card.multiprocessors)
    }

    /// # Safety
    /// The arguments must match the kernel's parameters. With this grid, it must stay inside live
    /// allocations.
    pub unsafe fn launch(&mut self, launch: Launch, arguments: &[Argument]) -> Result<()> {
        let mut pointers = [std::ptr::null_mut::<c_void>(); MOST_ARGUMENTS];
        for (pointer, argument) in pointers[..arguments.len()].iter_mut().zip(arguments) {
            *pointer = match argument {
                Argument::Pointer(value) => std::ptr::from_ref(value) as *mut _,
                Argument::Int(value) => std::ptr::from_ref(value) as *mut _,
                Argument::Float(value) => std::ptr::from_ref(value) as *mut _,
            };
        }
        // SAFETY: zeros are a valid attribute.
        let mut early: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        early.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        early.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: 1,
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: self.stream()?,
            attrs: &raw mut early,
            numAttrs: (self.card.capability >= STARTS_KERNELS_EARLY).into(),
        };
        let (function, extra) = (
            self.function(launch.kernel)?.cu_function(),
            std::ptr::null_mut(),
        );
        // SAFETY: passed on to the caller. Every kernel awaits the earlier ones itself.
        unsafe { sys::cuLaunchKernelEx(&raw const config, function, pointers.as_mut_ptr(), extra) }
            .result()
            .with_context(|| format!("can't launch {launch:?}"))
    }

    /// Until [`Cuda::end_capture`], launches and products are recorded and not run.
    pub fn begin_capture(&mut self) -> Result<()> {
        let relaxed = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        Ok(self.stream.begin_capture(relaxed)?)
    }

    pub fn end_capture(&mut self) -> Result<Graph> {
        let graph = self.stream.end_capture(sys::CUgraphInstantiate_flags(0))?;
        graph.map(Graph).context("the capture gave no graph")
    }

    /// # Safety
    /// Its launches must still be safe: their memory is allocated, and holds a valid step of their size.
    pub unsafe fn replay(&mut self, graph: &Graph) -> Result<()> {
        Ok(graph.0.launch()?)
    }

    pub fn start_clock(&mut self) -> Result<()> {
        Ok(self.started.record(&self.stream)?)
    }

    pub fn stop_clock(&mut self) -> Result<()> {
        Ok(self.ended.record(&self.stream)?)
    }

    /// Waits until the card has reached the clock's stop, and gives its time since the start.
    pub fn elapsed(&mut self) -> Result<Duration> {
        self.ended.synchronize()?;
        let milliseconds = self.started.elapsed_ms(&self.ended)?;
        Ok(Duration::from_secs_f64(
            f64::from(milliseconds.max(0.0)) / 1e3,
        ))
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        while let Some(&address) = self.allocations.keys().next() {
            let _ = self.free(address);
        }
    }
}
