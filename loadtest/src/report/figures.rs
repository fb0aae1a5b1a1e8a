//! The figures that a threshold can name, and that a range over repeats is given for.

use crate::summary::Summary;

pub struct Figure {
    /// Its path in a run's JSON.
    pub key: &'static str,
    pub value: fn(&Summary) -> Option<f64>,
}

macro_rules! figures {
    ($($key:literal: $value:expr,)* ; $($spread:ident)*) => {
        &[
            $(Figure { key: $key, value: $value },)*
            $(
                Figure { key: concat!(stringify!($spread), ".mean"), value: |s| Some(s.$spread?.mean) },
                Figure { key: concat!(stringify!($spread), ".p50"), value: |s| Some(s.$spread?.p50) },
                Figure { key: concat!(stringify!($spread), ".p90"), value: |s| Some(s.$spread?.p90) },
                Figure { key: concat!(stringify!($spread), ".p99"), value: |s| Some(s.$spread?.p99) },
                Figure { key: concat!(stringify!($spread), ".max"), value: |s| Some(s.$spread?.max) },
            )*
        ]
    };
}

pub const FIGURES: &[Figure] = figures! {
    "output_tokens_per_second": |s| Some(s.output_tokens_per_second),
    "requests_per_second": |s| Some(s.requests_per_second),
    "attainment": |s| s.attainment,
    "failed": |s| Some(s.failed as f64),
    "usd_per_million_output_tokens": |s| s.usd_per_million_output_tokens,
    "mfu": |s| s.mfu,
    ; ttft_ms tpot_ms longest_gap_ms latency_ms
};
