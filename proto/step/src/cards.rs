//! The GPUs that brim knows, as their maker rates them.

use crate::Ceilings;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RatedCard {
    /// As a user types it.
    pub name: &'static str,
    /// Words that the driver's name for it has.
    pub words: &'static [&'static str],
    /// Dense bf16: headline figures assume sparsity, and are twice this.
    pub ceilings: Ceilings,
    pub memory_bytes: f64,
    pub watts: f64,
}

impl RatedCard {
    /// From the driver's name for a card.
    pub fn named(name: &str) -> Option<Self> {
        let has = |word: &&str| name.split([' ', '-']).any(|part| part == *word);
        // These are slower variants, or slices, of the cards in the table.
        let is_variant = ["NVL", "MIG"].iter().any(has);
        CARDS
            .into_iter()
            .find(|card| !is_variant && card.words.iter().all(has))
    }
}

const fn card(
    name: &'static str,
    words: &'static [&'static str],
    [teraflops, terabytes_per_second, gigabytes, watts]: [f64; 4],
) -> RatedCard {
    RatedCard {
        name,
        words,
        ceilings: Ceilings {
            flops_per_second: teraflops * 1e12,
            bytes_per_second: terabytes_per_second * 1e12,
        },
        memory_bytes: gigabytes * 1e9,
        watts,
    }
}

pub const CARDS: [RatedCard; 7] = [
    card("L4", &["L4"], [121.0, 0.3, 24.0, 72.0]),
    card("L40S", &["L40S"], [362.0, 0.864, 48.0, 350.0]),
    card("A100", &["A100", "SXM4", "80GB"], [312.0, 2.0, 80.0, 400.0]),
    card("H100-PCIe", &["H100", "PCIe"], [756.0, 2.0, 80.0, 350.0]),
    card("H100", &["H100", "HBM3"], [989.0, 3.35, 80.0, 700.0]),
    card("H200", &["H200"], [989.0, 4.8, 141.0, 700.0]),
    card("B200", &["B200"], [2250.0, 8.0, 180.0, 1000.0]),
];
