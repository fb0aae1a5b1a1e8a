//! A model as a list of layers. A family is only a way to fill that list, so no device knows one.

mod costs;
mod layer;
mod tensors;

use brim_step::{ModelShape, Precision, TokenId};

pub use layer::{
    Attention, CONVOLUTION, DeltaNet, Experts, HeadNorms, Heads, Keys, Latent, Layer, Mixer, Mlp,
};

pub use tensors::Tensors;

/// Everything about a model but its weights.
#[derive(Clone, Debug)]
pub struct Model {
    /// Apart from `hidden`, `vocabulary`, `context` and the sizes in bytes, it follows from the layers.
    pub shape: ModelShape,
    pub layers: Vec<Layer>,
    pub activation: Activation,
    pub norm_epsilon: f32,
    /// Added to each norm's saved gains.
    pub gain_offset: f32,
    /// Whether a mixer's and a feed-forward's output is normed before it joins the residual stream.
    pub has_post_norms: bool,
    /// Whether each layer ends by scaling the residual stream.
    pub has_layer_scales: bool,
    /// The width of an embedding that each layer has for each token.
    pub layer_embedding: Option<usize>,
    pub embedding_scale: f32,
    pub logit_scale: f32,
    /// Logits become `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
    pub tied_embeddings: bool,
    pub end_tokens: Vec<TokenId>,
    /// `None` for a decoder.
    pub encoder: Option<Encoder>,
    /// Whether a pooled vector is scaled to length 1, or a score goes through a sigmoid.
    pub normalises: bool,
}

/// BERT and its kin. Positions and token types have tables, each branch ends in a layer norm, and
/// the MLP has no gate.
#[derive(Clone, Copy, Debug)]
pub struct Encoder {
    pub positions: usize,
    /// The row of that table for position zero.
    pub first_position: usize,
    pub token_types: usize,
}

/// Every gated activation is `g * sigmoid(g * (linear + cubic * g²)) * (up + offset)`. First `g`, the
/// gate, is cut off at `limit`, and `up` at plus and minus that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Activation {
    pub linear: f32,
    pub cubic: f32,
    pub limit: f32,
    pub offset: f32,
}

impl Activation {
    pub const SILU: Self = Self {
        linear: 1.0,
        cubic: 0.0,
        limit: f32::INFINITY,
        offset: 0.0,
    };
    /// The tanh form, since `1 + tanh(x)` is `2 * sigmoid(2x)`.
    pub const GELU: Self = Self {
        linear: 1.595_769_2,
        cubic: 1.595_769_2 * 0.044_715,
        ..Self::SILU
    };
}

impl Model {
    /// A Llama: each layer is the same attention and a gated MLP.
    pub fn plain(shape: ModelShape) -> Self {
        let attention = Attention {
            window: shape.window,
            ..Attention::plain(shape.heads, shape.kv_heads, shape.head_size)
        };
        let layer = Layer {
            mixer: Mixer::Attention(attention),
            mlp: Some(Mlp::plain(shape.intermediate)),
            experts: None,
        };
        Self {
            shape,
            layers: vec![layer; shape.layers],
            activation: Activation::SILU,
            norm_epsilon: 1e-5,
            gain_offset: 0.0,
            has_post_norms: false,
            has_layer_scales: false,
            layer_embedding: None,
            embedding_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
            tied_embeddings: false,
            end_tokens: Vec::new(),
            encoder: None,
            normalises: false,
        }
    }

    /// Whether one copy of the embeddings serves as the head too. A precision changes only a dense head.
    pub fn shares_table(&self, is_in_blocks: bool, precision: Precision) -> bool {
        self.tied_embeddings && (is_in_blocks || precision == Precision::Exact)
    }

    /// Each with its layer.
    pub fn attentions(&self) -> impl Iterator<Item = (usize, &Attention)> {
        (self.layers.iter().enumerate()).filter_map(|(index, layer)| match &layer.mixer {
            Mixer::Attention(attention) => Some((index, attention)),
            _ => None,
        })
    }

    pub fn attentions_mut(&mut self) -> impl Iterator<Item = (usize, &mut Attention)> {
        (self.layers.iter_mut().enumerate()).filter_map(|(index, layer)| match &mut layer.mixer {
            Mixer::Attention(attention) => Some((index, attention)),
            _ => None,
        })
    }

    /// # Panics
    /// If the layer has another mixer.
    pub fn attention(&self, layer: usize) -> &Attention {
        match &self.layers[layer].mixer {
            Mixer::Attention(attention) => attention,
            _ => panic!("layer {layer} has no attention"),
        }
    }

    /// The layer whose keys and values this one attends to.
    pub fn cache_of(&self, layer: usize) -> usize {
        match self.attention(layer).keys {
            Keys::OfLayer(owner) => owner,
            Keys::Own | Keys::AlsoValues => layer,
        }
    }

    /// The distinct values of `key` among the layers with attention, and each layer's place among them.
    /// So layers that are alike can share what a step prepares.
    pub fn kinds<K: PartialEq>(&self, key: impl Fn(&Attention) -> K) -> (Vec<K>, Vec<usize>) {
        let (mut kinds, mut places) = (Vec::new(), vec![0; self.layers.len()]);
        for (layer, attention) in self.attentions() {
            let own = key(attention);
            places[layer] = (kinds.iter().position(|kind| *kind == own)).unwrap_or_else(|| {
                kinds.push(own);
                kinds.len() - 1
            });
        }
        (kinds, places)
    }

    /// All recurrent layers have the same sizes.
    pub fn delta_net(&self) -> Option<DeltaNet> {
        self.layers.iter().find_map(|layer| match layer.mixer {
            Mixer::DeltaNet(net) => Some(net),
            _ => None,
        })
    }

    /// How many recurrent layers come before this one.
    pub fn recurrent_index(&self, layer: usize) -> usize {
        let is_recurrent = |layer: &&Layer| matches!(layer.mixer, Mixer::DeltaNet(_));
        self.layers[..layer].iter().filter(is_recurrent).count()
    }

    /// All layers with experts have the same ones.
    pub fn experts(&self) -> Option<Experts> {
        self.layers.iter().find_map(|layer| layer.experts)
    }

    /// The most inputs that any matrix has.
    pub fn widest_input(&self) -> usize {
        let matrices = (0..self.layers.len()).flat_map(|layer| self.matrices(layer));
        matrices.fold(self.shape.hidden, |most, (_, dims)| {
            most.max(dims[dims.len() - 1])
        })
    }
}
