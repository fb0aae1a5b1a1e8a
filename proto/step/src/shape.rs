//! A model's dimensions, and the sizes that follow from them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelShape {
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    /// The most tokens in a prompt and its answer together.
    pub context: usize,
    /// The most positions that one attends to, itself included.
    #[serde(default)]
    pub window: Option<usize>,
    /// Bytes in one weight as the device stores it.
    pub weight_bytes: usize,
}

impl ModelShape {
    /// Of a model that another server runs and doesn't describe. Every size that follows from it is 0.
    pub const UNKNOWN: Self = Self {
        layers: 0,
        hidden: 0,
        intermediate: 0,
        heads: 0,
        kv_heads: 0,
        head_size: 0,
        vocabulary: 0,
        context: 0,
        window: None,
        weight_bytes: 0,
    };

    pub fn is_known(&self) -> bool {
        self.layers > 0
    }

    /// In the matrices of all layers.
    pub fn layer_weights(&self) -> usize {
        let attention = 2 * (self.heads + self.kv_heads) * self.head_size;
        self.layers * self.hidden * (attention + 3 * self.intermediate)
    }

    /// In the output head, and again in the embeddings unless the two are tied.
    pub fn head_weights(&self) -> usize {
        self.hidden * self.vocabulary
    }

    /// Of a row's queries, keys and values together.
    pub fn qkv_width(&self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.head_size
    }

    /// The most inputs that any matrix has.
    pub fn widest_input(&self) -> usize {
        (self.hidden.max(self.intermediate)).max(self.heads * self.head_size)
    }

    pub fn mask_words(&self) -> usize {
        self.vocabulary.div_ceil(32)
    }

    /// Keys and values are 16 bits on every device.
    pub fn kv_bytes_per_position(&self) -> usize {
        2 * self.layers * self.kv_heads * self.head_size * size_of::<u16>()
    }
}
