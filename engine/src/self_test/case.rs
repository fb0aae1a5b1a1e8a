//! A small model, and ragged steps over it.

use brim_step::{
    Adjustment, BLOCK_TOKENS, BlockId, Capacity, ModelShape, Precision, Sampling, Save, StateId,
    Step,
};
use candle_core::DType;
use fastrand::Rng;

use crate::checkpoint::MAX_RECURRENT_SIZE;
use crate::device::Setup;
use crate::model::{Activation, DeltaNet, Experts, HeadNorms, Keys, Mixer, Model};
use crate::weights::Scheme;

#[derive(Clone, Debug)]
pub struct Case {
    pub shape: ModelShape,
    pub dtype: DType,
    pub precision: Precision,
    pub deterministic: bool,
    /// Whether it also has what models beyond Llama need.
    pub is_mixed: bool,
    /// If the matrices of queries, keys and values come in blocks, as from a quantised file.
    pub scheme: Option<Scheme>,
    /// For each step, how many tokens each sequence adds.
    pub steps: Vec<Vec<usize>>,
    pub seed: u64,
}

impl Case {
    /// Prompts that end inside, at and past a block's edge, then decodes beside a prompt's next
    /// chunk, then decodes alone.
    pub fn with_heads(heads: usize, kv_heads: usize, head_size: usize) -> Self {
        Self::new(
            heads,
            kv_heads,
            head_size,
            vec![vec![37, 16, 1, 70], vec![1, 1, 19, 1], vec![1, 1, 1, 0]],
        )
    }

    pub fn new(heads: usize, kv_heads: usize, head_size: usize, steps: Vec<Vec<usize>>) -> Self {
        Self {
            shape: ModelShape {
                layers: 2,
                hidden: 80,
                intermediate: 112,
                heads,
                kv_heads,
                head_size,
                vocabulary: 203,
                context: 4096,
                weight_bytes: 2,
                ..ModelShape::UNKNOWN
            },
            dtype: DType::BF16,
            precision: Precision::Exact,
            deterministic: false,
            is_mixed: false,
            scheme: None,
            steps,
            seed: 1,
        }
    }

    pub fn plan(&self) -> (Setup, Vec<Step>) {
        let mut random = Rng::with_seed(self.seed);
        let sequences = self.steps[0].len();
        let length = |sequence: usize| self.steps.iter().map(|step| step[sequence]).sum::<usize>();
        let table_len = (0..sequences)
            .map(length)
            .max()
            .unwrap_or(0)
            .div_ceil(BLOCK_TOKENS);
        let mut blocks: Vec<BlockId> = (0..(sequences * table_len) as BlockId).collect();
        random.shuffle(&mut blocks);

        let (model, mut starts) = (self.model(), vec![0; sequences]);
        let pools = self.shape.pooling.is_some();
        // The later steps go on with the first one's prompts.
        let mut steps = vec![Step::default(); if pools { 1 } else { self.steps.len() }];
        for (step, counts) in steps.iter_mut().zip(&self.steps) {
            for (((&count, start), table), state) in counts
                .iter()
                .zip(&mut starts)
                .zip(blocks.chunks(table_len))
                .zip((0 as StateId..).step_by(2))
            {
                if count > 0 {
                    let vocabulary = self.shape.vocabulary as u32;
                    let tokens: Vec<_> = (0..count).map(|_| random.u32(..vocabulary)).collect();
                    let sampling = (count == 1 || pools || random.bool())
                        .then(|| random_sampling(&mut random));
                    step.push(*start, &tokens, table, sampling);
                    step.set_own_caches(&self.shape, state);
                    step.set_second_text(pools.then_some(count / 3));
                    if self.is_mixed {
                        // The chunk passes through the sequence's other state on its way.
                        let saves = [(count / 2, state + 1), (count, state)]
                            .map(|(rows, state)| Save { rows, state });
                        step.set_states(state, saves.into_iter().filter(|save| save.rows > 0));
                    }
                    steer_at_random(step, &self.shape, &mut random);
                    *start += count;
                }
            }
        }
        let setup = Setup {
            model,
            capacity: Capacity {
                kv_blocks: blocks.len(),
                window_blocks: blocks.len(),
                states: 2 * sequences,
                step_tokens: steps
                    .iter()
                    .map(|step| step.tokens.len())
                    .max()
                    .unwrap_or(0),
                step_sequences: sequences,
            },
            precision: self.precision,
            kv_cache_int8: self.shape.kv_int8,
            deterministic: self.deterministic,
            graphs: false,
        };
        (setup, steps)
    }

    /// Its last layer has the attention. A mixed model's first is recurrent, and has experts.
    fn model(&self) -> Model {
        let (mut model, is_odd) = (Model::plain(self.shape), self.seed % 2 == 1);
        model.tied_embeddings = true;
        model.end_tokens = (0..self.shape.vocabulary as u32).step_by(3).collect();
        for (_, attention) in model.attentions_mut() {
            attention.norms = HeadNorms::QueriesAndKeys;
            if self.is_mixed {
                attention.keys = if is_odd { Keys::Own } else { Keys::AlsoValues };
                (attention.norms, attention.scale) = (HeadNorms::All, 0.8);
                attention.rotary.dimensions = attention.head_size / 2 + 2;
                (attention.rotary.amplitude, attention.rotary.query_growth) = (0.9, (0.1, 20));
            }
        }
        if self.is_mixed {
            let size = self.shape.head_size.min(MAX_RECURRENT_SIZE);
            model.layers[0].mixer = Mixer::DeltaNet(DeltaNet {
                key_heads: 2,
                value_heads: 4,
                key_size: size,
                value_size: size.min(if is_odd { 32 } else { 48 }),
                is_tiled: !is_odd,
            });
            model.layers[0].experts = Some(Experts {
                is_renormalised: is_odd,
                ..Experts::plain(16, 3, 48)
            });
            model.activation = Activation {
                limit: 3.0,
                offset: 0.5,
                ..Activation::GELU
            };
        }
        model.measured()
    }
}

fn random_sampling(random: &mut Rng) -> Sampling {
    Sampling {
        temperature: [0.0, 1e-4, 0.7, 1.0, 2.0][random.usize(..5)],
        top_k: [0, 0, 1, 5, 40, 100_000][random.usize(..6)],
        top_p: [1.0, 1.0, 0.9, 0.5, 1e-9][random.usize(..5)],
        min_p: [0.0, 0.0, 0.05, 1.0][random.usize(..4)],
        seed: random.u64(..),
        logprobs: [None, Some(0), Some(5), Some(20)][random.usize(..4)],
        may_end: random.bool(),
    }
}

fn steer_at_random(step: &mut Step, shape: &ModelShape, random: &mut Rng) {
    let tokens = (0..shape.vocabulary as u32).step_by(random.usize(2..400));
    let adjust = |token| Adjustment {
        token,
        damping: 0.5 + random.f32(),
        shift: 6.0 * (random.f32() - 0.5),
    };
    let adjustments: Vec<_> = tokens.skip(1).map(adjust).collect();
    let mask: Vec<_> = (0..shape.mask_words() * random.usize(..2))
        .map(|_| random.u32(..))
        .collect();
    match random.u8(..8) {
        0 => step.score(1, Some(random.u32(..shape.vocabulary as u32))),
        1..4 => step.steer(&adjustments, &mask),
        _ => {}
    }
}
