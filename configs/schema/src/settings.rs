//! From a config to the settings of the engine, the batcher and the server.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brim_engine::{Options, Target};
use brim_gateway::{Access, CorsOrigin, Limits, Tls};
use brim_meter::{Prices, Targets};
use brim_step::{Capacity, DeviceKind, Handshake};

use crate::Config;
use crate::{access, prices};

/// Buffers hold at least this many sequences and tokens, so that a reload can raise the limits.
const LEAST_ROOM: (usize, usize) = (256, 2048);

#[derive(Clone, Debug)]
pub struct Settings {
    pub model_name: String,
    pub batching: brim_batcher::Settings,
    pub step_timeout: Duration,
    pub prices: Prices,
    pub access: Access,
    pub limits: Limits,
    pub tls: Option<Tls>,
    pub ledger: Option<brim_ledger::Options>,
    /// Whether to refuse new requests while the ledger can't be written.
    pub needs_ledger: bool,
}

impl Settings {
    pub fn gateway(&self) -> brim_gateway::Settings {
        brim_gateway::Settings {
            access: self.access.clone(),
            limits: self.limits.clone(),
            tls: self.tls.clone(),
        }
    }

    pub fn runtime(&self) -> brim_runtime::Settings {
        let tenants = self.access.accounts.values().map(brim_runtime::tenant);
        brim_runtime::Settings {
            batching: self.batching,
            tenants: tenants.collect(),
            reader_timeout: self.limits.reader_timeout,
            step_timeout: self.step_timeout,
        }
    }

    pub fn accounting(&self, engine: &Handshake) -> brim_accounting::Settings {
        brim_accounting::Settings {
            prices: self.prices,
            policy: self.batching.policy.name(),
            targets: self.batching.targets,
            batch_limits: self.batching.limits(engine),
            tenants: self.access.accounts.keys().cloned().collect(),
            needs_ledger: self.needs_ledger,
        }
    }
}

pub fn target(Config { engine, .. }: &Config) -> Target {
    let defaults = Target::default();
    Target {
        device: engine.device.and_then(|device| device.0),
        kernels: engine.kernels.and_then(|kernels| kernels.0),
        instruction_set: engine
            .instructions
            .map_or(defaults.instruction_set, |set| set.0),
        threads: engine.threads.map_or(defaults.threads, Into::into),
        deterministic: engine.deterministic.unwrap_or(defaults.deterministic),
        graphs: engine.graphs.unwrap_or(defaults.graphs),
    }
}

pub fn engine(config: &Config) -> Options {
    let Config {
        engine, batching, ..
    } = config;
    Options {
        target: target(config),
        precision: engine
            .precision
            .map(|precision| precision.0)
            .unwrap_or_default(),
        kv_cache_mib: engine.kv_cache_mib.map(Into::into),
        max_step_tokens: batching
            .max_step_tokens
            .map_or(0, usize::from)
            .max(LEAST_ROOM.1),
        max_sequences: batching
            .max_sequences
            .map_or(0, usize::from)
            .max(LEAST_ROOM.0),
        random_weights: engine.random_weights.unwrap_or(false),
        dcgm_url: engine.dcgm_url.clone(),
    }
}

pub fn targets(Config { targets, .. }: &Config) -> Targets {
    let defaults = brim_batcher::Settings::default().targets;
    Targets {
        ttft: targets.ttft_ms.map_or(defaults.ttft, Into::into),
        tpot: targets.tpot_ms.map_or(defaults.tpot, Into::into),
    }
}

pub fn batching(config: &Config, is_gpu: bool) -> brim_batcher::Settings {
    let (batching, defaults) = (&config.batching, brim_batcher::Settings::default());
    // Both are past the device's knee.
    let (sequences, step_tokens) = if is_gpu { (256, 2048) } else { (64, 256) };
    brim_batcher::Settings {
        policy: batching.policy.map_or(defaults.policy, |policy| policy.0),
        max_sequences: batching.max_sequences.map_or(sequences, Into::into),
        max_step_tokens: batching.max_step_tokens.map_or(step_tokens, Into::into),
        max_queue: batching.max_queue.map_or(defaults.max_queue, Into::into),
        max_queue_time: batching
            .max_queue_ms
            .map_or(defaults.max_queue_time, Into::into),
        prefix_cache: batching.prefix_cache.unwrap_or(defaults.prefix_cache),
        speculation: batching.speculation.unwrap_or(defaults.speculation),
        overload: batching
            .overload
            .map_or(defaults.overload, |overload| overload.0),
        targets: targets(config),
        occupancy: config
            .targets
            .occupancy
            .map_or(defaults.occupancy, |occupancy| occupancy.0),
    }
}

pub fn step_timeout(Config { engine, .. }: &Config) -> Duration {
    (engine.step_timeout_ms).map_or(Duration::from_secs(60), Into::into)
}

pub fn limits(Config { server, .. }: &Config) -> Result<Limits> {
    let defaults = Limits::default();
    let origins = server.cors_origins.iter().flatten();
    let origins: Result<_> = origins.map(|text| CorsOrigin::parse(text)).collect();
    Ok(Limits {
        cors_origins: origins.context("server.cors_origins")?,
        connections: server
            .max_connections
            .map_or(defaults.connections, Into::into),
        header_timeout: server
            .header_timeout_ms
            .map_or(defaults.header_timeout, Into::into),
        body_timeout: server
            .body_timeout_ms
            .map_or(defaults.body_timeout, Into::into),
        reader_timeout: server
            .reader_timeout_ms
            .map_or(defaults.reader_timeout, Into::into),
        drain: server.drain_ms.map_or(defaults.drain, Into::into),
    })
}

pub fn tls(Config { server, .. }: &Config) -> Result<Option<Tls>> {
    match (&server.tls_cert, &server.tls_key) {
        (Some(certificates), Some(key)) => Tls::load(certificates, key).map(Some),
        (None, None) => Ok(None),
        _ => bail!("TLS needs both server.tls_cert and server.tls_key"),
    }
}

/// Fails if a step could be larger than the engine's buffers.
pub fn check_room(batching: &brim_batcher::Settings, capacity: Capacity) -> Result<()> {
    for (key, wanted, room) in [
        (
            "max_step_tokens",
            batching.max_step_tokens,
            capacity.step_tokens,
        ),
        (
            "max_sequences",
            batching.max_sequences.min(batching.max_step_tokens),
            capacity.step_sequences,
        ),
    ] {
        ensure!(
            wanted <= room,
            "batching.{key} is {wanted}, but the engine's buffers hold {room}; start a server with the higher limit to go past that"
        );
    }
    Ok(())
}

/// Finds the errors that need no engine, so that they come before a model loads.
pub fn check(config: &Config) -> Result<()> {
    access::access(config)
        .and(tls(config))
        .and(limits(config))?;
    prices::configured(&config.cost).and(prices::rates(config))?;
    Ok(())
}

pub fn settings(config: &Config, engine: &Handshake) -> Result<Settings> {
    let batching = batching(config, matches!(engine.device.kind, DeviceKind::Gpu { .. }));
    check_room(&batching, engine.capacity)?;
    let server = &config.server;
    Ok(Settings {
        model_name: server
            .served_model_name
            .as_deref()
            .unwrap_or(config.model())
            .into(),
        batching,
        step_timeout: step_timeout(config),
        prices: prices::of_device(config, &engine.device)?,
        ledger: None,
        needs_ledger: config
            .ledger
            .on_failure
            .is_some_and(|choice| choice.refuses),
        access: access::access(config)?,
        limits: limits(config)?,
        tls: tls(config)?,
    })
}
