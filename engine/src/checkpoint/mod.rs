//! A model's folder, as transformers saves it.

mod config;
mod end_tokens;
mod family;
mod random;
mod tensors;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use brim_step::{ModelShape, TokenId};
use candle_core::{DType, Tensor};
use serde::de::DeserializeOwned;

use crate::rotary::Rotary;
pub use config::{MAX_HEAD_SIZE, read as read_config, read_dimensions};
pub use end_tokens::read as read_end_tokens;
pub use family::Family;
use random::RandomWeights;
use tensors::TensorFiles;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// Everything about a model but its weights.
#[derive(Clone, Debug)]
pub struct Model {
    pub shape: ModelShape,
    pub family: Family,
    pub norm_epsilon: f32,
    pub rotary: Rotary,
    pub unrotated_layers: Vec<usize>,
    pub tied_embeddings: bool,
    pub end_tokens: Vec<TokenId>,
}

pub struct Checkpoint {
    pub model: Model,
    weights: Weights,
}

enum Weights {
    Saved(TensorFiles),
    Random(RandomWeights),
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut model = config::read(folder)?;
        let mut files = TensorFiles::open(folder)?;
        let dtype: DType = files.dtype("model.layers.0.mlp.down_proj.weight")?;
        model.shape.weight_bytes = dtype.size_in_bytes();

        let (stated, saved) = (model.shape.layers, files.layers());
        ensure!(
            saved <= stated,
            "num_hidden_layers is {stated}, but the weights in {} have {saved} layers; use the config that was saved with them",
            folder.display()
        );
        // As in transformers: a saved head is used, whatever the config says.
        if model.tied_embeddings && files.has(HEAD) {
            if !files.has(EMBEDDING) || files.are_equal(HEAD, EMBEDDING)? {
                files.rename(HEAD, EMBEDDING);
            } else {
                tracing::warn!(
                    "tie_word_embeddings is true, but the saved lm_head differs from the embeddings, so they are not tied"
                );
                model.tied_embeddings = false;
            }
        }

        let vocabulary = model.shape.vocabulary;
        model.end_tokens = end_tokens::read(folder, vocabulary)?;
        if model.end_tokens.is_empty() {
            let default = config::default_end_token(folder)?;
            model.end_tokens = Vec::from_iter(default.filter(|&t| (t as usize) < vocabulary));
        }
        if model.end_tokens.is_empty() {
            tracing::warn!("this model names no end token, so answers run to their limit");
        }
        Ok(Self {
            model,
            weights: Weights::Saved(files),
        })
    }

    pub fn random(folder: &Path) -> Result<Self> {
        let mut model = config::read(folder)?;
        model.end_tokens = end_tokens::read(folder, model.shape.vocabulary)?;
        Ok(Self::made_up(model))
    }

    pub fn made_up(model: Model) -> Self {
        Self {
            weights: Weights::Random(RandomWeights::new(model.shape.widest_input())),
            model,
        }
    }

    /// Once the model is loaded. Such weights often mean that the config is another model's.
    pub fn warn_of_unused_weights(&self) {
        let Weights::Saved(files) = &self.weights else {
            return;
        };
        let mut unused = files.unused();
        // Old checkpoints hold the rotary frequencies, which follow from the config.
        unused.retain(|name| !name.contains("rotary_emb."));
        if !unused.is_empty() {
            tracing::warn!(
                "config.json has no use for {} of the saved tensors, such as {}; check that it was saved with them",
                unused.len(),
                unused[..unused.len().min(3)].join(", ")
            );
        }
    }

    pub fn bias(&self, module: &str, len: usize) -> Result<Tensor> {
        match &self.weights {
            Weights::Saved(files) => files.load(&format!("{module}.bias"), &[len]),
            Weights::Random(random) => random.tensor(module, &[len]),
        }
    }

    /// The weight of the module called `module`, which must have these dimensions.
    pub fn tensor(&self, module: &str, dims: &[usize]) -> Result<Tensor> {
        match &self.weights {
            Weights::Saved(files) => files.load(&format!("{module}.weight"), dims),
            Weights::Random(random) => random.tensor(module, dims),
        }
    }
}

const FETCH_AGAIN: &str = "download or copy it again";

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let name = path.display();
    let text = std::fs::read_to_string(path)
        .with_context(|| format!("can't read {name}; {FETCH_AGAIN}"))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| format!("{name} is cut off or not valid; mend it, or {FETCH_AGAIN}"))
}
