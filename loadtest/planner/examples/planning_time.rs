//! Times `Batcher::plan` with 256 requests running and 10,000 waiting, from eight tenants.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use brim_batcher::{Batcher, Class, Request, Settings, Tenant, calibrate};
use brim_planner::Device;
use brim_step::{CARDS, Engine, ModelShape, Sampling, Step, StepResult};

const RUNNING: usize = 256;
const WAITING: usize = 10_000;
const LLAMA_8B: ModelShape = ModelShape {
    layers: 32,
    hidden: 4096,
    intermediate: 14_336,
    heads: 32,
    kv_heads: 8,
    head_size: 128,
    vocabulary: 128_256,
    context: 8192,
    weight_bytes: 2,
    ..ModelShape::UNKNOWN
};

fn main() -> Result<()> {
    let device = Device::roofline(&CARDS[4].into(), "llama", LLAMA_8B)?;
    let settings = Settings {
        max_sequences: RUNNING,
        max_step_tokens: 2048,
        max_queue: 2 * WAITING,
        ..Settings::default()
    };
    let mut engine = device.engine(0);
    let mut batcher = Batcher::new(
        device.handshake.clone(),
        settings,
        calibrate(&mut engine).map_err(|error| anyhow!(error))?,
    );
    let (mut step, mut result, mut now, mut times) = (
        Step::default(),
        StepResult::default(),
        Duration::ZERO,
        Vec::new(),
    );
    let mut id = 0;
    while times.len() < 5000 {
        while batcher.load().waiting < WAITING {
            id += 1;
            let request = Request {
                id,
                prompt: vec![id as u32 % 100_000; rand::random_range(100..900)],
                max_tokens: rand::random_range(100..500),
                min_tokens: 0,
                ignore_end: true,
                sampling: Sampling::GREEDY,
                extras: Default::default(),
                arrived: now,
                targets: settings.targets,
                class: Class::Default,
                tenant: Tenant {
                    name: (id % 8).to_string().into(),
                    weight: 1.0,
                },
            };
            batcher.submit(request, now)?;
        }
        let start = Instant::now();
        batcher.plan(now, &mut step);
        times.extend((batcher.load().running >= RUNNING).then(|| start.elapsed()));
        engine
            .run(&step, &mut result)
            .map_err(|error| anyhow!(error))?;
        now += result.elapsed;
        batcher.apply(&step, &result, now, |_, _| {});
        batcher.observe(&Default::default(), now);
    }
    times.sort();
    println!(
        "median {:?}, 99th percentile {:?}",
        times[2500], times[4950]
    );
    Ok(())
}
