//! The tensors that a model has, with their dimensions. Loading, counting and checking all go by these lists.
//!
//! The names are transformers', where its families agree. A matrix goes by its module's name.

use super::{CONVOLUTION, HeadNorms, Keys, Mixer, Model};

pub type Tensors = Vec<(&'static str, Vec<usize>)>;

/// Those that are wanted.
fn listed(all: &[(bool, &'static str, &[usize])]) -> Tensors {
    let wanted = all.iter().filter(|(is_wanted, ..)| *is_wanted);
    wanted
        .map(|&(_, name, dims)| (name, dims.to_vec()))
        .collect()
}

#[rustfmt::skip]
impl Model {
    /// Outputs, then inputs. A stack of experts has their count before both.
    pub fn matrices(&self, layer: usize) -> Tensors {
        let (hidden, layer) = (self.shape.hidden, &self.layers[layer]);
        let mut all = match &layer.mixer {
            Mixer::Attention(a) => listed(&[
                // Each head's queries, and then its gates.
                (true, "self_attn.q_proj", &[a.width() * (1 + usize::from(a.has_gate)), hidden]),
                (a.stored_heads() > 0, "self_attn.k_proj", &[a.kv_heads * a.head_size, hidden]),
                (a.keys == Keys::Own, "self_attn.v_proj", &[a.kv_heads * a.head_size, hidden]),
                (true, "self_attn.o_proj", &[hidden, a.width()]),
            ]),
            Mixer::DeltaNet(net) => listed(&[
                (true, "linear_attn.in_proj_qkv", &[net.channels(), hidden]),
                (true, "linear_attn.in_proj_z", &[net.width(), hidden]),
                (true, "linear_attn.in_proj_b", &[net.value_heads, hidden]),
                (true, "linear_attn.in_proj_a", &[net.value_heads, hidden]),
                (true, "linear_attn.out_proj", &[hidden, net.width()]),
            ]),
            Mixer::Latent(a) => {
                let rank = a.query_rank.unwrap_or(hidden);
                listed(&[
                    (a.query_rank.is_some(), "self_attn.q_a_proj", &[rank, hidden]),
                    (true, "self_attn.q_b_proj", &[a.heads * (a.rotated_size + a.unrotated_size), rank]),
                    (true, "self_attn.kv_a_proj_with_mqa", &[a.kv_rank + a.rotated_size, hidden]),
                    (true, "self_attn.kv_b_proj", &[a.heads * (a.unrotated_size + a.value_size), a.kv_rank]),
                    (true, "self_attn.o_proj", &[hidden, a.heads * a.value_size]),
                ])
            }
        };
        all.extend(layer.mlp.iter().flat_map(|mlp| listed(&[
            (self.encoder.is_none(), "mlp.gate_proj", &[mlp.inner, hidden]),
            (true, "mlp.up_proj", &[mlp.inner, hidden]),
            (true, "mlp.down_proj", &[hidden, mlp.inner]),
            (mlp.has_gate, "mlp.shared_expert_gate", &[1, hidden]),
        ])));
        all.extend(layer.experts.iter().flat_map(|e| listed(&[
            (true, "router", &[e.count, hidden]),
            (true, "experts.gate_proj", &[e.count, e.inner, hidden]),
            (true, "experts.up_proj", &[e.count, e.inner, hidden]),
            (true, "experts.down_proj", &[e.count, hidden, e.inner]),
        ])));
        all.extend(self.layer_embedding.iter().flat_map(|&width| listed(&[
            (true, "per_layer_input_gate", &[width, hidden]),
            (true, "per_layer_projection", &[hidden, width]),
        ])));
        all
    }

    /// Gains, biases and the like.
    pub fn vectors(&self, layer: usize) -> Tensors {
        let (hidden, layer) = (&[self.shape.hidden], &self.layers[layer]);
        let mut all = listed(&[
            (self.encoder.is_none(), "input_layernorm.weight", hidden),
            (true, "post_attention_layernorm.weight", hidden),
            (self.has_post_norms, "pre_feedforward_layernorm.weight", hidden),
            (self.has_post_norms, "post_feedforward_layernorm.weight", hidden),
            (self.layer_embedding.is_some(), "post_per_layer_input_norm.weight", hidden),
            (self.has_layer_scales, "layer_scalar", &[1]),
        ]);
        all.extend(self.encoder.and(layer.mlp).iter().flat_map(|mlp| listed(&[
            (true, "post_attention_layernorm.bias", hidden),
            (true, "mlp.up_proj.bias", &[mlp.inner]),
            (true, "mlp.down_proj.bias", hidden),
            (true, "post_feedforward_layernorm.weight", hidden),
            (true, "post_feedforward_layernorm.bias", hidden),
        ])));
        all.extend(match &layer.mixer {
            Mixer::Attention(a) => listed(&[
                (a.has_bias, "self_attn.q_proj.bias", &[a.width()]),
                (a.has_bias, "self_attn.k_proj.bias", &[a.kv_heads * a.head_size]),
                (a.has_bias, "self_attn.v_proj.bias", &[a.kv_heads * a.head_size]),
                (a.has_output_bias, "self_attn.o_proj.bias", hidden),
                (a.norms != HeadNorms::None, "self_attn.q_norm.weight", &[a.head_size]),
                (a.normed_heads() > a.heads, "self_attn.k_norm.weight", &[a.head_size]),
                (a.has_sinks, "self_attn.sinks", &[a.heads]),
            ]),
            Mixer::DeltaNet(net) => listed(&[
                (true, "linear_attn.conv1d.weight", &[net.channels(), 1, CONVOLUTION]),
                (true, "linear_attn.A_log", &[net.value_heads]),
                (true, "linear_attn.dt_bias", &[net.value_heads]),
                (true, "linear_attn.norm.weight", &[net.value_size]),
            ]),
            Mixer::Latent(_) => Vec::new(),
        });
        all.extend(layer.experts.iter().flat_map(|e| listed(&[
            (e.has_biases, "router.bias", &[e.count]),
            (e.has_biases, "experts.gate_proj.bias", &[e.count, e.inner]),
            (e.has_biases, "experts.up_proj.bias", &[e.count, e.inner]),
            (e.has_biases, "experts.down_proj.bias", &[e.count, hidden[0]]),
            (e.has_own_norms, "router.scale", hidden),
            (e.has_own_norms, "router.per_expert_scale", &[e.count]),
            (e.has_own_norms, "pre_feedforward_layernorm_2.weight", hidden),
            (e.has_own_norms, "post_feedforward_layernorm_1.weight", hidden),
            (e.has_own_norms, "post_feedforward_layernorm_2.weight", hidden),
        ])));
        all
    }

    /// Those that are in no layer.
    pub fn outer_matrices(&self) -> Tensors {
        let (vocabulary, hidden) = (self.shape.vocabulary, self.shape.hidden);
        let width = self.layer_embeddings_width();
        let [positions, types] = self.encoder.map_or([0; 2], |e| [e.positions, e.token_types]);
        listed(&[
            (true, "model.embed_tokens", &[vocabulary, hidden]),
            (positions > 0, "model.embed_positions", &[positions, hidden]),
            (types > 0, "model.embed_token_types", &[types, hidden]),
            (!self.tied_embeddings && self.shape.pooling.is_none(), "lm_head", &[vocabulary, hidden]),
            (self.has_classifier(), "classifier.dense", &[hidden, hidden]),
            (self.has_classifier(), "classifier.out_proj", &[1, hidden]),
            (width > 0, "model.embed_tokens_per_layer", &[vocabulary, width]),
            (width > 0, "model.per_layer_model_projection", &[width, hidden]),
        ])
    }

    pub fn outer_vectors(&self) -> Tensors {
        let width = self.layer_embedding.unwrap_or(0);
        listed(&[
            // An encoder's follows the embeddings, and a decoder's the last layer.
            (true, "model.norm.weight", &[self.shape.hidden]),
            (self.encoder.is_some(), "model.norm.bias", &[self.shape.hidden]),
            (self.has_classifier(), "classifier.dense.bias", &[self.shape.hidden]),
            (self.has_classifier(), "classifier.out_proj.bias", &[1]),
            (width > 0, "model.per_layer_projection_norm.weight", &[width]),
        ])
    }

    pub fn has_classifier(&self) -> bool {
        self.shape.pooling.is_some_and(|pooling| pooling.has_classifier)
    }

    /// Of all layers' own embeddings of one token, side by side.
    pub fn layer_embeddings_width(&self) -> usize {
        self.layer_embedding.unwrap_or(0) * self.layers.len()
    }
}
