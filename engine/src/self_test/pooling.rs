//! The operations that only encoders and poolers use.

use anyhow::Result;

use super::trace::{Noise, Values};
use crate::device::{Device, Function, LayerNorm, Lookup, Setup, Write};

pub struct Pooled<D: Device> {
    positions: D::Matrix,
    token_types: D::Matrix,
    norm: LayerNorm<D::Gains>,
    matrix: D::Matrix,
    hidden: D::Rows,
    shown: D::Rows,
    normed: D::Operand,
    activated: D::Operand,
}

impl<D: Device> Pooled<D> {
    pub fn new(d: &mut D, setup: &Setup, noise: &mut Noise) -> Result<Self> {
        let (width, tokens) = (setup.model.shape.hidden, setup.capacity.step_tokens);
        Ok(Self {
            positions: d.table(noise.matrix(setup.model.shape.context, width)?)?,
            token_types: d.table(noise.matrix(2, width)?)?,
            norm: LayerNorm {
                shift: d.gains(&noise.around(0.5, width)?)?,
                gains: d.gains(&noise.around(1.0, width)?)?,
                biases: d.gains(&noise.around(0.0, width)?)?,
            },
            matrix: d.matrix(&[noise.matrix(width, width)?])?,
            hidden: d.rows(tokens, width)?,
            shown: d.rows(tokens, width)?,
            normed: d.operand(width)?,
            activated: d.operand(width)?,
        })
    }

    /// `unchanged` is the identity, by which an operand can be read.
    pub fn run(
        &mut self,
        d: &mut D,
        [rows, prompts]: [usize; 2],
        unchanged: &D::Matrix,
        values: &mut Values,
    ) -> Result<()> {
        let Self {
            hidden,
            shown,
            normed,
            activated,
            ..
        } = self;
        d.embed(Lookup::Position, &self.positions, Write::Replace, hidden)?;
        d.embed(Lookup::TokenType, &self.token_types, Write::Add, hidden)?;
        d.layer_norm(&self.norm, hidden, normed)?;
        values.push(("positions and layer norm", d.read(hidden, rows)?));

        let weights = (&self.matrix, &self.norm.biases);
        d.activated_linear(normed, weights, Function::Gelu, activated)?;
        d.linear(activated, unchanged, Write::Replace, shown)?;
        values.push(("GELU product", d.read(shown, rows)?));

        d.pool(hidden, (shown, normed))?;
        d.activated_linear(normed, weights, Function::Tanh, activated)?;
        d.linear(activated, unchanged, Write::Add, shown)?;
        values.push(("pooling", d.read(shown, prompts)?));
        Ok(())
    }
}
