//! From a config to the settings that can change while a server runs.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brim_batcher::Tenant;
use brim_gateway::{KeyHash, Settings};
use brim_meter::Targets;
use brim_step::{Capacity, DeviceKind, Handshake};

use crate::config::Config;
use crate::{model, prices};

const MAX_NAME_CHARACTERS: usize = 128;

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

pub fn tenants(config: &Config) -> Result<HashMap<KeyHash, Tenant>> {
    let mut tenants: HashMap<KeyHash, Tenant> = HashMap::new();
    let mut weights = HashMap::new();
    for (number, listed) in (1..).zip(&config.tenants) {
        let name = listed
            .name
            .as_deref()
            .map(str::trim)
            .filter(|name| !name.is_empty());
        let name = name.with_context(|| format!("[[tenants]] number {number} has no name"))?;
        ensure!(
            name.chars().count() <= MAX_NAME_CHARACTERS,
            "the name of [[tenants]] number {number} is over the limit of {MAX_NAME_CHARACTERS} characters"
        );
        let key = listed
            .api_key_sha256
            .with_context(|| format!("the tenant {name} has no api_key_sha256"))?;
        // A tenant may be listed once for each of its keys.
        let weight = listed
            .weight
            .map(f64::from)
            .or(weights.get(name).copied())
            .unwrap_or(1.0);
        ensure!(
            *weights.entry(name).or_insert(weight) == weight,
            "the tenant {name} is listed with two weights"
        );
        if let Some(other) = tenants.insert(
            key.0,
            Tenant {
                name: name.into(),
                weight,
            },
        ) {
            ensure!(
                *other.name == *name,
                "the tenants {} and {name} have the same key",
                other.name
            );
        }
    }
    Ok(tenants)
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
        prices: prices::prices(config, &engine.device.kind)?,
        ledger: None,
        needs_ledger: config
            .ledger
            .on_failure
            .is_some_and(|choice| choice.refuses),
        tenants: tenants(config)?,
        reader_timeout: server
            .reader_timeout_ms
            .map_or(Duration::from_secs(60), Into::into),
    })
}
