//! The format of each of a model's matrices, and the bytes that they take on a platform.

use brim_step::{ModelShape, Precision, StoredBytes};

use crate::device::Platform;
use crate::model::Model;
use crate::weights::{Scheme, Values};

/// What `int4` makes of dense weights.
const INT4: Scheme = Scheme::simple(4, Values::Offset(8));
const INT4_HEAD: Scheme = Scheme::simple(8, Values::Offset(128));

#[derive(Clone, Copy, Debug)]
pub enum Format {
    /// With so many bytes in a weight.
    Dense(usize),
    Blocks(Scheme),
}

#[derive(Clone, Debug)]
pub struct Formats {
    /// Each with its count of weights. The first list has no experts.
    pub layers: Vec<(usize, Format)>,
    pub experts: Vec<(usize, Format)>,
    pub embedding: Format,
    pub layer_embeddings: Format,
    pub head: Format,
}

impl Formats {
    /// `format` gives a module's.
    pub fn of(model: &Model, format: impl Fn(&str) -> Format) -> Self {
        let (mut layers, mut experts) = (Vec::new(), Vec::new());
        for layer in 0..model.shape.layers {
            for (name, dims) in model.matrices(layer) {
                let list = if name.starts_with("experts.") {
                    &mut experts
                } else {
                    &mut layers
                };
                list.push((
                    dims.iter().product(),
                    format(&format!("model.layers.{layer}.{name}")),
                ));
            }
        }
        if let width @ 1.. = model.layer_embeddings_width() {
            layers.push((
                width * model.shape.hidden,
                format("model.per_layer_model_projection"),
            ));
        }
        let embedding = format("model.embed_tokens");
        Self {
            layers,
            experts,
            embedding,
            layer_embeddings: format("model.embed_tokens_per_layer"),
            head: match model.tied_embeddings {
                true => embedding,
                false => format("lm_head"),
            },
        }
    }

    /// The model's shape, with the bytes that its weights take there.
    pub fn on(&self, platform: &impl Platform, precision: Precision, model: &Model) -> ModelShape {
        let bits = |format, precision| match (format, precision) {
            (Format::Blocks(scheme), _) => platform.block_bits(&scheme),
            (Format::Dense(_), Precision::Int4) => platform.block_bits(&INT4),
            (Format::Dense(saved), _) => 8.0 * platform.weight_bytes(precision, saved) as f64,
        };
        let bytes = |weights: usize, format, precision| {
            (weights as f64 * bits(format, precision) / 8.0).ceil() as usize
        };
        let shape = model.shape;
        let mut all = (self
            .layers
            .iter()
            .chain(&self.experts)
            .map(|(_, format)| format))
        .chain([&self.head]);
        let has_second_table =
            model.tied_embeddings && matches!(precision, Precision::Bf16 | Precision::Int16);
        // Where one weight's size says it all.
        if precision != Precision::Int4
            && !has_second_table
            && all.all(|format| matches!(format, Format::Dense(_)))
        {
            return ModelShape {
                weight_bytes: platform.weight_bytes(precision, shape.weight_bytes),
                stored: None,
                ..shape
            };
        }
        let sum = |list: &[(usize, Format)]| -> usize {
            list.iter()
                .map(|&(weights, format)| bytes(weights, format, precision))
                .sum()
        };
        let experts = sum(&self.experts);
        let layers = sum(&self.layers) + experts;
        let head = match (self.head, precision) {
            (Format::Dense(_), Precision::Int4) => Format::Blocks(INT4_HEAD),
            (head, _) => head,
        };
        let head = bytes(shape.head_weights(), head, precision);
        let is_in_blocks = matches!(self.embedding, Format::Blocks(_));
        let embedding = match model.shares_table(is_in_blocks, precision) {
            true => 0,
            false => bytes(shape.embedding_weights(), self.embedding, Precision::Exact),
        };
        let tables = bytes(
            shape.costs().table_weights,
            self.layer_embeddings,
            Precision::Exact,
        );
        shape.stored_in(StoredBytes {
            layers,
            experts,
            head,
            total: layers + head + embedding + tables,
        })
    }
}
