//! What one layer can be: a mixer, which looks at earlier positions, and then a feed-forward.

use crate::rotary::Rotary;

/// Positions in a recurrent layer's convolution, the newest included.
pub const CONVOLUTION: usize = 4;

/// With both an MLP and experts, their outputs are added.
#[derive(Clone, Debug)]
pub struct Layer {
    pub mixer: Mixer,
    pub mlp: Option<Mlp>,
    pub experts: Option<Experts>,
}

#[derive(Clone, Debug)]
pub enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
    /// Its work is counted, for other servers. No device runs it.
    Latent(Latent),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// All windowed layers have the same window.
    pub window: Option<usize>,
    pub rotary: Rotary,
    /// Multiplies the scores, beyond the usual `1 / sqrt(head_size)`.
    pub scale: f32,
    pub keys: Keys,
    pub norms: HeadNorms,
    /// On queries, keys and values.
    pub has_bias: bool,
    pub has_output_bias: bool,
    /// A score for each head that takes its share of the softmax, and has no value.
    pub has_sinks: bool,
    /// A sigmoid gate on each number of the output.
    pub has_gate: bool,
}

/// What decides how a step's attention is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub window: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keys {
    Own,
    /// One matrix makes both. They differ only by their norms and the rotation.
    AlsoValues,
    /// The layer makes no keys or values, and attends to those of an earlier one.
    OfLayer(usize),
}

/// Which heads get an RMS norm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeadNorms {
    None,
    QueriesAndKeys,
    /// The values' norm has no gains.
    All,
}

/// Gated DeltaNet: a short convolution, then a matrix of state for each value head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// Whether value heads take the key heads in turn. If not, neighbours share one.
    pub is_tiled: bool,
}

/// Multi-head latent attention, which caches one short vector for all heads.
#[derive(Clone, Copy, Debug)]
pub struct Latent {
    pub heads: usize,
    pub query_rank: Option<usize>,
    pub kv_rank: usize,
    pub rotated_size: usize,
    pub unrotated_size: usize,
    pub value_size: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Mlp {
    pub inner: usize,
    /// One sigmoid gate on its whole output.
    pub has_gate: bool,
}

/// Gated MLPs, of which a router picks a few for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Experts {
    pub count: usize,
    pub active: usize,
    pub inner: usize,
    /// Whether the softmax is over the picked experts. If not, it is over all.
    pub is_renormalised: bool,
    /// On the router and on each matrix.
    pub has_biases: bool,
    /// Whether the router and the experts have norms apart from the MLP's, and each expert a scale.
    pub has_own_norms: bool,
    /// Whether a file that joins each expert's gate and up matrices alternates their outputs. If it
    /// holds plain numbers, its inputs also come before its outputs.
    pub is_interleaved: bool,
}

impl Attention {
    pub fn plain(heads: usize, kv_heads: usize, head_size: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_size,
            window: None,
            rotary: Rotary::plain(1e4, head_size),
            scale: 1.0,
            keys: Keys::Own,
            norms: HeadNorms::None,
            has_bias: false,
            has_output_bias: false,
            has_sinks: false,
            has_gate: false,
        }
    }

    pub fn layout(&self) -> Heads {
        Heads {
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            window: self.window,
        }
    }

    /// Which pool holds its blocks: 1 for the windowed layers', and 0 for the others'.
    pub fn pool(&self) -> usize {
        self.window.is_some().into()
    }

    /// Of a row's queries, and of its output.
    pub fn width(&self) -> usize {
        self.heads * self.head_size
    }

    /// Of a row's queries, keys and values together, whether or not the layer makes them all.
    pub fn qkv_width(&self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.head_size
    }

    /// The KV heads that it writes to the cache.
    pub fn stored_heads(&self) -> usize {
        match self.keys {
            Keys::OfLayer(_) => 0,
            Keys::Own | Keys::AlsoValues => self.kv_heads,
        }
    }

    /// How many of a row's heads get a norm, from the first on.
    pub fn normed_heads(&self) -> usize {
        match self.norms {
            HeadNorms::None => 0,
            HeadNorms::QueriesAndKeys => self.heads + self.stored_heads(),
            HeadNorms::All => self.heads + 2 * self.stored_heads(),
        }
    }

    /// What the queries at this position are multiplied by.
    pub fn query_scale(&self, position: usize) -> f32 {
        let (growth, period) = self.rotary.query_growth;
        self.scale * (1.0 + growth * ((position / period) as f32).ln_1p())
    }
}

impl DeltaNet {
    /// Of a row's values, its gates and its output.
    pub fn width(&self) -> usize {
        self.value_heads * self.value_size
    }

    /// What the convolution takes: queries, keys and values. The gates follow them in a row.
    pub fn channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.width()
    }

    /// Numbers in one layer's state: each head's matrix, and the convolution's earlier inputs.
    pub fn state_len(&self) -> usize {
        self.key_size * self.width() + (CONVOLUTION - 1) * self.channels()
    }

    pub fn key_head(&self, value_head: usize) -> usize {
        match self.is_tiled {
            true => value_head % self.key_heads,
            false => value_head / (self.value_heads / self.key_heads),
        }
    }

    /// The convolution's, and three products with the state: to read it, to update it and for the output.
    pub fn row_flops(&self) -> usize {
        2 * CONVOLUTION * self.channels() + 6 * self.key_size * self.width()
    }
}

impl Mlp {
    pub fn plain(inner: usize) -> Self {
        Self {
            inner,
            has_gate: false,
        }
    }
}

impl Experts {
    pub fn plain(count: usize, active: usize, inner: usize) -> Self {
        Self {
            count,
            active,
            inner,
            is_renormalised: true,
            has_biases: false,
            has_own_norms: false,
            is_interleaved: false,
        }
    }
}
