//! A model in a GGUF file. Its tensors are asked for by the names that transformers gives them.

mod architectures;
mod bytes;
mod end_tokens;
mod files;
mod metadata;
mod names;
mod places;
mod rope;
mod settings;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use brim_step::{ModelShape, TokenId};
use candle_core::DType;

use super::formats::{Format, Formats};
use crate::model::{Mixer, Model};
use crate::weights::Weights;
use architectures::Architecture;
use files::Files;
use metadata::Metadata;
use places::Places;
use rope::Factors;

pub struct Gguf {
    files: Files,
    places: Places,
    factors: Factors,
    /// If the rows of queries and keys are in llama.cpp's order.
    paired_head_size: Option<usize>,
}

impl Gguf {
    /// From the headers alone. The model lacks what [`Self::finish`] adds.
    pub fn describe(path: &Path) -> Result<(Self, Model, Formats)> {
        let (gguf, model) = Self::read(Files::open(path)?)
            .with_context(|| format!("can't serve {}", path.display()))?;
        let formats = Formats::of(&model, |module| {
            let place = gguf.places.get(&format!("{module}.weight"));
            let format = place.and_then(|place| gguf.files.find(&place.name).ok()?.format().ok());
            format.unwrap_or(Format::Dense(2))
        });
        Ok((gguf, model, formats))
    }

    fn read(files: Files) -> Result<(Self, Model)> {
        let metadata = Metadata::of(&files.header)?;
        let architecture = Architecture::served(metadata.architecture)?;
        let (mut settings, family) = settings::read(&metadata, &files, architecture)?;
        settings.rms_norm_eps =
            metadata.needed("attention.layer_norm_rms_epsilon", Metadata::number)?;
        let factors = rope::read(&metadata, &files, family, &mut settings)?;
        metadata.refuse_unread()?;

        let mut model = settings.model(family)?;
        // The converter adds the offset to the gains, and reorders the value heads.
        model.gain_offset = 0.0;
        for layer in &mut model.layers {
            if let Mixer::DeltaNet(net) = &mut layer.mixer {
                net.is_tiled = true;
            }
        }
        let mtp_layers = settings::mtp_layers(&metadata)?;
        let places = places::find(&files, &model, &factors, mtp_layers)?;
        model.shape = bytes::stored_shape(&files, &model, mtp_layers)?;
        model.end_tokens = end_tokens::read(&files.header, model.shape.vocabulary)?;
        let paired_head_size = architecture.is_paired.then_some(model.shape.head_size);
        Ok((
            Self {
                files,
                places,
                factors,
                paired_head_size,
            },
            model,
        ))
    }

    /// Checks that the weights are all there, and reads the rotary factors.
    pub fn finish(&mut self, model: &mut Model) -> Result<()> {
        self.files.check_extents()?;
        // The vocabulary in it takes megabytes.
        self.files.header.metadata.clear();
        rope::apply_factors(&self.files, &self.factors, model)
    }

    /// With two dimensions. Its size was checked against the model's when it was described.
    pub fn load(&self, name: &str) -> Result<Weights> {
        let place = self
            .places
            .get(name)
            .with_context(|| format!("the model has no {name}"))?;
        let is_rotated = name.contains(".q_proj.") || name.contains(".k_proj.");
        let weights = self
            .files
            .load(place, self.paired_head_size.filter(|_| is_rotated))?;
        if !name.ends_with(".A_log") {
            return Ok(weights);
        }
        // A file holds `-exp(A_log)`.
        let rates = weights.widen()?.to_dtype(DType::F32)?.neg()?;
        ensure!(
            rates.min_all()?.to_scalar::<f32>()? >= 0.0,
            "{} in {} must not be positive",
            place.name,
            self.files.path().display()
        );
        Ok(Weights::Dense(rates.log()?))
    }
}

/// For counting another server's work: also of some architectures that brim does not run.
pub fn read_dimensions(path: &Path) -> Result<ModelShape> {
    let files = Files::open(path)?;
    let shape = || {
        let metadata = Metadata::of(&files.header)?;
        let (settings, family) = settings::read(
            &metadata,
            &files,
            Architecture::counted(metadata.architecture),
        )?;
        let model = settings.layers(family)?.measured();
        bytes::stored_shape(&files, &model, settings::mtp_layers(&metadata)?)
    };
    shape().with_context(|| format!("can't use {}", path.display()))
}

pub fn read_end_tokens(path: &Path, vocabulary: usize) -> Result<Vec<TokenId>> {
    end_tokens::read(&brim_gguf::Header::read(path)?, vocabulary)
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
