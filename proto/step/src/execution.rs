//! How an engine runs its model: on which kernels, and at which precision.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kernels {
    /// brim's own, for a CPU or a CUDA card.
    #[default]
    Tuned,
    /// candle's operations, on any device that candle has.
    Candle,
}

impl Kernels {
    pub const ALL: [Self; 2] = [Self::Tuned, Self::Candle];

    pub fn name(self) -> &'static str {
        ["tuned", "candle"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Precision {
    /// The weights as the file has them.
    #[default]
    Exact,
    Int8,
    /// E4M3 weights and inputs, with a scale for each row.
    Fp8,
    /// Products in bf16, with f32 sums.
    Bf16,
    Int4,
    /// 16-bit whole numbers, with a scale for each row. A device with no quick product for them runs as at `Exact`.
    Int16,
}

impl Precision {
    pub const ALL: [Self; 6] = [
        Self::Exact,
        Self::Int8,
        Self::Fp8,
        Self::Bf16,
        Self::Int4,
        Self::Int16,
    ];

    pub fn name(self) -> &'static str {
        ["exact", "int8", "fp8", "bf16", "int4", "int16"][self as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Execution {
    pub kernels: Kernels,
    pub precision: Precision,
    /// Why these kernels run on this device, in words that follow "because".
    pub reason: String,
    /// Whether something faster was tried first, and could not be used.
    pub is_fallback: bool,
}
