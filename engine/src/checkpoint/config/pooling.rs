//! How a model pools, from the files that sentence-transformers saves beside `config.json`.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use brim_step::{Pooling, PoolingMethod};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Config;
use crate::checkpoint::{read_json, read_json_if_present};
use crate::model::Model;

/// Each method, as `pooling_mode` names it and as the older flag does.
const METHODS: [(PoolingMethod, &str, &str); 3] = [
    (PoolingMethod::Cls, "cls", "pooling_mode_cls_token"),
    (PoolingMethod::Mean, "mean", "pooling_mode_mean_tokens"),
    (PoolingMethod::Last, "lasttoken", "pooling_mode_lasttoken"),
];
/// A prompt that must be one chunk needs buffers for all of it.
const LONGEST_WHOLE_PROMPT: usize = 8192;

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

/// Makes a model pool if its files say so.
pub(super) fn apply(folder: &Path, config: &Config, model: &mut Model) -> Result<()> {
    let modules: Vec<Module> = read_json_if_present(&folder.join("modules.json"))?;
    let has_no_head = config.name().is_some_and(|name| name.ends_with("Model"));
    if modules.is_empty() && !has_no_head && model.shape.pooling.is_none() {
        return Ok(());
    }
    ensure!(
        config
            .get("is_causal")
            .is_none_or(|is_causal| is_causal == true),
        "is_causal is false, which brim does not support"
    );
    let pooling = model.shape.pooling.get_or_insert(Pooling {
        method: PoolingMethod::Last,
        is_bidirectional: false,
        has_classifier: false,
    });
    let read = |file| read_json_if_present::<Value>(&folder.join(file));
    for Module { path, class } in &modules {
        match (
            class.rsplit('.').next().unwrap_or_default(),
            pooling.has_classifier,
        ) {
            ("Transformer", _) => {}
            ("Pooling", false) => {
                pooling.method = method(&read_json(&folder.join(path).join("config.json"))?)?
            }
            ("Normalize", false) => model.normalises = true,
            (other, _) => bail!(
                "modules.json has a {other} module; brim supports Transformer, Pooling and Normalize"
            ),
        }
    }
    if pooling.has_classifier {
        model.normalises = has_sigmoid(config, &read("config_sentence_transformers.json")?)?;
    }
    let longest = read("sentence_bert_config.json")?["max_seq_length"].as_u64();
    let longest = longest.or(read("tokenizer_config.json")?["model_max_length"].as_u64());
    let shape = &mut model.shape;
    shape.context = longest.map_or(shape.context, |longest| {
        (longest as usize).clamp(1, shape.context)
    });
    if shape.needs_whole_prompts() {
        shape.context = shape.context.min(LONGEST_WHOLE_PROMPT);
        // Their pools may cut a chunk short.
        ensure!(
            shape.window.is_none_or(|window| window >= shape.context)
                && shape.costs().state_bytes == 0,
            "with a sliding window or a recurrent layer, brim pools only by lasttoken"
        );
    }
    model.tied_embeddings = false;
    Ok(())
}

fn method(config: &Map<String, Value>) -> Result<PoolingMethod> {
    let is_set =
        |(key, value): &(&String, &Value)| key.starts_with("pooling_mode_") && **value == true;
    let modes: Vec<_> = match config.get("pooling_mode") {
        Some(Value::String(mode)) => vec![&**mode],
        Some(Value::Array(modes)) => modes.iter().filter_map(Value::as_str).collect(),
        _ => config
            .iter()
            .filter(is_set)
            .map(|(key, _)| &**key)
            .collect(),
    };
    match METHODS
        .iter()
        .find(|(_, name, flag)| modes == [*name] || modes == [*flag])
    {
        Some(&(method, ..)) => Ok(method),
        None => bail!("it pools by {modes:?}; brim supports one of cls, mean and lasttoken"),
    }
}

/// Each version of sentence-transformers has kept a reranker's activation in another place.
fn has_sigmoid(config: &Config, own: &Value) -> Result<bool> {
    let places = [
        own.get("activation_fn"),
        config
            .get("sentence_transformers")
            .and_then(|own| own.get("activation_fn")),
        config.get("sbert_ce_default_activation_function"),
    ];
    let class = places.into_iter().flatten().find_map(Value::as_str);
    match class.and_then(|class| class.rsplit('.').next()) {
        None | Some("Sigmoid") => Ok(true),
        Some("Identity") => Ok(false),
        Some(other) => bail!("its activation_fn is {other}; brim supports Sigmoid and Identity"),
    }
}
