//! From a prompt's last hidden rows to its embedding, or to a reranker's score.

use anyhow::Result;

use crate::checkpoint::{Checkpoint, listed};
use crate::device::{Device, Function, Setup, Write};
use crate::model::Model;

pub struct Pooler<D: Device> {
    pooled: D::Rows,
    operand: D::Operand,
    classifier: Option<Classifier<D>>,
}

/// Two products, with a tanh between them.
struct Classifier<D: Device> {
    dense: D::Matrix,
    dense_bias: D::Gains,
    inner: D::Operand,
    out: D::Matrix,
    out_bias: f32,
    scores: D::Rows,
}

impl<D: Device> Pooler<D> {
    pub fn load(device: &mut D, checkpoint: &Checkpoint, setup: &Setup) -> Result<Self> {
        let (hidden, sequences) = (setup.model.shape.hidden, setup.capacity.step_sequences);
        let saved = checkpoint.outer();
        let classifier = setup.model.has_classifier().then(|| {
            anyhow::Ok(Classifier {
                dense: device.table(saved.matrix("classifier.dense")?)?,
                dense_bias: device.gains(&listed(saved.vector("classifier.dense.bias")?)?)?,
                inner: device.operand(hidden)?,
                out: device.table(saved.matrix("classifier.out_proj")?)?,
                out_bias: listed(saved.vector("classifier.out_proj.bias")?)?
                    .get(0)?
                    .to_scalar()?,
                scores: device.rows(sequences, 1)?,
            })
        });
        Ok(Self {
            classifier: classifier.transpose()?,
            pooled: device.rows(sequences, hidden)?,
            operand: device.operand(hidden)?,
        })
    }

    /// The step must end at least one prompt.
    pub fn forward(&mut self, device: &mut D, hidden: &D::Rows) -> Result<()> {
        device.pool(hidden, (&mut self.pooled, &mut self.operand))?;
        if let Some(c) = &mut self.classifier {
            device.activated_linear(
                &self.operand,
                (&c.dense, &c.dense_bias),
                Function::Tanh,
                &mut c.inner,
            )?;
            device.linear(&c.inner, &c.out, Write::Replace, &mut c.scores)?;
        }
        Ok(())
    }

    /// The vectors of the last step's `count` prompts, one after another.
    pub fn read(&self, device: &mut D, model: &Model, count: usize) -> Result<Vec<f32>> {
        let Some(classifier) = &self.classifier else {
            let mut vectors = device.read(&self.pooled, count)?;
            if model.normalises {
                vectors
                    .chunks_mut(model.shape.hidden)
                    .for_each(brim_step::normalise);
            }
            return Ok(vectors);
        };
        let logits = device.read(&classifier.scores, count)?.into_iter();
        let score = |logit: f32| match model.normalises {
            true => (1.0 + (-logit).exp()).recip(),
            false => logit,
        };
        Ok(logits
            .map(|logit| score(logit + classifier.out_bias))
            .collect())
    }
}
