//! A model's folder, as transformers saves it.

mod config;
mod family;
mod random;
mod tensors;

use std::path::Path;

use anyhow::{Context, Result};
use brim_step::{ModelShape, TokenId};
use candle_core::{DType, Tensor};
use serde::de::DeserializeOwned;

use crate::rotary::Rotary;
pub use config::{MAX_HEAD_SIZE, read as read_config, read_dimensions};
pub use family::Family;
use random::RandomWeights;
use tensors::TensorFiles;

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
        let files = TensorFiles::open(folder)?;
        let dtype: DType = files.dtype("model.layers.0.mlp.down_proj.weight")?;
        model.shape.weight_bytes = dtype.size_in_bytes();
        Ok(Self {
            model,
            weights: Weights::Saved(files),
        })
    }

    pub fn random(folder: &Path) -> Result<Self> {
        Ok(Self::made_up(config::read(folder)?))
    }

    pub fn made_up(model: Model) -> Self {
        Self {
            weights: Weights::Random(RandomWeights::new(model.shape.widest_input())),
            model,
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
