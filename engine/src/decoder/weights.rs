//! A model's weights on a device. What a model lacks is `None`.

use anyhow::{Result, bail};
use brim_step::Precision;
use candle_core::{DType, Tensor};

use crate::checkpoint::{Checkpoint, Saved, listed};
use crate::device::{Device, Recurrence};
use crate::model::{self, Model};
use crate::weights::Weights::Dense;
use crate::weights::as_head;

pub struct Weights<D: Device> {
    pub embedding: D::Matrix,
    /// `None` where the embedding serves as the output head, and in a model that pools.
    pub head: Option<D::Matrix>,
    pub layer_embeddings: Option<LayerEmbeddings<D>>,
    pub layers: Vec<Layer<D>>,
    pub final_norm: D::Gains,
}

/// Each layer's is the sum of a table's and of a normed product of the token's main embedding.
pub struct LayerEmbeddings<D: Device> {
    pub table: D::Matrix,
    pub projection: D::Matrix,
    pub norm: D::Gains,
}

pub struct Layer<D: Device> {
    pub mixer_norm: D::Gains,
    pub mixer: Mixer<D>,
    pub mixer_out: Branch<D>,
    pub feed_forward_norm: D::Gains,
    pub mlp: Option<Mlp<D>>,
    pub experts: Option<Experts<D>>,
    pub feed_forward_post_norm: Option<D::Gains>,
    /// The gate on the layer's own embedding, and that embedding's way to the residual stream.
    pub embedding: Option<(D::Matrix, Branch<D>)>,
    pub scale: Option<f32>,
}

/// A product that is added to the residual stream.
pub struct Branch<D: Device> {
    pub matrix: D::Matrix,
    pub bias: Option<D::Gains>,
    pub post_norm: Option<D::Gains>,
}

pub enum Mixer<D: Device> {
    Attention(Attention<D>),
    DeltaNet(DeltaNet<D>),
}

pub struct Attention<D: Device> {
    pub qkv: D::Matrix,
    pub gate: Option<D::Matrix>,
    pub bias: Option<D::Gains>,
    pub norms: Option<D::Gains>,
    pub sinks: Option<D::Gains>,
}

pub struct DeltaNet<D: Device> {
    pub sizes: model::DeltaNet,
    pub projection: D::Matrix,
    pub controls: D::Matrix,
    pub recurrence: Recurrence<D::Gains>,
}

pub struct Mlp<D: Device> {
    pub inner: usize,
    pub gate_up: D::Matrix,
    pub down: D::Matrix,
    pub gate: Option<D::Matrix>,
}

pub struct Experts<D: Device> {
    pub count: usize,
    pub router: D::Matrix,
    pub router_bias: Option<D::Gains>,
    pub experts: D::Experts,
    pub own_norms: Option<ExpertNorms<D>>,
}

pub struct ExpertNorms<D: Device> {
    pub router: D::Gains,
    pub before: D::Gains,
    pub after: D::Gains,
    pub after_mlp: D::Gains,
}

fn optional<D: Device>(device: &mut D, tensor: Option<Tensor>) -> Result<Option<D::Gains>> {
    tensor.map(|tensor| device.gains(&tensor)).transpose()
}

fn norm<D: Device>(device: &mut D, saved: &Saved, module: &str) -> Result<D::Gains> {
    device.gains(&listed(saved.gains(module)?)?)
}

impl<D: Device> Weights<D> {
    pub fn load(device: &mut D, checkpoint: &Checkpoint, precision: Precision) -> Result<Self> {
        let (model, saved) = (&checkpoint.model, checkpoint.outer());
        // The largest tensors go first, while there is the most room for their unpacked copies.
        let layer_embeddings = model.layer_embedding.map(|_| {
            anyhow::Ok(LayerEmbeddings {
                table: device.table(saved.matrix("model.embed_tokens_per_layer")?)?,
                projection: device.matrix(&[saved.matrix("model.per_layer_model_projection")?])?,
                norm: norm(device, &saved, "model.per_layer_projection_norm")?,
            })
        });
        let layer_embeddings = layer_embeddings.transpose()?;
        let embedding = saved.matrix("model.embed_tokens")?;
        let is_shared = model.shares_table(embedding.scheme().is_some(), precision);
        let embedding = device.table(embedding)?;
        let head = match model.tied_embeddings {
            _ if is_shared || model.shape.pooling.is_some() => None,
            true => Some(saved.matrix("model.embed_tokens")?),
            false => Some(saved.matrix("lm_head")?),
        };
        let head = head
            .map(|head| device.matrix(&[as_head(head, precision)?]))
            .transpose()?;
        let final_norm = (listed(saved.gains("model.norm")?)? * f64::from(model.logit_scale))?;
        Ok(Self {
            embedding,
            head,
            layer_embeddings,
            layers: (model.layers.iter().enumerate())
                .map(|(index, layer)| Layer::load(device, model, layer, &checkpoint.layer(index)))
                .collect::<Result<_>>()?,
            final_norm: device.gains(&final_norm)?,
        })
    }
}

impl<D: Device> Layer<D> {
    fn load(device: &mut D, model: &Model, layer: &model::Layer, saved: &Saved) -> Result<Self> {
        // Where there are no post norms, this name is for the norm before the feed-forward.
        let after_mixer = saved.gains("post_attention_layernorm")?;
        let (post_norm, feed_forward_norm) = match model.has_post_norms {
            true => (after_mixer, saved.gains("pre_feedforward_layernorm")?),
            false => (None, after_mixer),
        };
        let (mixer, out) = match &layer.mixer {
            model::Mixer::Attention(attention) => (
                Mixer::Attention(Attention::load(device, attention, saved)?),
                "self_attn.o_proj",
            ),
            model::Mixer::DeltaNet(sizes) => (
                Mixer::DeltaNet(DeltaNet::load(device, *sizes, saved)?),
                "linear_attn.out_proj",
            ),
            model::Mixer::Latent(_) => bail!("brim does not run latent attention"),
        };
        Ok(Self {
            mixer_norm: norm(device, saved, "input_layernorm")?,
            mixer,
            mixer_out: Branch::load(device, saved, out, post_norm)?,
            feed_forward_norm: device.gains(&listed(feed_forward_norm)?)?,
            mlp: layer
                .mlp
                .map(|mlp| Mlp::load(device, mlp, saved))
                .transpose()?,
            experts: layer
                .experts
                .map(|experts| Experts::load(device, &experts, saved))
                .transpose()?,
            feed_forward_post_norm: optional(device, saved.gains("post_feedforward_layernorm")?)?,
            embedding: match saved.gains("post_per_layer_input_norm")? {
                None => None,
                post_norm => Some((
                    device.matrix(&[saved.matrix("per_layer_input_gate")?])?,
                    Branch::load(device, saved, "per_layer_projection", post_norm)?,
                )),
            },
            scale: (saved
                .vector("layer_scalar")?
                .map(|scale| scale.get(0)?.to_scalar()))
            .transpose()?,
        })
    }
}

impl<D: Device> Branch<D> {
    fn load(
        device: &mut D,
        saved: &Saved,
        module: &str,
        post_norm: Option<Tensor>,
    ) -> Result<Self> {
        Ok(Self {
            matrix: device.matrix(&[saved.matrix(module)?])?,
            bias: optional(device, saved.vector(&format!("{module}.bias"))?)?,
            post_norm: optional(device, post_norm)?,
        })
    }
}

impl<D: Device> Attention<D> {
    pub fn load(device: &mut D, attention: &model::Attention, saved: &Saved) -> Result<Self> {
        const QKV: [&str; 3] = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];
        let (mut qkv, mut gate, size) = (saved.matrices(&QKV)?, None, attention.head_size);
        if attention.has_gate {
            let side =
                |side: usize| (0..attention.width()).map(move |at| at + (at / size + side) * size);
            gate = Some(device.matrix(&[qkv[0].select(side(1))?])?);
            qkv[0] = qkv[0].select(side(0))?;
        }
        let biases = QKV
            .iter()
            .map(|module| saved.vector(&format!("{module}.bias")));
        let biases: Option<Vec<_>> = biases.collect::<Result<_>>()?;
        let (ones, keys) = (
            Tensor::ones(size, DType::F32, &candle_core::Device::Cpu)?,
            saved.gains("self_attn.k_norm")?,
        );
        let norms = (saved.gains("self_attn.q_norm")?)
            .map(|queries| Tensor::cat(&[&queries, keys.as_ref().unwrap_or(&ones), &ones], 0));
        Ok(Self {
            qkv: device.matrix(&qkv)?,
            gate,
            bias: optional(device, biases.map(|all| Tensor::cat(&all, 0)).transpose()?)?,
            norms: optional(device, norms.transpose()?)?,
            sinks: optional(device, saved.vector("self_attn.sinks")?)?,
        })
    }
}

impl<D: Device> DeltaNet<D> {
    fn load(device: &mut D, sizes: model::DeltaNet, saved: &Saved) -> Result<Self> {
        let vector = |name: &str| listed(saved.vector(&format!("linear_attn.{name}"))?);
        // They are small, and too short for a part of a matrix.
        let controls = saved.matrices(&["linear_attn.in_proj_b", "linear_attn.in_proj_a"])?;
        let controls = controls
            .iter()
            .map(|part| Ok(part.widen()?.to_dtype(DType::F32)?));
        let controls = Tensor::cat(&controls.collect::<Result<Vec<_>>>()?, 0)?;
        Ok(Self {
            sizes,
            projection: device
                .matrix(&saved.matrices(&["linear_attn.in_proj_qkv", "linear_attn.in_proj_z"])?)?,
            controls: device.table(Dense(controls))?,
            recurrence: Recurrence {
                convolution: device
                    .gains(&vector("conv1d.weight")?.squeeze(1)?.t()?.flatten_all()?)?,
                decay_rates: device.gains(&vector("A_log")?.exp()?)?,
                decay_biases: device.gains(&vector("dt_bias")?)?,
                gains: device.gains(&vector("norm.weight")?)?,
            },
        })
    }
}

impl<D: Device> Mlp<D> {
    fn load(device: &mut D, mlp: model::Mlp, saved: &Saved) -> Result<Self> {
        let mut both = saved.matrices(&["mlp.gate_proj", "mlp.up_proj"])?;
        let (up, gate) = (both.remove(1), both.remove(0));
        Ok(Self {
            inner: mlp.inner,
            gate_up: device.gated_matrix(gate, up)?,
            down: device.matrix(&[saved.matrix("mlp.down_proj")?])?,
            gate: (mlp
                .has_gate
                .then(|| device.table(saved.matrix("mlp.shared_expert_gate")?)))
            .transpose()?,
        })
    }
}

impl<D: Device> Experts<D> {
    fn load(device: &mut D, experts: &model::Experts, saved: &Saved) -> Result<Self> {
        let own_norms = saved.vector("router.scale")?.map(|scale| {
            anyhow::Ok(ExpertNorms {
                router: device.gains(&(&scale / (scale.elem_count() as f64).sqrt())?)?,
                before: norm(device, saved, "pre_feedforward_layernorm_2")?,
                after: norm(device, saved, "post_feedforward_layernorm_2")?,
                after_mlp: norm(device, saved, "post_feedforward_layernorm_1")?,
            })
        });
        Ok(Self {
            count: experts.count,
            own_norms: own_norms.transpose()?,
            router: device.table(saved.matrix("router")?)?,
            router_bias: optional(device, saved.vector("router.bias")?)?,
            experts: device.experts(saved.experts(experts)?)?,
        })
    }
}
