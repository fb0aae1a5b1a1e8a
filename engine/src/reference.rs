//! Every operation in plain loops, summed in f64: what the kernels are held to.

use std::collections::HashMap;

use anyhow::{Result, bail};
use brim_step::{BLOCK_TOKENS, BlockId, DeviceInfo, Sampled, Sampling, Scored, Step, TokenId};
use candle_core::{DType, Tensor};

use crate::checkpoint::Model;
use crate::device::{Device, Executed, Select, Setup, Write};
use crate::draw::draw;
use crate::steering::Steering;

type Table = Vec<Vec<f32>>;

pub struct Reference {
    model: Model,
    step: Step,
    rows: Vec<Row>,
    /// By layer, block and position in the block: the keys, then the values.
    kv: HashMap<(usize, BlockId, usize), Vec<f32>>,
    sampled: Vec<Option<Sampled>>,
}

struct Row {
    token: TokenId,
    position: usize,
    table: Vec<BlockId>,
    sampling: Option<Sampling>,
}

impl Row {
    fn slot(&self, layer: usize, position: usize) -> (usize, BlockId, usize) {
        (
            layer,
            self.table[position / BLOCK_TOKENS],
            position % BLOCK_TOKENS,
        )
    }
}

impl Reference {
    pub fn new(setup: &Setup) -> Self {
        Self {
            model: setup.model.clone(),
            step: Step::default(),
            rows: Vec::new(),
            kv: HashMap::new(),
            sampled: Vec::new(),
        }
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter()
        .zip(b)
        .map(|(&a, &b)| f64::from(a) * f64::from(b))
        .sum()
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let highest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|s| (s - highest).exp()).sum();
    scores.iter().map(|s| (s - highest).exp() / total).collect()
}

/// A token for each sampled row of the step.
pub fn sample_step<'a>(
    step: &Step,
    logits: impl Iterator<Item = &'a [f32]>,
    end_tokens: &[TokenId],
) -> Vec<Option<Sampled>> {
    let wanted = step
        .chunks
        .iter()
        .flat_map(|chunk| chunk.sampled().map(move |sampled| (chunk, sampled)));
    (wanted.zip(logits))
        .map(|((chunk, (row, position, sampling)), logits)| {
            let steering = Steering::new(&step.rules(chunk, row), &step.adjustments, &step.masks);
            sample(logits, (&sampling, steering), position, end_tokens)
        })
        .collect()
}

/// Chooses the token at `position` by sorting the whole vocabulary.
fn sample(
    logits: &[f32],
    (sampling, steering): (&Sampling, Steering),
    position: usize,
    end_tokens: &[TokenId],
) -> Option<Sampled> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return None;
    }
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let highest = f64::from(logits[order[0]]);
    let total: f64 = logits.iter().map(|&l| (f64::from(l) - highest).exp()).sum();
    let scored = |token: usize| Scored {
        token: token as TokenId,
        logprob: (sampling.logprobs).map_or(0.0, |_| {
            (f64::from(logits[token]) - highest - total.ln()) as f32
        }),
    };
    let mut sampled = Sampled {
        top_len: usize::from(sampling.logprobs.unwrap_or(0)).min(logits.len()),
        ..Sampled::default()
    };
    for (entry, &token) in sampled.top.iter_mut().zip(&order[..sampled.top_len]) {
        *entry = scored(token);
    }

    if let Some(token) = steering.forced {
        return Some(Sampled {
            chosen: scored(token as usize),
            ..sampled
        });
    }
    let mut logits = logits.to_vec();
    for adjustment in steering.adjustments {
        let logit = &mut logits[adjustment.token as usize];
        *logit = adjustment.shift
            + if *logit > 0.0 {
                *logit / adjustment.damping
            } else {
                *logit * adjustment.damping
            };
    }
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    order.retain(|&token| {
        steering.mask.is_empty() || steering.mask[token / 32] & (1 << (token % 32)) != 0
    });
    order.retain(|&token| sampling.may_end || !end_tokens.contains(&(token as TokenId)));
    let Some(draw) = draw(sampling, position) else {
        sampled.chosen = scored(order[0]);
        return Some(sampled);
    };
    let chances = |tokens: &[usize]| {
        let heated = |&token: &usize| f64::from(logits[token]) / f64::from(sampling.temperature);
        softmax(&tokens.iter().map(heated).collect::<Vec<_>>())
    };
    let first_past = |chances: Vec<f64>, share: f32| {
        let mut running = 0.0;
        let passes = |chance: &f64| {
            running += chance;
            running > f64::from(share)
        };
        chances.iter().position(passes).unwrap_or(chances.len() - 1)
    };
    if let Some(&last) = order.get((sampling.top_k as usize).wrapping_sub(1)) {
        order.retain(|&token| logits[token] >= logits[last]);
    }
    let last = order[first_past(chances(&order), sampling.top_p)];
    order.retain(|&token| logits[token] >= logits[last]);
    let best = logits[order[0]];
    order.retain(|&token| ((logits[token] - best) / sampling.temperature).exp() >= sampling.min_p);
    order.sort_unstable();
    sampled.chosen = scored(order[first_past(chances(&order), draw)]);
    Some(sampled)
}

impl Device for Reference {
    type Matrix = Table;
    type Gains = Vec<f32>;
    type Rows = Table;
    type Operand = Table;

    const TOLERANCE: f32 = 0.0;

    fn describe(&mut self) -> Result<DeviceInfo> {
        bail!("the reference checks kernels and can't serve")
    }

    fn table(&mut self, table: Tensor) -> Result<Table> {
        self.matrix(&[table])
    }

    fn matrix(&mut self, parts: &[Tensor]) -> Result<Table> {
        Ok(Tensor::cat(parts, 0)?.to_dtype(DType::F32)?.to_vec2()?)
    }

    fn gated_matrix(&mut self, gate: Tensor, up: Tensor) -> Result<Table> {
        self.matrix(&[gate, up])
    }

    fn gains(&mut self, weights: &Tensor) -> Result<Vec<f32>> {
        Ok(weights.to_dtype(DType::F32)?.to_vec1()?)
    }

    fn rows(&mut self, count: usize, width: usize) -> Result<Table> {
        Ok(vec![vec![0.0; width]; count])
    }

    fn operand(&mut self, _width: usize) -> Result<Table> {
        Ok(Table::new())
    }

    fn run(&mut self, step: &Step, pass: impl FnOnce(&mut Self) -> Result<()>) -> Result<Executed> {
        self.step.clone_from(step);
        self.rows.clear();
        for chunk in &step.chunks {
            self.rows.extend(
                (chunk.start..)
                    .zip(chunk.tokens.clone())
                    .map(|(position, row)| Row {
                        token: step.tokens[row],
                        position,
                        table: step.blocks[chunk.blocks.clone()].to_vec(),
                        sampling: chunk
                            .sampling
                            .filter(|_| row + 1 + chunk.drafts >= chunk.tokens.end),
                    }),
            );
        }
        pass(self)?;
        Ok(Executed::default())
    }

    fn embed(&mut self, table: &Table, output: &mut Table) -> Result<()> {
        for (row, output) in self.rows.iter().zip(output) {
            output.clone_from(&table[row.token as usize]);
        }
        Ok(())
    }

    fn norm(
        &mut self,
        select: Select,
        input: &Table,
        gains: &Vec<f32>,
        output: &mut Table,
    ) -> Result<()> {
        output.clear();
        for (row, values) in self.rows.iter().zip(input) {
            if select == Select::All || row.sampling.is_some() {
                let mean = dot(values, values) / values.len() as f64;
                let scale = (mean + f64::from(self.model.norm_epsilon)).sqrt().recip() as f32;
                output.push(
                    values
                        .iter()
                        .zip(gains)
                        .map(|(v, g)| v * scale * g)
                        .collect(),
                );
            }
        }
        Ok(())
    }

    fn linear(
        &mut self,
        input: &Table,
        matrix: &Table,
        write: Write,
        output: &mut Table,
    ) -> Result<()> {
        for (input, output) in input.iter().zip(output) {
            for (weights, output) in matrix.iter().zip(output) {
                let before = if write == Write::Add { *output } else { 0.0 };
                *output = before + dot(input, weights) as f32;
            }
        }
        Ok(())
    }

    fn gated_linear(&mut self, input: &Table, matrix: &Table, output: &mut Table) -> Result<()> {
        let (gates, ups) = matrix.split_at(matrix.len() / 2);
        let gated = |input: &Vec<f32>| {
            let pairs = gates
                .iter()
                .zip(ups)
                .map(|(g, u)| (dot(input, g), dot(input, u)));
            pairs
                .map(|(gate, up)| (gate / (1.0 + (-gate).exp()) * up) as f32)
                .collect()
        };
        *output = input.iter().map(gated).collect();
        Ok(())
    }

    fn adjust_heads(
        &mut self,
        bias: Option<&Vec<f32>>,
        norms: Option<&Vec<f32>>,
        qkv: &mut Table,
    ) -> Result<()> {
        let (shape, size) = (&self.model.shape, self.model.shape.head_size);
        for qkv in &mut qkv[..self.rows.len()] {
            qkv.iter_mut()
                .zip(bias.into_iter().flatten())
                .for_each(|(value, bias)| *value += bias);
            let Some(norms) = norms else { continue };
            for (index, head) in qkv
                .chunks_mut(size)
                .take(shape.heads + shape.kv_heads)
                .enumerate()
            {
                let root = (dot(head, head) / size as f64 + f64::from(self.model.norm_epsilon))
                    .sqrt() as f32;
                let gains = if index < shape.heads {
                    &norms[..size]
                } else {
                    &norms[size..]
                };
                head.iter_mut()
                    .zip(gains)
                    .for_each(|(value, gain)| *value *= gain / root);
            }
        }
        Ok(())
    }

    fn rotate_and_store(&mut self, layer: usize, qkv: &mut Table) -> Result<()> {
        let shape = &self.model.shape;
        let size = shape.head_size;
        let mut frequencies = self.model.rotary.frequencies(size);
        if self.model.unrotated_layers.contains(&layer) {
            frequencies.clear();
        }
        for (row, qkv) in self.rows.iter().zip(qkv) {
            for head in qkv.chunks_mut(size).take(shape.heads + shape.kv_heads) {
                for (i, frequency) in frequencies.iter().enumerate() {
                    let (sin, cos) = (row.position as f32 * frequency).sin_cos();
                    let (low, high) = (head[i], head[i + size / 2]);
                    (head[i], head[i + size / 2]) =
                        (low * cos - high * sin, high * cos + low * sin);
                }
            }
            let stored = qkv[shape.heads * size..]
                .iter()
                .map(|&v| half::f16::from_f32(v).to_f32());
            self.kv
                .insert(row.slot(layer, row.position), stored.collect());
        }
        Ok(())
    }

    fn attend(&mut self, layer: usize, qkv: &Table, output: &mut Table) -> Result<()> {
        let shape = &self.model.shape;
        let size = shape.head_size;
        output.clear();
        for (row, qkv) in self.rows.iter().zip(qkv) {
            let past: Vec<_> = (0..=row.position)
                .filter(|p| shape.window.is_none_or(|window| row.position - p < window))
                .map(|p| &self.kv[&row.slot(layer, p)])
                .collect();
            let mut attended = Vec::new();
            for (head, query) in qkv.chunks(size).take(shape.heads).enumerate() {
                let key = head / (shape.heads / shape.kv_heads) * size;
                let value = key + shape.kv_heads * size;
                let score = |kv: &&Vec<f32>| dot(query, &kv[key..]) / (size as f64).sqrt();
                let weights = softmax(&past.iter().map(score).collect::<Vec<_>>());
                attended.extend((value..value + size).map(|i| {
                    let terms = weights
                        .iter()
                        .zip(&past)
                        .map(|(w, kv)| w * f64::from(kv[i]));
                    terms.sum::<f64>() as f32
                }));
            }
            output.push(attended);
        }
        Ok(())
    }

    fn sample(&mut self, logits: &mut Table) -> Result<()> {
        self.sampled = sample_step(
            &self.step,
            logits.iter().map(Vec::as_slice),
            &self.model.end_tokens,
        );
        Ok(())
    }

    fn take_sampled(&mut self, sampled: &mut Vec<Option<Sampled>>) -> Result<()> {
        sampled.append(&mut self.sampled);
        Ok(())
    }

    fn read(&mut self, rows: &Table, count: usize) -> Result<Vec<f32>> {
        Ok(rows[..count].concat())
    }
}
