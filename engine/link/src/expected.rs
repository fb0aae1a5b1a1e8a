//! What a proxy asks of an engine that someone else started, perhaps on another model.

use std::time::Duration;

use anyhow::{Result, ensure};
use brim_hub::{Hub, Weights};
use brim_step::{Engine, ModelShape, Precision, TokenId};

use crate::{Remote, Source, token};

pub struct Expected {
    pub weights: Weights,
    pub shape: ModelShape,
    pub end_tokens: Vec<TokenId>,
    /// `None` takes any.
    pub precision: Option<Precision>,
}

impl Expected {
    pub async fn connect(self, url: String, step_timeout: Duration) -> Result<Remote> {
        let token = token()?;
        let mut engine = Remote::open(Source::Url { url, token }, step_timeout)?;
        let (handshake, theirs, mut ours) = (engine.handshake(), engine.weights(), self.weights);
        ensure!(
            handshake.shape.has_dimensions_of(&self.shape),
            "the engine has another model than {ours}, namely {theirs}; give both the same --model"
        );

        // A proxy downloads no weights.
        if ours.sha256.is_none() && ours.matches(theirs) != Some(true) {
            match Hub::from_environment()?.published_sha256(&ours).await {
                Ok(sha256) => ours.sha256 = Some(sha256),
                Err(error) => tracing::warn!(
                    "can't check the hash of the engine's weights, {theirs}: {error:#}"
                ),
            }
        }
        ensure!(
            ours.matches(theirs) != Some(false),
            "the engine has the weights of {theirs}, and this server is for those of {ours}; give both the same --model and --revision"
        );
        ensure!(
            (self.precision).is_none_or(|asked| asked == handshake.device.execution.precision),
            "the engine has another precision; give --precision to `brim engine`"
        );
        engine.add_end_tokens(self.end_tokens);
        Ok(engine)
    }
}
