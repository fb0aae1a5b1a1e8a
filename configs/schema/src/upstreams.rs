//! From a model's `upstream` keys to its replicas.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use brim_engine::Monitor;
use brim_server::{ReplicaSettings, UpstreamSettings};
use brim_step::{DeviceKind, RatedCard};
use brim_upstream::{Address, FindShape, Hardware, ReadCounters, Wanted};

use crate::models::Served;
use crate::{Several, Url, prices, settings};

pub fn check(Served { entry, .. }: &Served, urls: &[Url]) -> Result<()> {
    ensure!(!urls.is_empty(), "upstream has no URL");
    for (index, Url(address)) in urls.iter().enumerate() {
        ensure!(
            urls[..index].iter().all(|other| other.0 != *address),
            "upstream has {address} twice"
        );
    }
    let lengths = [
        entry.gpu_index.as_ref().map(|list| list.0.len()),
        entry.dcgm_url.as_ref().map(|list| list.0.len()),
    ];
    ensure!(
        lengths
            .into_iter()
            .flatten()
            .all(|length| length == 1 || length == urls.len()),
        "gpu_index and dcgm_url need one item, or one for each replica"
    );
    key(entry.upstream_key_env.as_deref()).map(drop)
}

/// An error does not quote the name, which may be the key itself.
fn key(variable: Option<&str>) -> Result<Option<String>> {
    let read = |name| {
        std::env::var(name)
            .ok()
            .context("upstream_key_env names a variable that is not set")
    };
    let key = variable.map(read).transpose()?;
    Ok(key
        .map(|key| key.trim().to_owned())
        .filter(|key| !key.is_empty()))
}

/// `is_listed` says that it is one of `[[models]]`, and not every model of `server.upstream`.
pub fn settings(
    served: &Served,
    urls: &[Url],
    is_listed: bool,
    find_shape: &FindShape,
) -> Result<UpstreamSettings> {
    let Served {
        name,
        entry,
        config,
    } = served;
    let names = match &entry.upstream_model {
        Some(own) => vec![own.0.clone()],
        None => name
            .iter()
            .chain(&entry.model)
            .filter(|_| is_listed)
            .cloned()
            .collect(),
    };
    let mut batching = settings::batching(config, true);
    batching.max_sequences = config.batching.max_sequences.map_or(usize::MAX, Into::into);
    let replica =
        |(index, Url(address)): (usize, &Url)| replica(served, address, index, urls.len());
    Ok(UpstreamSettings {
        replicas: urls
            .iter()
            .enumerate()
            .map(replica)
            .collect::<Result<_>>()?,
        key: key(entry.upstream_key_env.as_deref())?,
        wanted: Wanted {
            names,
            or_the_only_one: entry.upstream_model.is_none(),
            shape_from: entry.model.clone(),
        },
        find_shape: find_shape.clone(),
        batching,
    })
}

fn replica(
    Served { entry, config, .. }: &Served,
    address: &Address,
    index: usize,
    replicas: usize,
) -> Result<ReplicaSettings> {
    fn own<T: Clone>(list: &Option<Several<T>>, index: usize) -> Option<T> {
        list.as_ref()
            .and_then(|list| list.0.get(index).or(list.0.first()).cloned())
    }
    let given_index = own(&entry.gpu_index, index).map(|index| usize::from(index) as u32);
    let shared_exporter = config.engine.dcgm_url.clone().filter(|_| replicas == 1);
    let exporter = own(&entry.dcgm_url, index)
        .map(|url| url.0.to_string())
        .or(shared_exporter);
    let (is_here, gpu_index) = (address.is_on_this_machine(), given_index.unwrap_or(0));
    // Which card one of several replicas has can't be guessed.
    let card = (is_here && (replicas == 1 || given_index.is_some()))
        .then(|| Monitor::card(gpu_index))
        .flatten();
    // A local address may be a tunnel to another card.
    let card = card.filter(|(name, _)| {
        entry
            .gpu
            .is_none_or(|given| RatedCard::named(name) == Some(given.0))
    });
    let rated = entry
        .gpu
        .map(|given| given.0)
        .or(card.as_ref().and_then(|(name, _)| RatedCard::named(name)));
    let is_this_cpu =
        is_here && card.is_none() && rated.is_none() && exporter.is_none() && given_index.is_none();
    let example = match (rated, is_this_cpu) {
        (Some(card), _) => brim_planner::Spec::from(card).example_prices(),
        (_, true) => prices::example(
            "",
            &DeviceKind::Cpu {
                threads: (settings::target(config).threads / replicas).max(1),
            },
        ),
        (_, false) => prices::example(
            "",
            &DeviceKind::Gpu {
                uuid: String::new(),
            },
        ),
    };
    let hardware = Hardware {
        name: (card.as_ref().map(|(name, _)| name.clone())).or(rated.map(|card| card.name.into())),
        is_gpu: !is_this_cpu,
        peaks: rated.map(|card| card.ceilings),
    };
    let counters = move || {
        let (has_rapl, uuid) = (
            is_this_cpu && replicas == 1,
            card.clone().map(|(_, uuid)| uuid),
        );
        if !has_rapl && uuid.is_none() && exporter.is_none() {
            return Ok(None);
        }
        let monitor = Monitor::beside(
            has_rapl,
            uuid,
            exporter.as_deref().map(|url| (url, gpu_index)),
        )?;
        Ok(Some(Box::new(move || monitor.read()) as ReadCounters))
    };
    Ok(ReplicaSettings {
        address: address.clone(),
        hardware,
        prices: prices::over(config, example)?,
        counters: Arc::new(counters),
    })
}
