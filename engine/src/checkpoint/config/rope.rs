//! The rotary settings in `config.json`, in their old and new forms.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::limits::check_theta;
use super::settings::Settings;
use crate::rotary::{Rotary, Scaling};

#[derive(Default, PartialEq, Deserialize)]
pub struct Rope {
    pub rope_type: Option<String>,
    #[serde(rename = "type")]
    pub old_rope_type: Option<String>,
    pub rope_theta: Option<f32>,
    pub factor: Option<f32>,
    pub original_max_position_embeddings: Option<f32>,
    pub partial_rotary_factor: Option<f32>,
    pub low_freq_factor: Option<f32>,
    pub high_freq_factor: Option<f32>,
    pub beta_fast: Option<f32>,
    pub beta_slow: Option<f32>,
    pub truncate: Option<bool>,
    pub attention_factor: Option<f32>,
    pub mscale: Option<f32>,
    pub mscale_all_dim: Option<f32>,
    pub short_factor: Option<Vec<f32>>,
    pub long_factor: Option<Vec<f32>>,
    pub llama_4_scaling_beta: Option<f32>,
    /// Where the two kinds of layer differ.
    pub full_attention: Option<Box<Rope>>,
    pub sliding_attention: Option<Box<Rope>>,
}

impl Settings {
    /// For a layer that `layer_types` would call sliding, or for one that it wouldn't.
    pub fn rotary(&self, is_sliding: bool, head_size: usize) -> Result<Rotary> {
        let unset = Rope::default();
        let old_form = self.rope_scaling.as_ref().filter(|&rope| *rope != unset);
        let new_form = self.rope_parameters.as_ref().unwrap_or(&unset);
        let (rope, theta) = match (is_sliding, &new_form.sliding_attention) {
            (true, Some(own)) => (&**own, self.rope_local_base_freq),
            (true, None) if self.rope_local_base_freq.is_some() => {
                (&unset, self.rope_local_base_freq)
            }
            _ => {
                let own = old_form.or(new_form.full_attention.as_deref());
                (own.unwrap_or(new_form), self.rope_theta)
            }
        };
        let theta = check_theta(rope.rope_theta.or(theta).unwrap_or(1e4))?;
        let part = (rope.partial_rotary_factor.or(self.partial_rotary_factor)).unwrap_or(1.0);
        let turning = (head_size as f32 * part) as usize;
        ensure!(
            (2..=head_size).contains(&turning) && turning.is_multiple_of(2),
            "partial_rotary_factor is {part}; it must leave an even number of a head's {head_size} dimensions"
        );
        let original = self.original_max_position_embeddings;
        let original = original.or(rope.original_max_position_embeddings);
        let context = self.max_position_embeddings as f32;
        rope.scale(
            Rotary::plain(theta, turning),
            head_size,
            context,
            original.unwrap_or(context),
        )
    }
}

impl Rope {
    fn scale(
        &self,
        plain: Rotary,
        head_size: usize,
        context: f32,
        original: f32,
    ) -> Result<Rotary> {
        let kind = self.rope_type.as_ref().or(self.old_rope_type.as_ref());
        let kind = match kind.map_or("default", String::as_str) {
            // Phi-3's first releases.
            "su" | "yarn" if self.long_factor.is_some() => "longrope",
            kind => kind,
        };
        let needed = |key, value: Option<f32>| {
            (value.filter(|&v| v > 0.0 && v.is_finite()))
                .with_context(|| format!("rotary scaling {kind} needs a positive {key}"))
        };
        let original_context = needed("original_max_position_embeddings", Some(original))?;
        let stretch = || needed("factor", self.factor.or(Some(context / original_context)));
        let (mut amplitude, mut dimensions) = (1.0, plain.dimensions);
        let scaling = match kind {
            "default" => Scaling::None,
            "linear" => Scaling::Linear {
                factor: needed("factor", self.factor)?,
            },
            "llama3" => {
                let low_turns = needed("low_freq_factor", self.low_freq_factor)?;
                let high_turns = needed("high_freq_factor", self.high_freq_factor)?;
                ensure!(
                    low_turns <= high_turns,
                    "low_freq_factor is {low_turns}; it must not be above high_freq_factor, {high_turns}"
                );
                Scaling::Llama3 {
                    factor: needed("factor", self.factor)?,
                    low_turns,
                    high_turns,
                    original_context,
                }
            }
            "yarn" => {
                ensure!(
                    plain.theta > 1.0,
                    "rotary scaling yarn needs a rope_theta above 1"
                );
                let factor = stretch()?;
                let growth = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
                let usual = match (self.mscale, self.mscale_all_dim) {
                    (Some(above), Some(below)) if above * below != 0.0 => {
                        growth(above) / growth(below)
                    }
                    _ => growth(1.0),
                };
                amplitude = needed("attention_factor", self.attention_factor.or(Some(usual)))?;
                Scaling::Yarn {
                    factor,
                    low_turns: needed("beta_slow", self.beta_slow.or(Some(1.0)))?,
                    high_turns: needed("beta_fast", self.beta_fast.or(Some(32.0)))?,
                    original_context,
                    is_truncated: self.truncate != Some(false),
                }
            }
            "longrope" => {
                let usual = (1.0 + stretch()?.max(1.0).log(original_context)).sqrt();
                amplitude = needed("attention_factor", self.attention_factor.or(Some(usual)))?;
                // By the model's context, and not by a sequence's length, which would spoil its cached keys.
                let (key, factors) = match context > original_context {
                    true => ("long_factor", &self.long_factor),
                    false => ("short_factor", &self.short_factor),
                };
                let factors = factors.clone().unwrap_or_default();
                ensure!(
                    factors.len() == dimensions / 2 && factors.iter().all(|&factor| factor > 0.0),
                    "rotary scaling longrope needs {} positive numbers in {key}",
                    dimensions / 2
                );
                Scaling::ByPair { factors }
            }
            // The pairs are those of the whole head, and the slowest of them stand still.
            "proportional" => {
                let mut factors =
                    vec![needed("factor", self.factor.or(Some(1.0)))?; dimensions / 2];
                factors.resize(head_size / 2, f32::INFINITY);
                dimensions = head_size;
                Scaling::ByPair { factors }
            }
            _ => bail!(
                "its rotary scaling is {kind}; brim supports default, linear, llama3, yarn, longrope and proportional"
            ),
        };
        let growth = self.llama_4_scaling_beta.filter(|beta| beta.is_finite());
        Ok(Rotary {
            dimensions,
            scaling,
            amplitude,
            query_growth: growth.map_or((0.0, 1), |beta| (beta, original_context.ceil() as usize)),
            ..plain
        })
    }
}
