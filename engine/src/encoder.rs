//! BERT's forward pass, written once for every device.

use anyhow::{Context, Result};
use candle_core::Tensor;

use crate::checkpoint::{Checkpoint, Saved, listed};
use crate::decoder::Attention;
use crate::device::{Device, Function, LayerNorm, Lookup, Setup, Write};
use crate::model;

pub struct Encoder<D: Device> {
    tables: [(Lookup, Write, D::Matrix); 3],
    norm: LayerNorm<D::Gains>,
    layers: Vec<Layer<D>>,
    /// The residual stream. It ends as the output.
    pub hidden: D::Rows,
    normed: D::Operand,
    qkv: D::Rows,
    attended: D::Operand,
    inner: D::Operand,
}

struct Layer<D: Device> {
    attention: Attention<D>,
    attention_out: Branch<D>,
    up: D::Matrix,
    up_bias: D::Gains,
    down: Branch<D>,
}

/// A product that is added to the residual stream, and the norm of that sum.
struct Branch<D: Device>(D::Matrix, LayerNorm<D::Gains>);

impl<D: Device> Encoder<D> {
    pub fn load(device: &mut D, checkpoint: &Checkpoint, setup: &Setup) -> Result<Self> {
        let (model, saved) = (&setup.model, checkpoint.outer());
        let (shape, tokens) = (model.shape, setup.capacity.step_tokens);
        let sizes = model.encoder.context("the model is no encoder")?;
        let positions = (saved.matrix("model.embed_positions")?)
            .select(sizes.first_position..sizes.positions)?;
        // RoBERTa has one type for both texts of a pair.
        let types = saved
            .matrix("model.embed_token_types")?
            .select([0, 1.min(sizes.token_types - 1)])?;
        let no_shift = listed(saved.vector("model.norm.bias")?)?.zeros_like()?;
        Ok(Self {
            tables: [
                (
                    Lookup::Token,
                    Write::Replace,
                    device.table(saved.matrix("model.embed_tokens")?)?,
                ),
                (Lookup::TokenType, Write::Add, device.table(types)?),
                (Lookup::Position, Write::Add, device.table(positions)?),
            ],
            norm: layer_norm(device, &saved, "model.norm", &no_shift)?,
            layers: (model.attentions())
                .map(|(index, attention)| Layer::load(device, attention, &checkpoint.layer(index)))
                .collect::<Result<_>>()?,
            hidden: device.rows(tokens, shape.hidden)?,
            normed: device.operand(shape.hidden)?,
            qkv: device.head_rows(tokens, shape.qkv_width())?,
            attended: device.operand(shape.heads * shape.head_size)?,
            inner: device.operand(shape.intermediate)?,
        })
    }

    pub fn forward(&mut self, device: &mut D) -> Result<()> {
        let Self {
            hidden,
            normed,
            qkv,
            attended,
            inner,
            ..
        } = self;
        for (by, write, table) in &self.tables {
            device.embed(*by, table, *write, hidden)?;
        }
        device.layer_norm(&self.norm, hidden, normed)?;
        for (index, layer) in self.layers.iter().enumerate() {
            device.linear(normed, &layer.attention.qkv, Write::Replace, qkv)?;
            device.adjust_heads(index, layer.attention.bias.as_ref(), None, qkv)?;
            device.rotate_and_store(index, qkv)?;
            device.attend(index, qkv, None, attended)?;
            device.linear(attended, &layer.attention_out.0, Write::Add, hidden)?;
            device.layer_norm(&layer.attention_out.1, hidden, normed)?;

            device.activated_linear(normed, (&layer.up, &layer.up_bias), Function::Gelu, inner)?;
            device.linear(inner, &layer.down.0, Write::Add, hidden)?;
            device.layer_norm(&layer.down.1, hidden, normed)?;
        }
        Ok(())
    }
}

impl<D: Device> Layer<D> {
    fn load(device: &mut D, attention: &model::Attention, saved: &Saved) -> Result<Self> {
        let mut branch = |module: &str, norm| {
            let bias = listed(saved.vector(&format!("{module}.bias"))?)?;
            let matrix = device.matrix(&[saved.matrix(module)?])?;
            anyhow::Ok(Branch(matrix, layer_norm(device, saved, norm, &bias)?))
        };
        Ok(Self {
            attention_out: branch("self_attn.o_proj", "post_attention_layernorm")?,
            down: branch("mlp.down_proj", "post_feedforward_layernorm")?,
            attention: Attention::load(device, attention, saved)?,
            up: device.matrix(&[saved.matrix("mlp.up_proj")?])?,
            up_bias: device.gains(&listed(saved.vector("mlp.up_proj.bias")?)?)?,
        })
    }
}

fn layer_norm<D: Device>(
    device: &mut D,
    saved: &Saved,
    module: &str,
    shift: &Tensor,
) -> Result<LayerNorm<D::Gains>> {
    Ok(LayerNorm {
        shift: device.gains(shift)?,
        gains: device.gains(&listed(saved.gains(module)?)?)?,
        biases: device.gains(&listed(saved.vector(&format!("{module}.bias"))?)?)?,
    })
}
