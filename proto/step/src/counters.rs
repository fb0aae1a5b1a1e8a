//! Readings of the device's own counters.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    /// Resident warps over the most that fit, from 0 to 1. So are the next three.
    SmOccupancy,
    SmActive,
    TensorActive,
    DramActive,
    PowerWatts,
    /// Since the engine started. It never goes back.
    EnergyJoules,
    MemoryUsedBytes,
    /// 1 while power or heat holds the clocks down, else 0.
    Throttled,
}

impl Counter {
    pub const ALL: [Self; 8] = [
        Self::SmOccupancy,
        Self::SmActive,
        Self::TensorActive,
        Self::DramActive,
        Self::PowerWatts,
        Self::EnergyJoules,
        Self::MemoryUsedBytes,
        Self::Throttled,
    ];

    /// Its metric's name, without the prefix.
    pub fn name(self) -> &'static str {
        match self {
            Self::SmOccupancy => "sm_occupancy_ratio",
            Self::SmActive => "sm_active_ratio",
            Self::TensorActive => "tensor_active_ratio",
            Self::DramActive => "dram_active_ratio",
            Self::PowerWatts => "power_watts",
            Self::EnergyJoules => "energy_counter_joules",
            Self::MemoryUsedBytes => "memory_used_bytes",
            Self::Throttled => "throttled",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub value: f64,
    pub age: Duration,
}

/// In the order of [`Counter::ALL`]. A counter that can't be read, or is stale, is `None`.
pub type Counters = [Option<Reading>; Counter::ALL.len()];
