//! The proxy in front of an engine that only waits, for timing the proxy alone: `mock_engine PORT STEP_MS`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use brim_gateway::Listeners;
use brim_meter::{PriceSource, Prices, StepTimeModel, Work};
use brim_runtime::Model;
use brim_server::{Lent, LocalSettings, LocalTerms, ModelSettings, Server, Settings, Source};
use brim_step::*;
use brim_text::Tokenizer;
use tokio::net::TcpListener;

struct Waiting(Handshake, Duration);

impl Engine for Waiting {
    fn handshake(&self) -> &Handshake {
        &self.0
    }

    fn run(&mut self, step: &Step, result: &mut StepResult) -> Result<(), EngineError> {
        let started = Instant::now();
        result.sampled.clear();
        result.sampled.extend(
            step.chunks
                .iter()
                .flat_map(Chunk::sampled)
                .map(|_| Some(Sampled::default())),
        );
        std::thread::sleep(self.1);
        result.elapsed = started.elapsed();
        Ok(())
    }
}

#[tokio::main(worker_threads = 1)]
async fn main() -> Result<()> {
    let [_, port, step_ms] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("give a port and a step's milliseconds");
    };
    let step = Duration::from_secs_f64(step_ms.parse::<f64>()? / 1e3);
    let handshake = Handshake {
        shape: ModelShape {
            layers: 1,
            hidden: 16,
            intermediate: 16,
            heads: 1,
            kv_heads: 1,
            head_size: 16,
            vocabulary: 1000,
            context: 8192,
            weight_bytes: 2,
            ..ModelShape::UNKNOWN
        },
        end_tokens: Vec::new(),
        capacity: Capacity {
            kv_blocks: 1 << 18,
            step_tokens: 16_384,
            step_sequences: 2048,
            ..Capacity::default()
        },
        device: DeviceInfo {
            name: "mock".into(),
            kind: DeviceKind::Cpu { threads: 1 },
            measured: Ceilings {
                flops_per_second: 1e15,
                bytes_per_second: 3e12,
            },
            rated: None,
            execution: Default::default(),
        },
    };
    let model = Model {
        step_time: StepTimeModel::fit(&[1, 64, 4096].map(|rows| (Work::positions(0, rows), step))),
        tokenizer: Arc::new(Tokenizer::ids_only(handshake.shape.vocabulary)),
        defaults: Default::default(),
        commit: None,
        engine: Box::new(Waiting(handshake, step)),
    };
    let terms = LocalTerms {
        batching: brim_batcher::Settings::default(),
        prices: Prices::rented(1.0, PriceSource::Example, [1.0; 2]),
    };
    let source = Source::Local(LocalSettings {
        device: "mock".into(),
        loader: Arc::new(Lent::new(model)),
        terms: Arc::new(move |_| Ok(terms)),
        is_on_demand: false,
        unload_after: None,
        step_timeout: Duration::from_secs(60),
        asked_revision: None,
    });
    let settings = Settings {
        models: vec![ModelSettings {
            name: Some("mock".into()),
            aliases: Vec::new(),
            identity: String::new(),
            source,
        }],
        gateway: Default::default(),
        max_loaded_bytes: None,
        needs_ledger: false,
    };
    let listeners = Listeners {
        http: TcpListener::bind(format!("127.0.0.1:{port}")).await?,
        grpc: TcpListener::bind("127.0.0.1:0").await?,
        admin: None,
    };
    let server = Server::start(settings, None).await?;
    server
        .serve(
            listeners,
            futures::stream::empty(),
            futures::stream::empty(),
        )
        .await
}
