//! A model's files: a folder as transformers saves it, or a GGUF file.

mod config;
mod end_tokens;
mod family;
mod formats;
mod gguf;
mod quantised;
mod random;
mod tensors;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use brim_gguf::is_gguf;
use brim_step::{ModelShape, Precision, TokenId};
use candle_core::Tensor;
use serde::de::DeserializeOwned;

use crate::rotary::Rotary;
use crate::weights::Weights;
pub use config::MAX_HEAD_SIZE;
pub use family::Family;
use formats::Format;
pub use formats::{Formats, layer_matrices};
use gguf::Gguf;
use quantised::Quantisation;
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

impl Model {
    /// Whether one copy of the embeddings serves as the head too. A precision changes only a dense head.
    pub fn shares_table(&self, is_in_blocks: bool, precision: Precision) -> bool {
        self.tied_embeddings && (is_in_blocks || precision == Precision::Exact)
    }
}

pub struct Checkpoint {
    pub model: Model,
    pub formats: Formats,
    source: Source,
}

enum Source {
    Safetensors(TensorFiles, Option<Quantisation>),
    Gguf(Gguf),
    Random(RandomWeights),
}

/// From `config.json` or a GGUF file's header alone. A model that brim can't run is refused.
pub fn describe(path: &Path) -> Result<(Model, Formats)> {
    if is_gguf(path) {
        return Gguf::describe(path).map(|(_, model, formats)| (model, formats));
    }
    let (model, quantisation) = config::read(path)?;
    let scheme = quantisation.and_then(|quantisation| quantisation.scheme());
    let formats = Formats::of(&model, |module| {
        let scheme = scheme.filter(|_| module.starts_with("model.layers."));
        scheme.map_or(Format::Dense(model.shape.weight_bytes), Format::Blocks)
    });
    Ok((model, formats))
}

/// For counting another server's work: any dense decoder with a gated MLP, quantised or not.
pub fn read_dimensions(path: &Path) -> Result<ModelShape> {
    match is_gguf(path) {
        true => gguf::read_dimensions(path),
        false => config::read_dimensions(path),
    }
}

/// Those that the model's files name, in order.
pub fn read_end_tokens(path: &Path, vocabulary: usize) -> Result<Vec<TokenId>> {
    match is_gguf(path) {
        true => gguf::read_end_tokens(path, vocabulary),
        false => end_tokens::read(path, vocabulary),
    }
}

impl Checkpoint {
    pub fn open(path: &Path) -> Result<Self> {
        let checkpoint = match is_gguf(path) {
            true => Self::open_gguf(path)?,
            false => Self::open_folder(path)?,
        };
        if checkpoint.model.end_tokens.is_empty() {
            tracing::warn!("this model names no end token, so answers run to their limit");
        }
        Ok(checkpoint)
    }

    fn open_gguf(path: &Path) -> Result<Self> {
        let (mut gguf, mut model, formats) = Gguf::describe(path)?;
        gguf.finish(&mut model)?;
        Ok(Self {
            model,
            formats,
            source: Source::Gguf(gguf),
        })
    }

    fn open_folder(folder: &Path) -> Result<Self> {
        let (mut model, quantisation) = config::read(folder)?;
        let mut files = TensorFiles::open(folder)?;
        let dense = match quantisation {
            None => "model.layers.0.mlp.down_proj.weight",
            Some(_) => "model.norm.weight",
        };
        model.shape.weight_bytes = files.dtype(dense)?.size_in_bytes();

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
        let scheme = quantisation.as_ref().and_then(Quantisation::scheme);
        let formats = Formats::of(&model, |module| {
            match (files.dtype(&format!("{module}.weight")), scheme) {
                (Ok(dtype), _) => Format::Dense(dtype.size_in_bytes()),
                (Err(_), Some(scheme)) => Format::Blocks(scheme),
                (Err(_), None) => Format::Dense(model.shape.weight_bytes),
            }
        });
        Ok(Self {
            model,
            formats,
            source: Source::Safetensors(files, quantisation),
        })
    }

    pub fn random(path: &Path) -> Result<Self> {
        let (mut model, _) = describe(path)?;
        model.end_tokens = read_end_tokens(path, model.shape.vocabulary)?;
        (model.shape.weight_bytes, model.shape.stored) = (2, None);
        Ok(Self::made_up(model))
    }

    pub fn made_up(model: Model) -> Self {
        Self {
            source: Source::Random(RandomWeights::new(model.shape.widest_input())),
            formats: Formats::of(&model, |_| Format::Dense(2)),
            model,
        }
    }

    /// Once the model is loaded. Such weights often mean that the config is another model's.
    pub fn warn_of_unused_weights(&self) {
        let Source::Safetensors(files, _) = &self.source else {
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
        self.plain(module, "bias", &[len])
    }

    /// The weight of the module called `module`, which must have these dimensions.
    pub fn tensor(&self, module: &str, dims: &[usize]) -> Result<Tensor> {
        self.plain(module, "weight", dims)
    }

    /// The same for a matrix, which stays in blocks if it was saved in them.
    pub fn matrix(&self, module: &str, dims: [usize; 2]) -> Result<Weights> {
        let saved = match &self.source {
            Source::Gguf(gguf) => Some(gguf.load(module, "weight")?),
            Source::Safetensors(files, Some(quantisation)) => {
                quantisation.matrix(files, module, dims)?
            }
            Source::Safetensors(_, None) | Source::Random(_) => None,
        };
        saved.map_or_else(|| self.tensor(module, &dims).map(Weights::Dense), Ok)
    }

    fn plain(&self, module: &str, part: &str, dims: &[usize]) -> Result<Tensor> {
        match &self.source {
            Source::Safetensors(files, _) => files.load(&format!("{module}.{part}"), dims),
            Source::Gguf(gguf) => Ok(gguf.load(module, part)?.widen()?.reshape(dims)?),
            Source::Random(random) => random.tensor(module, dims),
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
