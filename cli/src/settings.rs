//! From a config to the settings that can change while a server runs.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use brim::Settings;
use brim_gateway::{Limits, Tls};
use brim_meter::Targets;
use brim_step::{Capacity, DeviceKind, Handshake};

use crate::config::Config;
use crate::{access, model, prices};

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

pub fn limits(Config { server, .. }: &Config) -> Limits {
    let defaults = Limits::default();
    Limits {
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
    }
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

pub fn settings(config: &Config, engine: &Handshake) -> Result<Settings> {
    let batching = batching(config, matches!(engine.device.kind, DeviceKind::Gpu { .. }));
    check_room(&batching, engine.capacity)?;
    let server = &config.server;
    Ok(Settings {
        model_name: server
            .served_model_name
            .as_deref()
            .unwrap_or(model::name(config))
            .into(),
        batching,
        step_timeout: step_timeout(config),
        prices: prices::prices(config, &engine.device.kind)?,
        ledger: None,
        needs_ledger: config
            .ledger
            .on_failure
            .is_some_and(|choice| choice.refuses),
        access: access::access(config)?,
        limits: limits(config),
        tls: tls(config)?,
    })
}
