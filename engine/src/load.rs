//! From a folder or a GGUF file to an engine that has passed its self-test.

use std::path::Path;

use anyhow::{Result, ensure};
use brim_step::{Engine, ModelShape, Precision};

use crate::checkpoint::{Checkpoint, Formats, describe};
use crate::device::{Platform, Setup, Unusable, WithPlatform};
use crate::memory::{CPU_KV_BYTES, capacity, step_capacity, useful_pool_bytes};
use crate::model::Model;
use crate::runner::{Inspected, ModelRunner};
use crate::self_test::Case;
use crate::target::Target;
use crate::whole_steps;

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Options {
    pub target: Target,
    pub precision: Precision,
    #[serde(default)]
    pub kv_cache_int8: bool,
    /// By default a GPU's pool takes the memory that is left.
    pub kv_cache_mib: Option<usize>,
    pub max_step_tokens: usize,
    pub max_sequences: usize,
    /// Makes up the weights, and reads only `config.json` or a GGUF header.
    pub random_weights: bool,
    pub dcgm_url: Option<String>,
}

/// Logs one line on which kernels run, and why.
pub fn load(path: &Path, options: &Options) -> Result<Box<dyn Engine>> {
    let engine = open(path, options)?;
    let device = &engine.handshake().device;
    match device.execution.is_fallback {
        true => tracing::warn!("{}", device.kernels_in_words()),
        false => tracing::info!("{}", device.kernels_in_words()),
    }
    let (set, shape) = (options.target.instruction_set, &engine.handshake().shape);
    if let Some(faster) = crate::cpu::faster_precision(set, device, shape) {
        tracing::info!(
            "this CPU has instructions for engine.precision = \"{}\", which trades a little quality for speed{}",
            faster.name(),
            shape
                .pooling
                .map_or("; `brim compare` measures both", |_| "")
        );
    }
    Ok(engine)
}

pub fn open(path: &Path, options: &Options) -> Result<Box<dyn Inspected>> {
    let checkpoint = match options.random_weights {
        true => Checkpoint::random(path)?,
        false => Checkpoint::open(path)?,
    };
    let load = Load(checkpoint, options);
    let (mut engine, choice) = options.target.with_platform(&load)?;
    load.0.warn_of_unused_weights();
    choice.record(engine.execution_mut());
    Ok(engine)
}

/// From `config.json` or a GGUF header alone. A model that brim can't run is refused.
pub fn read_shape(path: &Path) -> Result<ModelShape> {
    Ok(describe(path)?.0.shape)
}

/// From the same alone, so that nothing is downloaded for a model that this CPU can't serve.
pub fn check_fit(path: &Path, options: &Options) -> Result<()> {
    let (model, formats) = describe(path)?;
    let fit = Fit(&model, &formats, options);
    match options.target.has_gpu() {
        true => Ok(()),
        false => options.target.with_platform(&fit).map(drop),
    }
}

/// From the same alone: the memory of the weights, the buffers and the whole KV pool, as a CPU holds them.
pub fn footprint(path: &Path, options: &Options) -> Result<usize> {
    let (model, formats) = describe(path)?;
    let held = Held(&model, &formats, options.precision);
    let shape = crate::cpu::with_platform(options.target.instruction_set, 1, &held)?;
    let steps = step_capacity(&shape, options);
    let usual = CPU_KV_BYTES.min(useful_pool_bytes(&shape, steps));
    let pool = options.kv_cache_mib.map_or(usual, |mib| mib << 20);
    let buffers = shape.bytes_of_buffers(steps.step_tokens, steps.step_sequences);
    Ok(shape.bytes_of_weights(model.tied_embeddings) + buffers + pool)
}

struct Held<'a>(&'a Model, &'a Formats, Precision);

impl WithPlatform for Held<'_> {
    type Output = ModelShape;

    fn call(&self, platform: &impl Platform) -> Result<ModelShape> {
        Ok(self.1.on(platform, self.2, self.0))
    }
}

/// Sizes the buffers, or says why the model doesn't fit.
struct Fit<'a>(&'a Model, &'a Formats, &'a Options);

impl WithPlatform for Fit<'_> {
    type Output = Setup;

    fn call(&self, platform: &impl Platform) -> Result<Setup> {
        let (mut model, formats, options) = (self.0.clone(), self.1, self.2);
        model.shape = formats.on(platform, options.precision, &model);
        model.shape.kv_int8 = options.kv_cache_int8;
        // A router often has a near tie, which 16-bit keys tip the other way.
        model.shape.kv_f32 = model.experts().is_some()
            && options.precision == Precision::Exact
            && model.shape.stored.is_none()
            && !options.kv_cache_int8
            && platform.has_f32_cache();
        // A graph is for decodes.
        let graphs = options.target.graphs && model.shape.pooling.is_none();
        Ok(Setup {
            capacity: capacity(&model, options, platform.free_memory(&model.shape))?,
            model,
            precision: options.precision,
            kv_cache_int8: options.kv_cache_int8,
            deterministic: options.target.deterministic,
            graphs,
        })
    }
}

struct Load<'a>(Checkpoint, &'a Options);

impl WithPlatform for Load<'_> {
    type Output = Box<dyn Inspected>;

    fn call(&self, platform: &impl Platform) -> Result<Self::Output> {
        let Self(checkpoint, options) = self;
        let setup = Fit(&checkpoint.model, &checkpoint.formats, options).call(platform)?;
        test_kernels(platform, &setup.model.shape, options).map_err(Unusable::from)?;
        let device = platform.open(&setup).map_err(Unusable::from)?;
        let mut runner = ModelRunner::load(device, checkpoint, setup, options.dcgm_url.as_deref())?;

        if let Some(Err(why)) = whole_steps::graphs(&mut runner).map_err(Unusable::from)? {
            let execution = runner.execution_mut();
            (execution.reason, execution.is_fallback) = (format!("graphs are off: {why}"), true);
        }
        ensure!(
            !options.target.deterministic
                || whole_steps::is_batch_invariant(&mut runner).map_err(Unusable::from)?,
            Unusable("engine.deterministic is set, but a row's result depends on its batch".into())
        );
        Ok(Box::new(runner))
    }
}

/// With the model's own head size and sharing of KV heads.
fn test_kernels(platform: &impl Platform, shape: &ModelShape, options: &Options) -> Result<()> {
    let mut case = Case {
        precision: options.precision,
        ..Case::with_heads(2 * shape.heads / shape.kv_heads, 2, shape.head_size)
    };
    case.shape.window = shape.window.map(|_| 21);
    case.is_mixed = shape.costs.is_some() && !shape.is_bidirectional();
    case.shape.pooling = shape.pooling;
    (case.shape.kv_int8, case.shape.kv_f32) = (shape.kv_int8, shape.kv_f32);
    for check in case.call(platform)? {
        ensure!(
            check.passed(),
            "the {} kernel failed its self-test, with an error of {} against a tolerance of {}; `brim check` shows every kernel",
            check.kernel,
            check.error,
            check.tolerance
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MIB;
    use crate::candle::CandlePlatform;
    use crate::device::Free;

    fn options() -> Options {
        Options {
            target: Target::default(),
            precision: Precision::Exact,
            kv_cache_int8: false,
            kv_cache_mib: None,
            max_step_tokens: 2048,
            max_sequences: 256,
            random_weights: true,
            dcgm_url: None,
        }
    }

    #[test]
    fn a_gpus_pool_takes_the_memory_that_is_left() {
        let (model, _) = describe(Path::new("../configs/shapes/llama-3.1-8b")).unwrap();
        // The published count of parameters, less the norms.
        let weights = model.shape.bytes_of_weights(model.tied_embeddings);
        assert_eq!(weights, 2 * (8_030_261_248 - 65 * 4096));
        let pool_mib = 2 * capacity(&model, &options(), Free::Gpu(80_000 * MIB))
            .unwrap()
            .kv_blocks;
        assert!((62_000..62_640).contains(&pool_mib), "{pool_mib}");
        let error = capacity(&model, &options(), Free::Gpu(16_000 * MIB))
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("needs 17") && error.contains("16000 MiB free"),
            "{error}"
        );
    }

    struct WrongRotation(CandlePlatform);

    impl Platform for WrongRotation {
        type Device = <CandlePlatform as Platform>::Device;

        fn open(&self, setup: &Setup) -> Result<Self::Device> {
            let mut setup = setup.clone();
            (setup.model.attentions_mut()).for_each(|(_, attention)| attention.rotary.theta *= 1.1);
            self.0.open(&setup)
        }

        fn tolerance(&self) -> f32 {
            self.0.tolerance()
        }

        fn free_memory(&self, shape: &ModelShape) -> Free {
            self.0.free_memory(shape)
        }

        fn weight_bytes(&self, precision: Precision, saved: usize) -> usize {
            self.0.weight_bytes(precision, saved)
        }
    }

    #[test]
    fn a_device_that_fails_its_self_test_never_serves() {
        let checkpoint = Checkpoint::open(Path::new("tests/checkpoints/bf16-tied")).unwrap();
        let error = Load(checkpoint, &options())
            .call(&WrongRotation(CandlePlatform::cpu(1).unwrap()))
            .err()
            .unwrap();
        assert!(error.is::<Unusable>());
        assert!(
            error
                .to_string()
                .starts_with("the rotary kernel failed its self-test"),
            "{error}"
        );
    }
}
