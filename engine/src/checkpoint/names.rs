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

/// An encoder's names, from their start.
const ENCODER_MODULES: [(&str, &str); 7] = [
    ("embeddings.word_embeddings.", "model.embed_tokens."),
    ("embeddings.position_embeddings.", "model.embed_positions."),
    (
        "embeddings.token_type_embeddings.",
        "model.embed_token_types.",
    ),
    ("embeddings.LayerNorm.", "model.norm."),
    ("encoder.layer.", "model.layers."),
    ("pooler.dense.", "classifier.dense."),
    ("classifier.", "classifier."),
];
/// Within those. Each is applied in turn.
const ENCODER_RENAMES: [(&str, &str); 12] = [
    (".attention.self.query.", ".self_attn.q_proj."),
    (".attention.self.key.", ".self_attn.k_proj."),
    (".attention.self.value.", ".self_attn.v_proj."),
    (".attention.output.dense.", ".self_attn.o_proj."),
    (".attention.output.LayerNorm.", ".post_attention_layernorm."),
    (".intermediate.dense.", ".mlp.up_proj."),
    (".output.dense.", ".mlp.down_proj."),
    (".output.LayerNorm.", ".post_feedforward_layernorm."),
    (".gamma", ".weight"),
    (".beta", ".bias"),
    ("classifier.weight", "classifier.out_proj.weight"),
    ("classifier.bias", "classifier.out_proj.bias"),
];
/// A decoder that was saved with no output head has these at the start of its names.
const HEADLESS: [&str; 3] = ["embed_tokens.", "layers.", "norm."];
/// Heads for other tasks, and lists of positions.
const SPARE_IF_POOLING: [&str; 6] = [
    "lm_head.",
    "cls.",
    "classifier.dense.",
    "pooler.",
    "position_ids",
    "token_type_ids",
];

fn renamed(name: String, renames: &[(&str, &str)]) -> String {
    (renames.iter()).fold(name, |name, (from, to)| name.replacen(from, to, 1))
}

fn of_encoder(saved: &str) -> Option<String> {
    // BERT's pooler is its classifier's first product, but RoBERTa's classifier has its own.
    if saved.starts_with("roberta.pooler.") {
        return None;
    }
    let inner = (["bert.", "roberta."].iter()).find_map(|outer| saved.strip_prefix(outer));
    let name = (ENCODER_MODULES.iter()).find_map(|(from, to)| {
        Some(format!(
            "{to}{}",
            inner.unwrap_or(saved).strip_prefix(from)?
        ))
    })?;
    Some(renamed(name, &ENCODER_RENAMES))
}

pub fn usual(saved: &str) -> String {
    of_encoder(saved).unwrap_or_else(|| of_decoder(saved))
}

fn of_decoder(saved: &str) -> String {
    let is_headless = HEADLESS.iter().any(|start| saved.starts_with(start));
    let outer = if is_headless { "model." } else { "" };
    let name = renamed(format!("{outer}{saved}"), &RENAMES);
    let ending =
        (ENDINGS.iter()).find_map(|(from, to)| Some(name.strip_suffix(from)?.to_owned() + to));
    ending.unwrap_or(name)
}

/// Whether a sound checkpoint may have this tensor though brim has no use for it.
pub fn is_spare(name: &str, model: &Model) -> bool {
    let mut sharing =
        (model.attentions()).filter(|(_, each)| matches!(each.keys, Keys::OfLayer(_)));
    let if_pooling = SPARE_IF_POOLING
        .iter()
        .filter(|_| model.shape.pooling.is_some());
    SPARE
        .iter()
        .chain(if_pooling)
        .any(|part| name.contains(part))
        || sharing.any(|(layer, _)| name.starts_with(&format!("model.layers.{layer}.self_attn.")))
}

#[test]
fn only_berts_pooler_is_part_of_its_classifier() {
    let is_classifier = |name| usual(name) == "classifier.dense.weight";
    let names = [
        "bert.pooler.dense.weight",
        "classifier.dense.weight",
        "roberta.pooler.dense.weight",
    ];
    assert_eq!(names.map(is_classifier), [true, true, false]);
}
