//! The `config.json` of BERT, and of RoBERTa and XLM-RoBERTa, which differ from it only in their first position.

use anyhow::{Result, ensure};
use brim_step::{ModelShape, Pooling, PoolingMethod};
use serde::Deserialize;
use serde_json::Value;

use super::limits::{check_epsilon, check_shape, check_token_types};
use crate::model::{Encoder, Model};

pub const MODEL_TYPES: [&str; 3] = ["bert", "roberta", "xlm-roberta"];
/// How the name of an architecture that brim serves may end. The last is a reranker.
const HEADS: [&str; 4] = ["Model", "ForMaskedLM", "ForPreTraining", CLASSIFIER];
const CLASSIFIER: &str = "ForSequenceClassification";

#[derive(Deserialize)]
pub struct Settings {
    model_type: String,
    architectures: Option<Vec<String>>,
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    vocab_size: usize,
    max_position_embeddings: usize,
    type_vocab_size: Option<usize>,
    pad_token_id: Option<u16>,
    layer_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    position_embedding_type: Option<String>,
    is_decoder: Option<bool>,
    id2label: Option<serde_json::Map<String, Value>>,
}

impl Settings {
    pub fn model(&self) -> Result<Model> {
        let architecture = self.architectures.iter().flatten().next();
        let architecture = architecture.map_or(HEADS[0], String::as_str);
        let has_classifier = architecture.ends_with(CLASSIFIER);
        self.check_supported(architecture, has_classifier)?;
        let encoder = Encoder {
            positions: self.max_position_embeddings,
            first_position: match &*self.model_type {
                "bert" => 0,
                _ => usize::from(self.pad_token_id.unwrap_or(1)) + 1,
            },
            token_types: check_token_types(self.type_vocab_size.unwrap_or(2))?,
        };
        let heads = self.num_attention_heads;
        let shape = ModelShape {
            layers: self.num_hidden_layers,
            hidden: self.hidden_size,
            intermediate: self.intermediate_size,
            heads,
            kv_heads: heads,
            head_size: self.hidden_size / heads.max(1),
            vocabulary: self.vocab_size,
            context: encoder.positions.saturating_sub(encoder.first_position),
            weight_bytes: 4,
            pooling: Some(Pooling {
                method: if has_classifier {
                    PoolingMethod::Cls
                } else {
                    PoolingMethod::Mean
                },
                is_bidirectional: true,
                has_classifier,
            }),
            ..ModelShape::UNKNOWN
        };
        check_shape(&shape)?;
        let mut model = Model::plain(shape);
        model.encoder = Some(encoder);
        model.norm_epsilon = check_epsilon("layer_norm_eps", self.layer_norm_eps.unwrap_or(1e-12))?;
        for (_, attention) in model.attentions_mut() {
            (attention.has_bias, attention.has_output_bias) = (true, true);
            attention.rotary.dimensions = 0;
        }
        Ok(model)
    }

    fn check_supported(&self, architecture: &str, has_classifier: bool) -> Result<()> {
        ensure!(
            HEADS.iter().any(|head| architecture.ends_with(head)),
            "its architecture is {architecture}; of an encoder, brim supports the base model and {CLASSIFIER}"
        );
        for (key, value, supported) in [
            ("hidden_act", &self.hidden_act, "gelu"),
            (
                "position_embedding_type",
                &self.position_embedding_type,
                "absolute",
            ),
        ] {
            let value = value.as_deref().unwrap_or(supported);
            ensure!(
                value == supported,
                "{key} is {value}; for an encoder, brim supports {supported}"
            );
        }
        ensure!(
            self.is_decoder != Some(true),
            "is_decoder is set, which brim does not support"
        );
        let labels = self.id2label.as_ref().map_or(2, |labels| labels.len());
        ensure!(
            !has_classifier || labels == 1,
            "its classifier has {labels} labels; brim supports rerankers, which have 1"
        );
        Ok(())
    }
}
