//! Finding a card, and what it is.

use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, sys};

/// As `cuDriverGetVersion` gives it. The kernels and cuBLAS are CUDA 13's.
const LEAST_DRIVER: i32 = 13_000;

#[derive(Clone, Debug)]
pub struct Card {
    pub name: String,
    /// As NVML spells it. CUDA and NVML number cards differently.
    pub uuid: String,
    /// 90 for compute capability 9.0.
    pub capability: i32,
    pub multiprocessors: usize,
    pub free_bytes: usize,
}

/// Fails, saying why, if CUDA has no such card. It makes no context, so it takes none of the card's memory.
pub fn find_card(ordinal: usize) -> Result<()> {
    // candle's CUDA back end links the libraries. Other builds look for them now, so they start without.
    #[cfg(not(feature = "candle-cuda"))]
    ensure!(
        // SAFETY: this only tries to load NVIDIA's library.
        unsafe { sys::is_culib_present() },
        "there is no cuda:{ordinal}: NVIDIA's driver (libcuda) is not installed"
    );
    let count = CudaContext::device_count()
        .with_context(|| format!("there is no cuda:{ordinal}: CUDA found no usable card"))?;
    ensure!(
        ordinal < count as usize,
        "there is no cuda:{ordinal}; CUDA sees {count} cards"
    );
    Ok(())
}

/// Before any other call: an older driver lacks some of them.
pub fn check_driver() -> Result<()> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&raw mut version).result()? };
    ensure!(
        version >= LEAST_DRIVER,
        "the driver is for CUDA {}.{}, and brim needs CUDA 13: driver 580 or later",
        version / 1000,
        version % 1000 / 10
    );
    Ok(())
}

impl Card {
    pub fn of(context: &CudaContext) -> Result<Self> {
        let (name, (major, minor)) = (context.name()?, context.compute_capability()?);
        let uuid = uuid::Uuid::from_bytes(context.uuid()?.bytes.map(|byte| byte as u8));
        let kind = if name.contains(" MIG ") { "MIG" } else { "GPU" };
        let multiprocessors = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        Ok(Self {
            uuid: format!("{kind}-{uuid}"),
            name,
            capability: 10 * major + minor,
            multiprocessors: context.attribute(multiprocessors)? as usize,
            free_bytes: context.mem_get_info()?.0,
        })
    }

    /// Fails if the card is older than `what` needs.
    pub fn require(&self, capability: i32, what: &str) -> Result<()> {
        let dotted = |capability: i32| format!("{}.{}", capability / 10, capability % 10);
        ensure!(
            self.capability >= capability,
            "{} has compute capability {}, and {what} needs {} or later",
            self.name,
            dotted(self.capability),
            dotted(capability)
        );
        Ok(())
    }
}
