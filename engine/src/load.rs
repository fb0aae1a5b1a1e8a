//! From a folder to an engine that has passed its self-test.

use std::path::Path;

use anyhow::{Result, bail};
use brim_step::{Capacity, Engine, ModelShape};

use crate::checkpoint::{Checkpoint, read_config};
use crate::decoder::Decoder;
use crate::device::{Device, Setup, WithDevice};
use crate::memory::{Free, kv_blocks};
use crate::precision::Precision;
use crate::quality::Inspected;
use crate::self_test::Case;
use crate::target::Target;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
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

/// From `config.json` alone, so that nothing is downloaded for a model that this CPU can't serve.
pub fn check_fit(folder: &Path, options: &Options) -> Result<()> {
    let mut model = read_config(folder)?;
    if options.precision == Precision::Int8 {
        model.shape.weight_bytes = 1;
    }
    match options.target {
        Target::Cpu { .. } => kv_blocks(&model, options, Free::on_host()).map(drop),
        _ => Ok(()),
    }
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

        let mut case = Case {
            precision: options.precision,
            ..Case::with_heads(2 * shape.heads / shape.kv_heads, 2, shape.head_size)
        };
        case.shape.window = shape.window.map(|_| 21);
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
            kv_blocks: kv_blocks(
                &model,
                options,
                free_bytes.map_or_else(Free::on_host, Free::Gpu),
            )?,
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MIB;
    use crate::memory::weight_bytes;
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
        let pool_mib = 2 * kv_blocks(&model, &options(), Free::Gpu(80_000 * MIB)).unwrap();
        assert!((62_000..62_640).contains(&pool_mib), "{pool_mib}");
        let error = kv_blocks(&model, &options(), Free::Gpu(16_000 * MIB))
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
