//! The GPUs that brim knows, as their maker rates them, and what a model takes of a device's memory.

use crate::{Ceilings, ModelShape};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RatedCard {
    /// As a user types it.
    pub name: &'static str,
    /// Words that the driver's name for it has.
    pub words: &'static [&'static str],
    /// Dense bf16: headline figures assume sparsity, and are twice this.
    pub ceilings: Ceilings,
    /// The total that `nvidia-smi` gives, with ECC on.
    pub memory_bytes: f64,
    pub watts: f64,
}

impl ModelShape {
    pub fn bytes_of_weights(&self, tied_embeddings: bool) -> usize {
        if let Some(stored) = self.stored {
            return stored.total;
        }
        let matrices = self.layer_weights() + self.head_weights();
        let tables = self.costs().table_weights;
        match self.weight_bytes {
            // With their scales, and the embedding and tables in 16 bits.
            1 => matrices + matrices / 16 + 2 * (self.embedding_weights() + tables),
            bytes => {
                (matrices + tables + usize::from(!tied_embeddings) * self.embedding_weights())
                    * bytes
            }
        }
    }

    /// Rounded up: every activation is counted as f32.
    pub fn bytes_of_buffers(&self, step_tokens: usize, sequences: usize) -> usize {
        let experts = self.costs().experts.map_or(0, |experts| experts.active);
        let row = (2 + experts) * self.hidden
            + 2 * (self.heads + self.kv_heads) * self.head_size
            + 3 * self.intermediate;
        (step_tokens * row + sequences * self.vocabulary) * size_of::<f32>()
    }
}

impl RatedCard {
    /// Left free on any GPU, for cuBLAS, graphs and the start-up probe.
    pub const RESERVE_BYTES: usize = 2048 << 20;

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
    [teraflops, terabytes_per_second, mebibytes, watts]: [f64; 4],
) -> RatedCard {
    RatedCard {
        name,
        words,
        ceilings: Ceilings {
            flops_per_second: teraflops * 1e12,
            bytes_per_second: terabytes_per_second * 1e12,
        },
        memory_bytes: mebibytes * (1 << 20) as f64,
        watts,
    }
}

pub const CARDS: [RatedCard; 7] = [
    card("L4", &["L4"], [121.0, 0.3, 23_034.0, 72.0]),
    card("L40S", &["L40S"], [362.0, 0.864, 46_068.0, 350.0]),
    card(
        "A100",
        &["A100", "SXM4", "80GB"],
        [312.0, 2.0, 81_920.0, 400.0],
    ),
    card(
        "H100-PCIe",
        &["H100", "PCIe"],
        [756.0, 2.0, 81_559.0, 350.0],
    ),
    card("H100", &["H100", "HBM3"], [989.0, 3.35, 81_559.0, 700.0]),
    card("H200", &["H200"], [989.0, 4.8, 143_771.0, 700.0]),
    card("B200", &["B200"], [2250.0, 8.0, 183_359.0, 1000.0]),
];
