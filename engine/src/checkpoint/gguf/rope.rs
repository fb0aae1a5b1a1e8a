//! A GGUF file's rotary settings.
//!
//! A file may hold a factor for each frequency in a tensor. A header is enough to describe a model, so
//! the layers that take those factors first get ones, and [`apply_factors`] multiplies the tensor in.

use anyhow::{Result, bail, ensure};
use brim_gguf::Value;
use candle_core::DType;

use super::files::Files;
use super::metadata::Metadata;
use crate::checkpoint::config::{Family, MAX_HEAD_SIZE, Rope, Settings};
use crate::model::Model;
use crate::rotary::Scaling;

/// Llama 3's scaling, or Gemma 4's pairs that stand still.
pub const FACTORS: &str = "rope_freqs.weight";
const LONG_FACTORS: &str = "rope_factors_long.weight";
const SHORT_FACTORS: &str = "rope_factors_short.weight";

/// The tensors of factors that a file must have, each with one for each pair. The first is the one in use.
pub struct Factors {
    pub names: &'static [&'static str],
    pub pairs: usize,
}

pub fn read(
    metadata: &Metadata,
    files: &Files,
    family: &Family,
    settings: &mut Settings,
) -> Result<Factors> {
    let head_size = settings.head_size();
    let rotated = metadata.count("rope.dimension_count")?.unwrap_or(head_size);
    if family.may_rotate_part && rotated < head_size {
        // The half keeps the product from being rounded down.
        settings.partial_rotary_factor = Some((rotated as f32 + 0.5) / head_size as f32);
    } else {
        metadata.expect("rope.dimension_count", head_size)?;
    }
    let (pairs, context) = (
        rotated.min(MAX_HEAD_SIZE) / 2,
        settings.max_position_embeddings as f32,
    );
    let original = metadata
        .number("rope.scaling.original_context_length")?
        .filter(|&length| length != 0.0);
    let factor = metadata
        .number("rope.scaling.factor")?
        .or(metadata.number("rope.scale_linear")?);
    let stated = metadata.get("rope.scaling.type", Value::as_str)?;
    let mut rope = Rope {
        rope_theta: metadata.number("rope.freq_base")?,
        // As in llama.cpp, a factor alone is linear, and 0 stands for none.
        factor: factor.filter(|&factor| factor != 0.0 && stated != Some("none")),
        original_max_position_embeddings: original,
        llama_4_scaling_beta: metadata.number("attention.temperature_scale")?,
        ..settings.rope_scaling.take().unwrap_or_default()
    };
    let (kind, names): (_, &[_]) = match stated {
        // Phi-3's files name no type.
        None | Some("longrope") if files.has(LONG_FACTORS) && rope.factor.is_none() => {
            rope.attention_factor = metadata.number("rope.scaling.attn_factor")?.or(Some(1.0));
            (rope.long_factor, rope.short_factor) =
                (Some(vec![1.0; pairs]), Some(vec![1.0; pairs]));
            match original.is_some_and(|original| context > original) {
                true => ("longrope", &[LONG_FACTORS, SHORT_FACTORS]),
                false => ("longrope", &[SHORT_FACTORS, LONG_FACTORS]),
            }
        }
        None | Some("none" | "linear") => match rope.factor {
            _ if files.has(FACTORS) && rotated == head_size => ("proportional", &[FACTORS]),
            Some(_) => ("linear", &[]),
            None => ("default", &[]),
        },
        Some("yarn") => {
            rope.factor.get_or_insert(1.0);
            rope.beta_fast = metadata.number("rope.scaling.yarn_beta_fast")?;
            rope.beta_slow = metadata.number("rope.scaling.yarn_beta_slow")?;
            rope.truncate = metadata
                .flag("rope.scaling.yarn_truncate")?
                .or(rope.truncate);
            rope.attention_factor = metadata.number("rope.scaling.yarn_attn_factor")?;
            // A file holds only the second of the two.
            (rope.mscale, rope.mscale_all_dim) = (
                Some(1.0),
                metadata.number("rope.scaling.yarn_log_multiplier")?,
            );
            ("yarn", &[])
        }
        Some(kind) => bail!(
            "its rotary scaling is {kind:.100}; brim supports linear, yarn, and factors in tensors"
        ),
    };
    rope.rope_type = Some(kind.into());
    settings.rope_scaling = Some(rope);
    Ok(Factors { names, pairs })
}

pub fn apply_factors(files: &Files, factors: &Factors, model: &mut Model) -> Result<()> {
    let Some(name) = factors.names.first() else {
        return Ok(());
    };
    let saved = files.load(&files.find(name)?.whole(1), None)?.widen()?;
    let saved: Vec<f32> = saved.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
    for (_, attention) in model.attentions_mut() {
        if let Scaling::ByPair { factors } = &mut attention.rotary.scaling {
            factors
                .iter_mut()
                .zip(&saved)
                .for_each(|(factor, saved)| *factor *= saved);
            ensure!(
                factors.len() == saved.len()
                    && factors
                        .iter()
                        .all(|&factor| factor > 0.0 && factor.is_normal()),
                "{name} in {} must hold {} positive numbers",
                files.path().display(),
                factors.len()
            );
        }
    }
    Ok(())
}
