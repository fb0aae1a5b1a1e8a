//! The forward pass, and the buffers that it works in.

use std::collections::BTreeMap;
use std::f32::consts::FRAC_1_SQRT_2;

use anyhow::{Context, Result};
use brim_step::Capacity;

use super::Decoder;
use super::weights::{
    Attention, Branch, DeltaNet, Experts, Layer, LayerEmbeddings, Mixer, Mlp, Weights,
};
use crate::device::{Device, Gate, Lookup, Select, Write};
use crate::model::{self, Model};

/// A buffer for each width that some layer needs.
struct ByWidth<T>(BTreeMap<usize, T>);

impl<T> ByWidth<T> {
    fn new(
        widths: impl IntoIterator<Item = usize>,
        mut make: impl FnMut(usize) -> Result<T>,
    ) -> Result<Self> {
        let mut widths = Vec::from_iter(widths);
        widths.sort_unstable();
        widths.dedup();
        let made = widths.into_iter().map(|width| Ok((width, make(width)?)));
        made.collect::<Result<_>>().map(Self)
    }

    fn get(&mut self, width: usize) -> Result<&mut T> {
        self.0
            .get_mut(&width)
            .context("a layer needs a buffer that was not made")
    }
}

pub struct Buffers<D: Device> {
    /// The residual stream.
    hidden: D::Rows,
    normed: D::Operand,
    /// A branch's output, on its way through a post norm.
    branches: [D::Rows; 2],
    qkv: ByWidth<D::Rows>,
    /// A recurrent layer's inputs, or the product that the layers' embeddings take.
    projected: ByWidth<D::Rows>,
    /// Gates, a router's scores and the like.
    controls: ByWidth<D::Rows>,
    /// The input to a branch's last product.
    inner: ByWidth<D::Operand>,
    layer_embeddings: ByWidth<D::Rows>,
    /// The sampled rows' logits. In a model that pools, every row after the final norm.
    output: D::Rows,
}

impl<D: Device> Buffers<D> {
    pub fn new(device: &mut D, model: &Model, capacity: Capacity) -> Result<Self> {
        let (hidden, tokens) = (model.shape.hidden, capacity.step_tokens);
        let embeddings = model
            .layer_embedding
            .map(|_| model.layer_embeddings_width());
        let (mut qkv, mut projected) = (Vec::new(), Vec::from_iter(embeddings));
        let [mut controls, mut inner] = [(); 2].map(|()| Vec::from_iter(model.layer_embedding));
        for layer in &model.layers {
            match &layer.mixer {
                model::Mixer::Attention(attention) => {
                    qkv.push(attention.qkv_width());
                    controls.extend(attention.has_gate.then(|| attention.width()));
                    inner.push(attention.width());
                }
                model::Mixer::DeltaNet(net) => {
                    projected.push(net.channels() + net.width());
                    controls.push(2 * net.value_heads);
                    inner.push(net.width());
                }
                model::Mixer::Latent(_) => {}
            }
            inner.extend(layer.mlp.map(|mlp| mlp.inner));
            controls.extend(layer.mlp.filter(|mlp| mlp.has_gate).map(|_| 1));
            controls.extend(layer.experts.map(|experts| experts.count));
        }
        let branch_rows = if model.has_post_norms { tokens } else { 0 };
        Ok(Self {
            hidden: device.rows(tokens, hidden)?,
            normed: device.operand(hidden)?,
            branches: [
                device.rows(branch_rows, hidden)?,
                device.rows(branch_rows, hidden)?,
            ],
            qkv: ByWidth::new(qkv, |width| device.head_rows(tokens, width))?,
            projected: ByWidth::new(projected, |width| device.rows(tokens, width))?,
            controls: ByWidth::new(controls, |width| device.rows(tokens, width))?,
            inner: ByWidth::new(inner, |width| device.operand(width))?,
            layer_embeddings: ByWidth::new(embeddings, |width| device.rows(tokens, width))?,
            output: match model.shape.pooling {
                Some(_) => device.rows(tokens, hidden)?,
                None => device.rows(capacity.step_sequences, model.shape.vocabulary)?,
            },
        })
    }
}

impl<D: Device> Decoder<D> {
    /// Runs the model from the step's tokens to [`Self::output`].
    pub fn forward(&mut self, device: &mut D, model: &Model) -> Result<()> {
        let b = &mut self.buffers;
        Forward { device, model, b }.run(&self.weights)
    }

    pub fn output(&mut self) -> &mut D::Rows {
        &mut self.buffers.output
    }
}

struct Forward<'a, D: Device> {
    device: &'a mut D,
    model: &'a Model,
    b: &'a mut Buffers<D>,
}

impl<D: Device> Forward<'_, D> {
    fn run(&mut self, weights: &Weights<D>) -> Result<()> {
        self.device.embed(
            Lookup::Token,
            &weights.embedding,
            Write::Replace,
            &mut self.b.hidden,
        )?;
        self.scale(self.model.embedding_scale)?;
        if let Some(embeddings) = &weights.layer_embeddings {
            self.embed_for_layers(embeddings)?;
        }
        for (index, layer) in weights.layers.iter().enumerate() {
            self.norm(&layer.mixer_norm)?;
            let width = match &layer.mixer {
                Mixer::Attention(attention) => self.attend(index, attention)?,
                Mixer::DeltaNet(net) => self.recur(index, net)?,
            };
            self.add_branch(width, &layer.mixer_out)?;
            self.feed_forward(layer)?;
            if let Some((gate, branch)) = &layer.embedding {
                let width = self.gate_embedding(index, gate)?;
                self.add_branch(width, branch)?;
            }
            self.scale(layer.scale.unwrap_or(1.0))?;
        }
        let Self { device, model, b } = self;
        if model.shape.pooling.is_some() {
            let gains = (&weights.final_norm, model.shape.hidden);
            return device.norm_rows(&b.hidden, gains, Write::Replace, &mut b.output);
        }
        device.norm(
            Select::Sampled,
            &b.hidden,
            &weights.final_norm,
            &mut b.normed,
        )?;
        let head = weights.head.as_ref().unwrap_or(&weights.embedding);
        device.linear(&b.normed, head, Write::Replace, &mut b.output)?;
        model
            .logit_cap
            .map_or(Ok(()), |cap| device.cap(cap, &mut b.output))
    }

    fn norm(&mut self, gains: &D::Gains) -> Result<()> {
        self.device
            .norm(Select::All, &self.b.hidden, gains, &mut self.b.normed)
    }

    fn scale(&mut self, scale: f32) -> Result<()> {
        if scale == 1.0 {
            return Ok(());
        }
        self.device.scale_and_bias(scale, None, &mut self.b.hidden)
    }

    /// Gives the width of its output, which is in `inner`. So do the next two.
    fn attend(&mut self, layer: usize, weights: &Attention<D>) -> Result<usize> {
        let Self { device, model, b } = self;
        let width = model.attention(layer).width();
        let (qkv, output) = (
            b.qkv.get(model.attention(layer).qkv_width())?,
            b.inner.get(width)?,
        );
        device.linear(&b.normed, &weights.qkv, Write::Replace, qkv)?;
        if weights.bias.is_some() || weights.norms.is_some() {
            device.adjust_heads(layer, weights.bias.as_ref(), weights.norms.as_ref(), qkv)?;
        }
        device.rotate_and_store(layer, qkv)?;
        device.attend(layer, qkv, weights.sinks.as_ref(), output)?;
        if let Some(gate) = &weights.gate {
            let gates = b.controls.get(width)?;
            device.linear(&b.normed, gate, Write::Replace, gates)?;
            device.gate(Gate::Sigmoid, gates, output)?;
        }
        Ok(width)
    }

    fn recur(&mut self, layer: usize, weights: &DeltaNet<D>) -> Result<usize> {
        let (Self { device, b, .. }, net) = (self, weights.sizes);
        let projected = b.projected.get(net.channels() + net.width())?;
        let controls = b.controls.get(2 * net.value_heads)?;
        device.linear(&b.normed, &weights.projection, Write::Replace, projected)?;
        device.linear(&b.normed, &weights.controls, Write::Replace, controls)?;
        device.recur(
            layer,
            &weights.recurrence,
            (projected, controls),
            b.inner.get(net.width())?,
        )?;
        Ok(net.width())
    }

    fn gate_embedding(&mut self, layer: usize, gate: &D::Matrix) -> Result<usize> {
        let Self { device, model, b } = self;
        let width = model.layer_embedding.unwrap_or(0);
        let (gates, output) = (b.controls.get(width)?, b.inner.get(width)?);
        device.take(&b.hidden, 0..model.shape.hidden, &mut b.normed)?;
        device.linear(&b.normed, gate, Write::Replace, gates)?;
        let all = b.layer_embeddings.get(model.layer_embeddings_width())?;
        device.take(all, layer * width..(layer + 1) * width, output)?;
        device.gate(Gate::Activation, gates, output)?;
        Ok(width)
    }

    fn embed_for_layers(&mut self, weights: &LayerEmbeddings<D>) -> Result<()> {
        let Self { device, model, b } = self;
        let (each, all) = (
            model.layer_embedding.unwrap_or(0),
            model.layer_embeddings_width(),
        );
        let (projected, sum) = (b.projected.get(all)?, b.layer_embeddings.get(all)?);
        device.take(&b.hidden, 0..model.shape.hidden, &mut b.normed)?;
        device.linear(&b.normed, &weights.projection, Write::Replace, projected)?;
        device.scale_and_bias((model.shape.hidden as f32).sqrt().recip(), None, projected)?;
        device.embed(Lookup::Token, &weights.table, Write::Replace, sum)?;
        device.scale_and_bias((each as f32).sqrt(), None, sum)?;
        device.norm_rows(projected, (&weights.norm, each), Write::Add, sum)?;
        device.scale_and_bias(FRAC_1_SQRT_2, None, sum)
    }

    fn add_branch(&mut self, width: usize, branch: &Branch<D>) -> Result<()> {
        let Self { device, b, .. } = self;
        let (write, output) = match branch.post_norm {
            Some(_) => (Write::Replace, &mut b.branches[0]),
            None => (Write::Add, &mut b.hidden),
        };
        device.linear(b.inner.get(width)?, &branch.matrix, write, output)?;
        if let Some(bias) = &branch.bias {
            device.scale_and_bias(1.0, Some(bias), output)?;
        }
        branch
            .post_norm
            .iter()
            .try_for_each(|gains| self.add_normed(0, gains))
    }

    fn add_normed(&mut self, branch: usize, gains: &D::Gains) -> Result<()> {
        let Self { device, model, b } = self;
        device.norm_rows(
            &b.branches[branch],
            (gains, model.shape.hidden),
            Write::Add,
            &mut b.hidden,
        )
    }

    fn feed_forward(&mut self, layer: &Layer<D>) -> Result<()> {
        let (post_norm, width) = (&layer.feed_forward_post_norm, self.model.shape.hidden);
        self.norm(&layer.feed_forward_norm)?;
        if let Some(mlp) = &layer.mlp {
            self.mlp(mlp, post_norm.is_some())?;
        }
        let mut branch = 0;
        if let Some(experts) = &layer.experts {
            if let Some(norms) = &experts.own_norms {
                let [own, sum] = &mut self.b.branches;
                self.device
                    .norm_rows(own, (&norms.after_mlp, width), Write::Replace, sum)?;
            }
            self.experts(experts)?;
            if let Some(norms) = &experts.own_norms {
                let [own, sum] = &mut self.b.branches;
                self.device
                    .norm_rows(own, (&norms.after, width), Write::Add, sum)?;
                branch = 1;
            }
        }
        post_norm
            .iter()
            .try_for_each(|gains| self.add_normed(branch, gains))
    }

    fn mlp(&mut self, mlp: &Mlp<D>, has_post_norm: bool) -> Result<()> {
        let Self { device, b, .. } = self;
        let inner = b.inner.get(mlp.inner)?;
        device.gated_linear(&b.normed, &mlp.gate_up, inner)?;
        if let Some(gate) = &mlp.gate {
            let gates = b.controls.get(1)?;
            device.linear(&b.normed, gate, Write::Replace, gates)?;
            device.gate(Gate::Sigmoid, gates, inner)?;
        }
        match has_post_norm {
            true => device.linear(inner, &mlp.down, Write::Replace, &mut b.branches[0]),
            false => device.linear(inner, &mlp.down, Write::Add, &mut b.hidden),
        }
    }

    fn experts(&mut self, weights: &Experts<D>) -> Result<()> {
        let Self { device, b, .. } = self;
        let (scores, norms) = (b.controls.get(weights.count)?, weights.own_norms.as_ref());
        if let Some(norms) = norms {
            device.norm(Select::All, &b.hidden, &norms.router, &mut b.normed)?;
        }
        device.linear(&b.normed, &weights.router, Write::Replace, scores)?;
        if let Some(bias) = &weights.router_bias {
            device.scale_and_bias(1.0, Some(bias), scores)?;
        }
        let Some(norms) = norms else {
            return device.mix_experts(
                &b.normed,
                scores,
                &weights.experts,
                Write::Add,
                &mut b.hidden,
            );
        };
        device.norm(Select::All, &b.hidden, &norms.before, &mut b.normed)?;
        device.mix_experts(
            &b.normed,
            scores,
            &weights.experts,
            Write::Replace,
            &mut b.branches[0],
        )
    }
}
