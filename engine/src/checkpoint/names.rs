//! The names that families give their tensors in safetensors files, and the ones that brim asks for.

use crate::model::{Keys, Model};

/// Each is applied in turn.
const RENAMES: [(&str, &str); 15] = [
    // The text model, beside a vision tower.
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head.", "lm_head."),
    (".block_sparse_moe.", ".mlp."),
    (".mlp.experts.", ".experts."),
    (".mlp.input_linear.", ".experts.gate_up_proj."),
    (".mlp.output_linear.", ".experts.down_proj."),
    (".mlp.shared_expert.", ".mlp."),
    (".mlp.gate.", ".router."),
    (".mlp.router.", ".router."),
    (".router.layer.", ".router."),
    (".router.proj.", ".router."),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
];
/// A stack of experts is no module, so its tensors' names end in other ways.
const ENDINGS: [(&str, &str); 4] = [
    ("_proj", "_proj.weight"),
    ("_proj_bias", "_proj.bias"),
    ("_proj_blocks", "_proj.weight_packed"),
    ("_proj_scales", "_proj.weight_scale"),
];
/// Rotary frequencies, which follow from the config; other senses' towers; and a head that guesses further tokens.
const SPARE: [&str; 6] = [
    "rotary_emb.",
    "vision",
    "visual.",
    "audio",
    "multi_modal_projector.",
    "mtp.",
];

pub fn usual(saved: &str) -> String {
    let name = (RENAMES.iter()).fold(saved.to_owned(), |name, (from, to)| {
        name.replacen(from, to, 1)
    });
    let ending =
        (ENDINGS.iter()).find_map(|(from, to)| Some(name.strip_suffix(from)?.to_owned() + to));
    ending.unwrap_or(name)
}

/// Whether a sound checkpoint may have this tensor though brim has no use for it.
pub fn is_spare(name: &str, model: &Model) -> bool {
    let mut sharing =
        (model.attentions()).filter(|(_, each)| matches!(each.keys, Keys::OfLayer(_)));
    SPARE.iter().any(|part| name.contains(part))
        || sharing.any(|(layer, _)| name.starts_with(&format!("model.layers.{layer}.self_attn.")))
}
