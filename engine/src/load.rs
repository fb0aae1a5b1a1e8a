//! From a folder to an engine that has passed its self-test.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use brim_step::{BLOCK_TOKENS, Capacity, Engine, ModelShape};

use crate::MIB;
use crate::checkpoint::{Checkpoint, Model, read_config};
use crate::decoder::Decoder;
use crate::device::{Device, Setup, WithDevice};
use crate::precision::Precision;
use crate::quality::Inspected;
use crate::self_test::Case;
use crate::target::Target;

const CPU_KV_MIB: usize = 1024;
/// Left free on a GPU, for cuBLAS, graphs and the start-up probe.
const GPU_RESERVE: usize = 2048 * MIB;

#[derive(Clone, Debug)]
pub struct Options {
    pub target: Target,
    pub precision: Precision,
    /// By default a GPU's pool takes the memory that is left.
    pub kv_cache_mib: Option<usize>,
    pub max_step_tokens: usize,
    pub max_sequences: usize,
    /// Makes up the weights, and reads only `config.json`.
    pub random_weights: bool,
    pub dcgm_url: Option<String>,
}

pub fn load(folder: &Path, options: &Options) -> Result<Box<dyn Engine>> {
    Ok(open(folder, options)?)
}

pub fn open(folder: &Path, options: &Options) -> Result<Box<dyn Inspected>> {
    let checkpoint = match options.random_weights {
        true => Checkpoint::random(folder)?,
        false => Checkpoint::open(folder)?,
    };
    options.target.with_device(Load(checkpoint, options))
}

/// From `config.json` alone. A model that brim can't run is refused.
pub fn read_shape(folder: &Path) -> Result<ModelShape> {
    Ok(read_config(folder)?.shape)
}

struct Load<'a>(Checkpoint, &'a Options);

impl WithDevice for Load<'_> {
    type Output = Box<dyn Inspected>;

    fn call<D: Device>(
        self,
        open: impl Fn(&Setup) -> Result<D>,
        free_bytes: Option<usize>,
    ) -> Result<Self::Output> {
        let Self(checkpoint, options) = self;
        let mut model = checkpoint.model.clone();
        let shape = &mut model.shape;
        shape.weight_bytes = match options.precision {
            Precision::Exact => D::WEIGHT_BYTES.unwrap_or(shape.weight_bytes),
            Precision::Int8 => 1,
        };

        let case = Case {
            precision: options.precision,
            ..Case::with_heads(2 * shape.heads / shape.kv_heads, 2, shape.head_size)
        };
        if let Some(check) = case
            .call(&open, free_bytes)?
            .iter()
            .find(|check| !check.passed())
        {
            bail!(
                "the {} kernel failed its self-test, with an error of {} against a tolerance of {}; `brim check` shows every kernel",
                check.kernel,
                check.error,
                check.tolerance
            );
        }

        let capacity = Capacity {
            kv_blocks: kv_blocks(&model, options, free_bytes)?,
            step_tokens: options.max_step_tokens,
            step_sequences: options.max_sequences.min(options.max_step_tokens),
        };
        let setup = Setup {
            model,
            capacity,
            precision: options.precision,
            may_replay: true,
        };
        Ok(Box::new(Decoder::load(
            open(&setup)?,
            &checkpoint,
            setup,
            options.dcgm_url.as_deref(),
        )?))
    }
}

fn kv_blocks(model: &Model, options: &Options, free_bytes: Option<usize>) -> Result<usize> {
    let shape = &model.shape;
    let block_bytes = BLOCK_TOKENS * shape.kv_bytes_per_position();
    let bytes = match (options.kv_cache_mib, free_bytes) {
        (None, Some(free)) => {
            let needed = weight_bytes(model) + buffer_bytes(shape, options) + GPU_RESERVE;
            ensure!(
                free >= needed + block_bytes,
                "this model needs {} MiB before its KV pool, and the GPU has {} MiB free",
                needed / MIB,
                free / MIB
            );
            // A tiny model would get more blocks than the prefix cache could usefully keep track of.
            (free - needed).min(block_bytes << 20)
        }
        (mib, _) => mib.unwrap_or(CPU_KV_MIB).saturating_mul(MIB),
    };
    ensure!(
        bytes >= block_bytes,
        "engine.kv_cache_mib is {}, but one KV block of this model takes {} MiB; raise it",
        bytes / MIB,
        block_bytes.div_ceil(MIB)
    );
    Ok(bytes / block_bytes)
}

fn weight_bytes(
    Model {
        shape,
        tied_embeddings,
        ..
    }: &Model,
) -> usize {
    let matrices = shape.layer_weights() + shape.head_weights();
    match shape.weight_bytes {
        // With their scales, and the embedding in 16 bits.
        1 => matrices + matrices / 16 + 2 * shape.head_weights(),
        bytes => (matrices + usize::from(!tied_embeddings) * shape.head_weights()) * bytes,
    }
}

/// Rounded up: every activation is counted as f32.
fn buffer_bytes(shape: &ModelShape, options: &Options) -> usize {
    let row = 2 * shape.hidden
        + 2 * (shape.heads + shape.kv_heads) * shape.head_size
        + 3 * shape.intermediate;
    (options.max_step_tokens * row + options.max_sequences * shape.vocabulary) * size_of::<f32>()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reference::Reference;

    fn options() -> Options {
        Options {
            target: Target::Cuda {
                ordinal: 0,
                deterministic: false,
            },
            precision: Precision::Exact,
            kv_cache_mib: None,
            max_step_tokens: 2048,
            max_sequences: 256,
            random_weights: true,
            dcgm_url: None,
        }
    }

    #[test]
    fn a_gpus_pool_takes_the_memory_that_is_left() {
        let model = read_config(Path::new("../configs/shapes/llama-3.1-8b")).unwrap();
        // The published count of parameters, less the norms.
        assert_eq!(weight_bytes(&model), 2 * (8_030_261_248 - 65 * 4096));
        let pool_mib = 2 * kv_blocks(&model, &options(), Some(80_000 * MIB)).unwrap();
        assert!((62_000..62_640).contains(&pool_mib), "{pool_mib}");
        let error = kv_blocks(&model, &options(), Some(16_000 * MIB))
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("needs 17") && error.contains("16000 MiB free"),
            "{error}"
        );
    }

    #[test]
    fn a_device_that_fails_its_self_test_never_serves() {
        let checkpoint = Checkpoint::open(Path::new("tests/checkpoints/bf16-tied")).unwrap();
        let wrong_rotation = |setup: &Setup| {
            let mut setup = setup.clone();
            setup.model.rotary.theta *= 1.1;
            Ok(Reference::new(&setup))
        };
        let error = Load(checkpoint, &options())
            .call(wrong_rotation, None)
            .err()
            .unwrap();
        assert!(
            error
                .to_string()
                .starts_with("the rotary kernel failed its self-test"),
            "{error}"
        );
    }
}
