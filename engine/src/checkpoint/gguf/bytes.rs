//! The weights and the bytes of a model's matrices, as a GGUF file holds them.

use anyhow::{Result, ensure};
use brim_step::{ModelShape, StoredBytes};

use super::files::{Files, Stored};
use super::names::{self, EMBEDDING, HEAD, LAYER_EMBEDDINGS};
use crate::checkpoint::formats::Format;
use crate::model::Model;

/// The model's shape, with the file's bytes. The file must have as many weights as the layers do.
pub fn stored_shape(files: &Files, model: &Model, mtp_layers: usize) -> Result<ModelShape> {
    let is_counted = |stored: &&Stored| {
        is_layer_matrix(stored) && !names::is_spare(&stored.info.name, model, mtp_layers)
    };
    let matrices = Vec::from_iter(files.tensors.values().filter(is_counted));
    let weights = matrices.iter().map(|matrix| matrix.weights());
    ensure!(
        weights.fold(0, usize::saturating_add) == model.shape.layer_weights(),
        "its layers are not of a kind that brim knows, such as attention and a gated MLP, so brim can't count their work"
    );
    // Another server may run a type whose size brim doesn't know.
    Ok(with_bytes(files, &matrices, model.shape).unwrap_or(model.shape))
}

fn is_layer_matrix(stored: &Stored) -> bool {
    match names::in_layer(&stored.info.name) {
        Some((_, "ssm_conv1d.weight")) => false,
        // It has one output, and is saved as a vector.
        Some((_, "ffn_gate_inp_shexp.weight")) => true,
        Some((_, name)) => name.ends_with(".weight") && stored.info.dims.len() > 1,
        None => stored.info.name == "per_layer_model_proj.weight",
    }
}

fn with_bytes(files: &Files, matrices: &[&Stored], shape: ModelShape) -> Result<ModelShape> {
    let (mut layers, mut experts) = (0_usize, 0_usize);
    for matrix in matrices {
        layers = layers.saturating_add(matrix.bytes()?);
        if matrix.info.name.ends_with("_exps.weight") {
            experts = experts.saturating_add(matrix.bytes()?);
        }
    }
    let optional = |name| files.tensors.get(name).map(Stored::bytes).transpose();
    let (embedding, own_head) = (files.find(EMBEDDING)?.bytes()?, optional(HEAD)?);
    let (head, tables) = (
        own_head.unwrap_or(embedding),
        optional(LAYER_EMBEDDINGS)?.unwrap_or(0),
    );
    ensure!(
        head.max(embedding) <= 4 * shape.head_weights()
            && tables <= 4 * shape.costs().table_weights,
        "it is damaged"
    );
    let total = layers.saturating_add(embedding + own_head.unwrap_or(0) + tables);
    let mut shape = shape.stored_in(StoredBytes {
        layers,
        experts,
        head,
        total,
    });
    // Routers are always f32, which must not round a 16-bit model up to three bytes.
    let largest = matrices.iter().max_by_key(|matrix| matrix.weights());
    if let Some(Format::Dense(bytes)) = largest.map(|matrix| matrix.format()).transpose()? {
        shape.weight_bytes = bytes;
    }
    let plain = ModelShape {
        stored: None,
        ..shape
    };
    let is_plain = (plain.layer_bytes(), plain.head_bytes()) == (layers, head);
    Ok(if is_plain { plain } else { shape })
}
