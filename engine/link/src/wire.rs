//! The step seam's types as protobuf messages, and back. The engine validates each step itself.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brim_grpc::engine::{self as pb, handshake};
use brim_hub::Weights;
use brim_step::*;

/// The last number goes up with any change to the messages.
pub const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "/8");
pub const VERSION_KEY: &str = "brim-seam";
pub const TOKEN_KEY: &str = "brim-token-bin";
/// Above the largest step that a config allows.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// A struct whose named fields are those of `$from`, cast to its own types of number.
macro_rules! cast {
    ($from:expr => $($to:ident)::+ { $($field:ident),* $(; $($rest:tt)*)? }) => {
        $($to)::+ { $($field: $from.$field as _,)* $($($rest)*)? }
    };
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos() as u64
}

pub fn write_handshake(from: &Handshake, weights: Weights) -> pb::Handshake {
    let (device, execution) = (&from.device, &from.device.execution);
    let ceilings = |c: Ceilings| cast!(c => pb::Ceilings { flops_per_second, bytes_per_second });
    cast!(from.capacity => pb::Handshake {
        kv_blocks, window_blocks, states, step_tokens, step_sequences;
        shape: Some(write_shape(from.shape)),
        end_tokens: from.end_tokens.clone(),
        device_name: device.name.clone(),
        device_kind: Some(match &device.kind {
            DeviceKind::Cpu { threads } => handshake::DeviceKind::CpuThreads(*threads as u64),
            DeviceKind::Gpu { uuid } => handshake::DeviceKind::GpuUuid(uuid.clone()),
        }),
        measured: Some(ceilings(device.measured)),
        rated: device.rated.map(ceilings),
        kernels: execution.kernels.name().into(),
        precision: execution.precision.name().into(),
        reason: execution.reason.clone(),
        is_fallback: execution.is_fallback,
        weights: Some(cast!(weights => pb::Weights { model, commit, sha256 })),
    })
}

/// `None` if a part is missing.
pub fn read_handshake(from: pb::Handshake) -> Option<(Handshake, Weights)> {
    let (shape, weights) = (from.shape?, from.weights?);
    let ceilings = |c: pb::Ceilings| cast!(c => Ceilings { flops_per_second, bytes_per_second });
    let handshake = Handshake {
        shape: read_shape(shape)?,
        capacity: cast!(from => Capacity { kv_blocks, window_blocks, states, step_tokens, step_sequences }),
        end_tokens: from.end_tokens,
        device: DeviceInfo {
            name: from.device_name,
            kind: match from.device_kind? {
                handshake::DeviceKind::CpuThreads(threads) => DeviceKind::Cpu {
                    threads: threads as usize,
                },
                handshake::DeviceKind::GpuUuid(uuid) => DeviceKind::Gpu { uuid },
            },
            measured: ceilings(from.measured?),
            rated: from.rated.map(ceilings),
            execution: Execution {
                kernels: Kernels::ALL
                    .into_iter()
                    .find(|k| k.name() == from.kernels)?,
                precision: Precision::ALL
                    .into_iter()
                    .find(|p| p.name() == from.precision)?,
                reason: from.reason,
                is_fallback: from.is_fallback,
            },
        },
    };
    Some((
        handshake,
        cast!(weights => Weights { model, commit, sha256 }),
    ))
}

fn write_shape(shape: ModelShape) -> pb::ModelShape {
    cast!(shape => pb::ModelShape {
        layers, hidden, intermediate, heads, kv_heads, head_size, vocabulary, context, weight_bytes, kv_int8, kv_f32;
        window: shape.window.map(|window| window as u64),
        stored: (shape.stored).map(|bytes| cast!(bytes => pb::StoredBytes { layers, experts, head, total })),
        costs: shape.costs.map(write_costs),
        pooling: (shape.pooling).map(|p| cast!(p => pb::Pooling { method, is_bidirectional, has_classifier })),
    })
}

fn read_shape(shape: pb::ModelShape) -> Option<ModelShape> {
    let pooling = match shape.pooling {
        Some(p) => Some(cast!(p => Pooling {
            is_bidirectional, has_classifier;
            method: *PoolingMethod::ALL.get(p.method as usize)?,
        })),
        None => None,
    };
    Some(cast!(shape => ModelShape {
        layers, hidden, intermediate, heads, kv_heads, head_size, vocabulary, context, weight_bytes, kv_int8, kv_f32;
        window: shape.window.map(|window| window as usize),
        stored: (shape.stored).map(|bytes| cast!(bytes => StoredBytes { layers, experts, head, total })),
        costs: shape.costs.map(read_costs),
        pooling,
    }))
}

fn write_costs(costs: Costs) -> pb::Costs {
    let [full, windowed] = [costs.full, costs.windowed]
        .map(|a| Some(cast!(a => pb::AttentionCosts { pair_flops, cached, vectors, read })));
    cast!(costs => pb::Costs {
        weights, row_flops, state_bytes, table_weights;
        full, windowed,
        experts: (costs.experts).map(|e| cast!(e => pb::ExpertCosts { layers, count, active, weights })),
    })
}

fn read_costs(costs: pb::Costs) -> Costs {
    let [full, windowed] = [costs.full, costs.windowed]
        .map(Option::unwrap_or_default)
        .map(|a| cast!(a => AttentionCosts { pair_flops, cached, vectors, read }));
    cast!(costs => Costs {
        weights, row_flops, state_bytes, table_weights;
        full, windowed,
        experts: (costs.experts).map(|e| cast!(e => ExpertCosts { layers, count, active, weights })),
    })
}

pub fn write_step(step: &Step) -> pb::Step {
    let range = |range: &Range<usize>| Some(cast!(range => pb::Range { start, end }));
    let chunk = |chunk: &Chunk| {
        cast!(chunk => pb::Chunk {
            start, state, drafts, scores;
            tokens: range(&chunk.tokens),
            blocks: range(&chunk.blocks),
            window_blocks: range(&chunk.window_blocks),
            saves: range(&chunk.saves),
            second_text: chunk.second_text.map(|position| position as u64),
            sampling: chunk.sampling.map(|s| cast!(s => pb::Sampling {
                temperature, top_k, top_p, min_p, seed, may_end;
                logprobs: s.logprobs.map(Into::into),
            })),
            forced: chunk.rules.forced,
            adjustments: range(&chunk.rules.adjustments),
            mask: range(&chunk.rules.mask),
        })
    };
    let adjustment = |a: &Adjustment| cast!(a => pb::Adjustment { token, damping, shift });
    let save = |save: &Save| cast!(save => pb::Save { rows, state });
    pb::Step {
        chunks: step.chunks.iter().map(chunk).collect(),
        tokens: step.tokens.clone(),
        blocks: step.blocks.clone(),
        window_blocks: step.window_blocks.clone(),
        saves: step.saves.iter().map(save).collect(),
        adjustments: step.adjustments.iter().map(adjustment).collect(),
        masks: step.masks.clone(),
    }
}

pub fn read_step(step: pb::Step) -> Step {
    let range = |range: Option<pb::Range>| range.map_or(0..0, |r| r.start as usize..r.end as usize);
    let chunk = |chunk: &pb::Chunk| {
        cast!(chunk => Chunk {
            start, state, drafts, scores;
            tokens: range(chunk.tokens),
            blocks: range(chunk.blocks),
            window_blocks: range(chunk.window_blocks),
            saves: range(chunk.saves),
            second_text: chunk.second_text.map(|position| position as usize),
            sampling: chunk.sampling.map(|s| cast!(s => Sampling {
                temperature, top_k, top_p, min_p, seed, may_end;
                logprobs: s.logprobs.map(|count| count.try_into().unwrap_or(u8::MAX)),
            })),
            rules: Rules {
                forced: chunk.forced,
                adjustments: range(chunk.adjustments),
                mask: range(chunk.mask),
            },
        })
    };
    let adjustment = |a: &pb::Adjustment| cast!(a => Adjustment { token, damping, shift });
    let save = |save: &pb::Save| cast!(save => Save { rows, state });
    Step {
        chunks: step.chunks.iter().map(chunk).collect(),
        adjustments: step.adjustments.iter().map(adjustment).collect(),
        tokens: step.tokens,
        blocks: step.blocks,
        window_blocks: step.window_blocks,
        saves: step.saves.iter().map(save).collect(),
        masks: step.masks,
    }
}

pub fn write_result(result: &StepResult) -> pb::StepResult {
    let scored = |scored: &Scored| cast!(scored => pb::Scored { token, logprob });
    let sampled = |sampled: &Sampled| pb::Sampled {
        chosen: Some(scored(&sampled.chosen)),
        top: sampled.top[..sampled.top_len].iter().map(scored).collect(),
    };
    cast!(result => pb::StepResult {
        flops, padding_flops, experts;
        sampled: Vec::from_iter(result.sampled.iter().map(|s| s.as_ref().map(sampled).unwrap_or_default())),
        pooled: result.pooled.clone(),
        elapsed_ns: nanoseconds(result.elapsed),
        stalled_ns: nanoseconds(result.stalled),
        starved_ns: nanoseconds(result.starved),
    })
}

/// Of `step`, or of no step.
pub fn read_result(
    result: pb::StepResult,
    step: Option<&Step>,
    shape: &ModelShape,
) -> Result<StepResult> {
    let wanted = step
        .into_iter()
        .flat_map(|step| &step.chunks)
        .flat_map(Chunk::sampled)
        .count();
    let lengths = (shape.pooled_width()).map_or((wanted, 0), |width| (0, wanted * width));
    ensure!(
        (result.sampled.len(), result.pooled.len()) == lengths,
        "its result does not match the step"
    );
    let scored = |scored: &pb::Scored| cast!(scored => Scored { token, logprob });
    let sampled = |from: &pb::Sampled| {
        let mut top = [Scored::default(); MAX_TOP_LOGPROBS];
        let places = top
            .get_mut(..from.top.len())
            .context("it gave too many alternatives")?;
        places
            .iter_mut()
            .zip(&from.top)
            .for_each(|(to, from)| *to = scored(from));
        Ok(from.chosen.map(|chosen| Sampled {
            chosen: scored(&chosen),
            top,
            top_len: from.top.len(),
        }))
    };
    Ok(cast!(result => StepResult {
        flops, padding_flops, experts;
        sampled: result.sampled.iter().map(sampled).collect::<Result<_>>()?,
        pooled: result.pooled,
        elapsed: Duration::from_nanos(result.elapsed_ns),
        stalled: Duration::from_nanos(result.stalled_ns),
        starved: Duration::from_nanos(result.starved_ns),
    }))
}

pub fn write_counters(counters: Counters) -> Vec<pb::Reading> {
    let reading = |(counter, reading): (Counter, Option<Reading>)| {
        reading.map(|Reading { value, age }| pb::Reading {
            counter: counter.name().into(),
            value,
            age_ns: nanoseconds(age),
        })
    };
    Counter::ALL
        .into_iter()
        .zip(counters)
        .filter_map(reading)
        .collect()
}

pub fn read_counters(readings: &[pb::Reading]) -> Counters {
    Counter::ALL.map(|counter| {
        let found = readings
            .iter()
            .find(|each| each.counter == counter.name())?;
        Some(Reading {
            value: found.value,
            age: Duration::from_nanos(found.age_ns),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_comes_back_with_its_costs_its_pools_and_the_bytes_of_its_format() {
        let attention = |first| {
            Some(pb::AttentionCosts {
                pair_flops: first,
                cached: first + 1,
                vectors: first + 2,
                read: first + 3,
            })
        };
        let ceilings = pb::Ceilings::default();
        let sent = pb::Handshake {
            shape: Some(pb::ModelShape {
                stored: Some(pb::StoredBytes {
                    experts: 0,
                    layers: 1,
                    head: 2,
                    total: 4,
                }),
                kv_int8: true,
                pooling: Some(pb::Pooling {
                    method: 1,
                    is_bidirectional: true,
                    has_classifier: false,
                }),
                costs: Some(pb::Costs {
                    weights: 5,
                    row_flops: 6,
                    full: attention(10),
                    windowed: attention(20),
                    experts: Some(pb::ExpertCosts {
                        layers: 2,
                        count: 32,
                        active: 8,
                        weights: 9,
                    }),
                    state_bytes: 7,
                    table_weights: 3,
                }),
                ..Default::default()
            }),
            window_blocks: 11,
            states: 12,
            device_kind: Some(handshake::DeviceKind::CpuThreads(1)),
            measured: Some(ceilings),
            kernels: "tuned".into(),
            precision: "int4".into(),
            weights: Some(Default::default()),
            ..Default::default()
        };
        let (handshake, weights) = read_handshake(sent.clone()).unwrap();
        let shape = handshake.shape;
        assert_eq!((shape.layer_bytes(), shape.head_bytes()), (1, 2));
        assert_eq!(write_handshake(&handshake, weights), sent);
    }

    #[test]
    fn a_step_its_result_and_the_counters_come_back_as_they_were() {
        let sampling = Sampling {
            temperature: 0.7,
            top_k: 5,
            top_p: 0.9,
            min_p: 0.1,
            seed: u64::MAX,
            logprobs: Some(0),
            may_end: false,
        };
        let mut step = Step::default();
        step.push(3, &[1, 2, 3], &[9, 8], Some(sampling));
        step.score(2, Some(0));
        step.set_window_blocks(&[4]);
        step.set_states(
            3,
            [(1, 5), (3, 2)].map(|(rows, state)| Save { rows, state }),
        );
        step.push(17, &[4], &[7, 6], Some(Sampling::GREEDY));
        step.steer(
            &[Adjustment {
                token: 2,
                damping: 1.5,
                shift: -1.0,
            }],
            &[u32::MAX, 1],
        );
        step.push(0, &[5], &[5], None);
        step.set_second_text(Some(1));
        assert_eq!(read_step(write_step(&step)), step);

        let mut sampled = Sampled {
            top_len: 1,
            ..Sampled::default()
        };
        sampled.top[0] = Scored {
            token: 6,
            logprob: -0.5,
        };
        let result = StepResult {
            sampled: vec![Some(sampled), None, Some(Sampled::default())],
            pooled: Vec::new(),
            elapsed: Duration::from_nanos(1),
            stalled: Duration::from_micros(2),
            starved: Duration::from_secs(3),
            flops: u64::MAX,
            padding_flops: 5,
            experts: 6,
        };
        let read = |result, step, shape| read_result(write_result(result), step, &shape).ok();
        let (generator, embedder) = (
            ModelShape::UNKNOWN,
            ModelShape {
                hidden: 2,
                pooling: Some(Pooling {
                    method: PoolingMethod::Last,
                    is_bidirectional: false,
                    has_classifier: false,
                }),
                ..ModelShape::UNKNOWN
            },
        );
        let pooled = StepResult {
            pooled: vec![0.5; 6],
            ..StepResult::default()
        };
        assert_eq!(read(&result, Some(&step), generator).unwrap(), result);
        assert_eq!(read(&pooled, Some(&step), embedder).unwrap(), pooled);
        assert_eq!(read(&result, None, generator), None);
        assert_eq!(read(&result, Some(&step), embedder), None);

        let mut counters = Counters::default();
        counters[4] = Some(Reading {
            value: 0.0,
            age: Duration::from_millis(7),
        });
        assert_eq!(read_counters(&write_counters(counters)), counters);
    }
}
