//! A model in a GGUF file. Its tensors are asked for by the names that transformers gives them.

mod config;
mod files;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use brim_step::{ModelShape, TokenId};
use candle_core::DType;

use super::formats::{Format, Formats};
use crate::model::{Model, Tensors};
use crate::rotary::Scaling;
use crate::weights::Weights;
use files::Files;

const EMBEDDING: &str = "token_embd.weight";
const HEAD: &str = "output.weight";
/// What each rotary frequency is divided by, which is how a file holds Llama 3's scaling.
const ROTARY_FACTORS: &str = "rope_freqs.weight";
const MODULES: [(&str, &str); 14] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub struct Gguf {
    files: Files,
    /// If the rows of queries and keys are in llama.cpp's order.
    paired_head_size: Option<usize>,
}

fn tensor_name(name: &str) -> String {
    let (module, part) = name.rsplit_once('.').unwrap_or((name, ""));
    let in_layer = (module.strip_prefix("model.layers.")).and_then(|rest| rest.split_once('.'));
    let (prefix, module) = in_layer.map_or((String::new(), module), |(layer, module)| {
        (format!("blk.{layer}."), module)
    });
    let found = MODULES.iter().find(|(ours, _)| *ours == module);
    format!("{prefix}{}.{part}", found.map_or(module, |names| names.1))
}

impl Gguf {
    /// From the headers alone. The model lacks what [`Self::finish`] adds.
    pub fn describe(path: &Path) -> Result<(Self, Model, Formats)> {
        let files = Files::open(path)?;
        let model = || {
            let mut model = config::model(&files)?;
            check_tensors(&files, &model)?;
            model.end_tokens = config::end_tokens(&files.header, model.shape.vocabulary)?;
            anyhow::Ok(model)
        };
        let model = model().with_context(|| format!("can't serve {}", path.display()))?;
        let formats = Formats::of(&model, |module| {
            let stored = files.find(&tensor_name(&format!("{module}.weight")));
            (stored.and_then(|stored| stored.format())).unwrap_or(Format::Dense(2))
        });
        let is_paired = config::is_paired(&files)?;
        let gguf = Self {
            files,
            paired_head_size: is_paired.then_some(model.shape.head_size),
        };
        Ok((gguf, model, formats))
    }

    /// Checks that the weights are all there, and reads the rotary factors.
    pub fn finish(&mut self, model: &mut Model) -> Result<()> {
        self.files.check_extents()?;
        // The vocabulary in it takes megabytes.
        self.files.header.metadata.clear();
        if !self.files.tensors.contains_key(ROTARY_FACTORS) {
            return Ok(());
        }
        let linear = match model.attention(0).rotary.scaling {
            Scaling::Linear { factor } => factor,
            _ => 1.0,
        };
        let factors = self.files.load(ROTARY_FACTORS, None)?.widen()?;
        let mut factors: Vec<f32> = factors.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        factors.iter_mut().for_each(|factor| *factor *= linear);
        ensure!(
            factors.iter().all(|&f| f > 0.0 && f.is_normal()),
            "{ROTARY_FACTORS} in {} must be positive",
            self.files.path().display()
        );
        for (_, attention) in model.attentions_mut() {
            attention.rotary.scaling = Scaling::ByPair {
                factors: factors.clone(),
            };
        }
        Ok(())
    }

    /// Its dimensions were checked against the model's when it was described.
    pub fn load(&self, name: &str) -> Result<Weights> {
        let is_rotated = name.contains(".q_proj.") || name.contains(".k_proj.");
        let paired_head_size = self.paired_head_size.filter(|_| is_rotated);
        (self.files).load(&tensor_name(name), paired_head_size)
    }

    pub fn has(&self, module: &str) -> bool {
        self.files
            .tensors
            .contains_key(&tensor_name(&format!("{module}.weight")))
    }
}

/// That the file has the tensors that the decoder loads, and no others.
fn check_tensors(files: &Files, model: &Model) -> Result<()> {
    let (shape, mut expected) = (&model.shape, BTreeMap::new());
    let mut expect = |prefix: &str, matrices: Tensors, vectors: Tensors| {
        for (suffix, tensors) in [(".weight", matrices), ("", vectors)] {
            let named = |(name, dims)| (tensor_name(&format!("{prefix}{name}{suffix}")), dims);
            expected.extend(tensors.into_iter().map(named));
        }
    };
    expect("", model.outer_matrices(), model.outer_vectors());
    for layer in 0..shape.layers {
        expect(
            &format!("model.layers.{layer}."),
            model.matrices(layer),
            model.vectors(layer),
        );
    }
    if files.tensors.contains_key(ROTARY_FACTORS) {
        expected.insert(ROTARY_FACTORS.into(), vec![shape.head_size / 2]);
    }
    for (name, dims) in &expected {
        let stored = files.find(name)?;
        ensure!(
            stored.dims() == *dims,
            "{name} has shape {:?}, but the metadata implies {dims:?}",
            stored.dims()
        );
        stored.format()?;
    }
    if let Some(name) = (files.tensors.keys()).find(|name| !expected.contains_key(*name)) {
        bail!("it has the tensor {name:.100}, which brim does not support");
    }
    Ok(())
}

/// For counting another server's work: any dense decoder with a gated MLP.
pub fn read_dimensions(path: &Path) -> Result<ModelShape> {
    let files = Files::open(path)?;
    let shape = || {
        let shape = config::dimensions(&files)?;
        let weights = files.layer_matrices().map(|matrix| matrix.weights());
        ensure!(
            weights.fold(0, usize::saturating_add) == shape.layer_weights(),
            "its layers are not attention and a gated MLP, so brim can't count their work"
        );
        Ok(shape)
    };
    shape().with_context(|| format!("can't use {}", path.display()))
}

pub fn read_end_tokens(path: &Path, vocabulary: usize) -> Result<Vec<TokenId>> {
    config::end_tokens(&brim_gguf::Header::read(path)?, vocabulary)
        .with_context(|| format!("can't use {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::Checkpoint;

    /// With no device, every file that opens can be read to its end.
    #[test]
    fn a_mutated_file_gives_an_error_or_finite_weights() {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let (whole, path) = (
            std::fs::read("tests/gguf/mixed.gguf").unwrap(),
            folder.path().join("model.gguf"),
        );
        let read = || {
            let checkpoint = Checkpoint::open(&path)?;
            for (name, dims) in checkpoint.model.matrices(0) {
                let weights = checkpoint.matrix(&format!("model.layers.0.{name}"), &dims)?;
                let values = weights.widen()?.to_dtype(DType::F32)?;
                assert_eq!(values.dims(), dims);
                let values: Vec<f32> = values.flatten_all()?.to_vec1()?;
                assert!(values.iter().all(|value| value.is_finite()));
            }
            anyhow::Ok(())
        };
        let mut were_read = 0;
        for _ in 0..3000 {
            let mut bytes = whole.clone();
            // Small numbers make other types, dimensions and offsets.
            bytes[random.usize(..1300)] = random.u8(..48);
            bytes[random.usize(..whole.len())] = random.u8(..);
            std::fs::write(&path, bytes).unwrap();
            were_read += usize::from(read().is_ok());
        }
        assert!((100..2000).contains(&were_read), "{were_read}");
    }
}
