//! The shape and the costs that follow from a model's layers.

use brim_step::{AttentionCosts, Costs, ExpertCosts, ModelShape};

use super::{Mixer, Model};

impl Model {
    /// Brings `shape` in line with the layers, once they are all filled in.
    pub fn measured(mut self) -> Self {
        let context = self.shape.context;
        for (_, attention) in self.attentions_mut() {
            attention.window = attention.window.filter(|&window| window < context);
        }
        let inner = self.layers.iter().flat_map(|layer| {
            [
                layer.mlp.map(|mlp| mlp.inner),
                layer.experts.map(|e| e.inner),
            ]
        });
        let largest = self.attentions().max_by_key(|(_, each)| each.qkv_width());
        let own = &self.shape;
        let [heads, kv_heads, head_size] = largest
            .map_or([own.heads, own.kv_heads, own.head_size], |(_, each)| {
                [each.heads, each.kv_heads, each.head_size]
            });
        let plain = ModelShape {
            layers: self.layers.len(),
            intermediate: inner.flatten().max().unwrap_or(0),
            heads,
            kv_heads,
            head_size,
            window: self.attentions().find_map(|(_, each)| each.window),
            costs: None,
            ..self.shape
        };
        self.shape = ModelShape {
            costs: Some(self.costs()).filter(|costs| *costs != plain.costs()),
            ..plain
        };
        self
    }

    fn costs(&self) -> Costs {
        let (hidden, embeddings) = (self.shape.hidden, self.layer_embeddings_width());
        let other_rows =
            (self.encoder).map_or(0, |encoder| encoder.positions + encoder.token_types);
        let mut costs = Costs {
            weights: embeddings * hidden,
            row_flops: 2 * embeddings * hidden,
            table_weights: embeddings * self.shape.vocabulary + other_rows * hidden,
            experts: self.experts().map(|experts| ExpertCosts {
                layers: (self.layers.iter().filter(|layer| layer.experts.is_some())).count(),
                count: experts.count,
                active: experts.active,
                weights: 3 * experts.inner * hidden,
            }),
            ..Costs::default()
        };
        for (index, layer) in self.layers.iter().enumerate() {
            for (_, dims) in self.matrices(index) {
                costs.weights += dims.iter().product::<usize>();
                costs.row_flops += match (&dims[..], layer.experts) {
                    ([_, outputs, inputs], Some(experts)) => 2 * experts.active * outputs * inputs,
                    _ => 2 * dims.iter().product::<usize>(),
                };
            }
            match &layer.mixer {
                Mixer::Attention(attention) => {
                    let kind = match attention.window {
                        Some(_) => &mut costs.windowed,
                        None => &mut costs.full,
                    };
                    kind.pair_flops += 4 * attention.width();
                    kind.vectors += 2 * attention.stored_heads();
                    kind.cached += 2 * attention.stored_heads() * attention.head_size;
                    kind.read += 2 * attention.kv_heads * attention.head_size;
                }
                Mixer::DeltaNet(net) => {
                    costs.row_flops += net.row_flops();
                    costs.state_bytes += net.state_len() * size_of::<f32>();
                }
                Mixer::Latent(latent) => {
                    let (full, cached) = (costs.full, latent.kv_rank + latent.rotated_size);
                    let sizes = latent.rotated_size + latent.unrotated_size + latent.value_size;
                    costs.full = AttentionCosts {
                        pair_flops: full.pair_flops + 2 * latent.heads * sizes,
                        cached: full.cached + cached,
                        vectors: full.vectors + 1,
                        read: full.read + cached,
                    };
                }
            }
        }
        costs
    }
}
