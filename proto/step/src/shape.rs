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
    /// Bytes in one weight as the device stores it, rounded up.
    pub weight_bytes: usize,
    /// For weights in blocks, which take no whole number of bytes each.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored: Option<StoredBytes>,
    /// Whether keys and values are bytes, with a scale for each head. If not, they are 16 bits.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub kv_int8: bool,
}

/// Of matrices on the device, scales included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredBytes {
    pub layers: usize,
    pub head: usize,
    /// With the embeddings, if they are kept apart from the head.
    pub total: usize,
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
        stored: None,
        kv_int8: false,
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

    pub fn stored_in(self, bytes: StoredBytes) -> Self {
        Self {
            weight_bytes: bytes.layers.div_ceil(self.layer_weights()).clamp(1, 4),
            stored: Some(bytes),
            ..self
        }
    }

    pub fn layer_bytes(&self) -> usize {
        (self.stored).map_or(self.layer_weights() * self.weight_bytes, |bytes| {
            bytes.layers
        })
    }

    pub fn head_bytes(&self) -> usize {
        (self.stored).map_or(self.head_weights() * self.weight_bytes, |bytes| bytes.head)
    }

    /// Whether the two are one model's, however each is stored.
    pub fn has_dimensions_of(&self, other: &Self) -> bool {
        *other
            == Self {
                weight_bytes: other.weight_bytes,
                stored: other.stored,
                kv_int8: other.kv_int8,
                ..*self
            }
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

    pub fn kv_bytes_per_position(&self) -> usize {
        let head = match self.kv_int8 {
            true => self.head_size + size_of::<f32>(),
            false => self.head_size * size_of::<u16>(),
        };
        2 * self.layers * self.kv_heads * head
    }
}
