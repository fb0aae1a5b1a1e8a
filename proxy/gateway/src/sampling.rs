//! How a request's tokens are chosen: what it asks for, over the model's own defaults.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Context;
use brim_batcher::LogitsParams;
use brim_step::{MAX_TOP_LOGPROBS, Sampling, TokenId};
use serde::Deserialize;

use crate::error::{Error, within};
use crate::limits::LOGIT_BIASES;

/// The settings that a model's `generation_config.json` can give too.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct Knobs {
    pub(crate) temperature: Option<f64>,
    pub(crate) top_k: Option<i64>,
    pub(crate) top_p: Option<f64>,
    pub(crate) min_p: Option<f64>,
    pub(crate) repetition_penalty: Option<f64>,
}

impl Knobs {
    pub fn of_model(folder: &Path) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct File {
            #[serde(flatten)]
            knobs: Knobs,
            do_sample: Option<bool>,
        }
        let path = folder.join("generation_config.json");
        let read = || -> anyhow::Result<Self> {
            let File { knobs, do_sample } = serde_json::from_str(
                std::fs::read_to_string(&path)?.trim_start_matches('\u{feff}'),
            )?;
            let temperature = if do_sample == Some(false) {
                Some(0.0)
            } else {
                knobs.temperature
            };
            Ok(Self {
                temperature,
                ..knobs
            }
            .over(Self::default())?)
        };
        let knobs = path.exists().then(read).transpose();
        Ok(knobs
            .with_context(|| format!("can't use {}", path.display()))?
            .unwrap_or_default())
    }

    fn over(self, model: Self) -> Result<Self, Error> {
        let share = |field, value| within(field, value, 0.0..=1.0, "from 0 to 1");
        Ok(Self {
            temperature: within(
                "temperature",
                self.temperature,
                0.0..=100.0,
                "from 0 to 100",
            )?
            .or(model.temperature),
            top_k: within(
                "top_k",
                self.top_k,
                -1..,
                "positive, or 0 or -1 for no limit",
            )?
            .or(model.top_k),
            top_p: share("top_p", self.top_p)?.or(model.top_p),
            min_p: share("min_p", self.min_p)?.or(model.min_p),
            repetition_penalty: within(
                "repetition_penalty",
                self.repetition_penalty,
                0.01..=100.0,
                "from 0.01 to 100",
            )?
            .or(model.repetition_penalty),
        })
    }
}

/// As the caller sent it, not yet checked.
#[derive(Default)]
pub struct Choosing {
    pub knobs: Knobs,
    pub presence_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub logit_bias: BTreeMap<TokenId, f64>,
    pub seed: Option<u64>,
    pub logprobs: Option<i64>,
}

impl Choosing {
    pub fn check(
        &self,
        model: Knobs,
        vocabulary: usize,
    ) -> Result<(Sampling, LogitsParams), Error> {
        let knobs = self.knobs.over(model)?;
        let sampling = Sampling {
            temperature: knobs.temperature.unwrap_or(1.0) as f32,
            top_k: knobs.top_k.and_then(|k| k.try_into().ok()).unwrap_or(0),
            top_p: knobs.top_p.unwrap_or(1.0) as f32,
            min_p: knobs.min_p.unwrap_or(0.0) as f32,
            seed: self.seed.unwrap_or_else(|| fastrand::u64(..)),
            logprobs: self
                .logprobs
                .map(|count| alternatives("logprobs", count))
                .transpose()?,
            may_end: true,
        };
        if self.logit_bias.len() > LOGIT_BIASES {
            return Err(Error::invalid(
                "logit_bias",
                format!("is over the limit of {LOGIT_BIASES} tokens"),
            ));
        }
        let bias = |(&token, &bias): (&TokenId, &f64)| {
            within(
                "logit_bias",
                Some(token as usize),
                ..vocabulary,
                &format!("for token ids below {vocabulary}"),
            )?;
            within("logit_bias", Some(bias), -100.0..=100.0, "from -100 to 100")
                .map(|_| (token, bias as f32))
        };
        let penalty = |field, value| {
            within(field, value, -2.0..=2.0, "from -2 to 2")
                .map(|penalty| penalty.unwrap_or(0.0) as f32)
        };
        let steering = LogitsParams {
            logit_bias: self.logit_bias.iter().map(bias).collect::<Result<_, _>>()?,
            presence_penalty: penalty("presence_penalty", self.presence_penalty)?,
            frequency_penalty: penalty("frequency_penalty", self.frequency_penalty)?,
            repetition_penalty: knobs
                .repetition_penalty
                .filter(|&penalty| penalty != 1.0)
                .map(|penalty| penalty as f32),
            mask: None,
        };
        Ok((sampling, steering))
    }
}

pub fn alternatives(field: &str, count: i64) -> Result<u8, Error> {
    let most = MAX_TOP_LOGPROBS as i64;
    within(field, Some(count), 0..=most, &format!("from 0 to {most}"))?;
    Ok(count as u8)
}
