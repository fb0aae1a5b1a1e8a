//! Checks a request's sampling parameters, and fills in the model's own defaults.

use std::path::Path;

use anyhow::Context;
use brim_backend::{Error, SamplingParams, check_top_logprobs, within};
use brim_batcher::LogitsParams;
use brim_gguf::{Header, SamplingDefaults, is_gguf};
use brim_step::{Sampling, TokenId};
use serde::Deserialize;

const LOGIT_BIASES: usize = 1024;
const _: () = assert!(brim_backend::MAX_TOP_LOGPROBS <= brim_step::MAX_TOP_LOGPROBS);

/// The defaults for sampling in a model's `generation_config.json` or GGUF file.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct GenerationConfig {
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    repetition_penalty: Option<f64>,
}

impl GenerationConfig {
    /// `model` is a folder or a GGUF file.
    pub fn load(model: &Path) -> anyhow::Result<Self> {
        let json = model.join("generation_config.json");
        let (path, config) = match is_gguf(model) {
            true => (model, Self::from_gguf(model)),
            false if json.exists() => (&*json, Self::from_json(&json)),
            false => return Ok(Self::default()),
        };
        config
            .and_then(|config| Ok(config.over(Self::default())?))
            .with_context(|| format!("can't use {}", path.display()))
    }

    fn from_json(path: &Path) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct File {
            #[serde(flatten)]
            config: GenerationConfig,
            do_sample: Option<bool>,
        }
        let text = std::fs::read_to_string(path)?;
        let mut file: File = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        if file.do_sample == Some(false) {
            file.config.temperature = Some(0.0);
        }
        Ok(file.config)
    }

    fn from_gguf(path: &Path) -> anyhow::Result<Self> {
        let defaults = SamplingDefaults::of(&Header::read(path)?)?;
        Ok(Self {
            temperature: defaults.temperature,
            top_k: defaults.top_k,
            top_p: defaults.top_p,
            min_p: defaults.min_p,
            repetition_penalty: defaults.repetition_penalty,
        })
    }

    /// Checks each value, and takes those that are absent from `model`.
    fn over(self, model: Self) -> Result<Self, Error> {
        let heat = |value| within("temperature", value, 0.0..=100.0, "from 0 to 100");
        let count = |value| within("top_k", value, -1.., "positive, or 0 or -1 for no limit");
        let share = |field, value| within(field, value, 0.0..=1.0, "from 0 to 1");
        let factor = |value| {
            within(
                "repetition_penalty",
                value,
                0.01..=100.0,
                "from 0.01 to 100",
            )
        };
        Ok(Self {
            temperature: heat(self.temperature)?.or(model.temperature),
            top_k: count(self.top_k)?.or(model.top_k),
            top_p: share("top_p", self.top_p)?.or(model.top_p),
            min_p: share("min_p", self.min_p)?.or(model.min_p),
            repetition_penalty: factor(self.repetition_penalty)?.or(model.repetition_penalty),
        })
    }
}

/// Gives the parameters in the engine's and the batcher's terms.
pub fn resolve(
    params: &SamplingParams,
    model: GenerationConfig,
    vocabulary: usize,
) -> Result<(Sampling, LogitsParams), Error> {
    let asked = GenerationConfig {
        temperature: params.temperature,
        top_k: params.top_k,
        top_p: params.top_p,
        min_p: params.min_p,
        repetition_penalty: params.repetition_penalty,
    };
    let config = asked.over(model)?;
    let sampling = Sampling {
        temperature: config.temperature.unwrap_or(1.0) as f32,
        top_k: config.top_k.and_then(|k| k.try_into().ok()).unwrap_or(0),
        top_p: config.top_p.unwrap_or(1.0) as f32,
        min_p: config.min_p.unwrap_or(0.0) as f32,
        seed: params.seed.unwrap_or_else(|| fastrand::u64(..)),
        logprobs: params
            .logprobs
            .map(|count| check_top_logprobs("logprobs", count))
            .transpose()?,
        may_end: true,
    };
    if params.logit_bias.len() > LOGIT_BIASES {
        let problem = format!("is over the limit of {LOGIT_BIASES} tokens");
        return Err(Error::invalid("logit_bias", problem));
    }
    let known = format!("for token ids below {vocabulary}");
    let bias = |(&token, &bias): (&TokenId, &f64)| {
        within("logit_bias", Some(token as usize), ..vocabulary, &known)?;
        within("logit_bias", Some(bias), -100.0..=100.0, "from -100 to 100")
            .map(|_| (token, bias as f32))
    };
    let penalty = |field, value| {
        within(field, value, -2.0..=2.0, "from -2 to 2")
            .map(|penalty| penalty.unwrap_or(0.0) as f32)
    };
    let logits = LogitsParams {
        logit_bias: (params.logit_bias.iter().map(bias)).collect::<Result<_, _>>()?,
        presence_penalty: penalty("presence_penalty", params.presence_penalty)?,
        frequency_penalty: penalty("frequency_penalty", params.frequency_penalty)?,
        repetition_penalty: config
            .repetition_penalty
            .filter(|&penalty| penalty != 1.0)
            .map(|penalty| penalty as f32),
        ..LogitsParams::default()
    };
    Ok((sampling, logits))
}
