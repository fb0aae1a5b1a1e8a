//! From a config to a whole server's settings.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use brim_engine::{DeviceId, Monitor};
use brim_server::{Loader, LocalSettings, LocalTerms, ModelSettings, Settings, Source};
use brim_step::{DeviceKind, Handshake};
use brim_upstream::FindShape;

use crate::models::Served;
use crate::{Config, Load, Process, access, prices, settings, upstreams};

/// Finds the errors that need no engine, so that they come before a model loads.
pub fn check(config: &Config) -> Result<()> {
    gateway(config)?;
    let served = config.served()?;
    let mut first_on: HashMap<String, &Served> = HashMap::new();
    for model in &served {
        let name = model.name.as_deref().unwrap_or_default();
        let own = || {
            prices::configured(&model.config.cost).and(prices::rates(&model.config))?;
            model
                .entry
                .upstream
                .iter()
                .try_for_each(|urls| upstreams::check(model, &urls.0))
        };
        match config.models.is_empty() {
            true => own()?,
            false => own().with_context(|| format!("can't serve {name}"))?,
        }
        let places = match &model.entry.upstream {
            Some(urls) => urls.0.iter().map(|url| url.0.to_string()).collect(),
            None => vec![device(&model.config)],
        };
        for place in places {
            if let Some(first) = first_on.insert(place.clone(), model) {
                check_sharing([first, model], &place)?;
            }
        }
    }
    Ok(())
}

fn check_sharing(both: [&Served; 2], place: &str) -> Result<()> {
    let [one, other] = both.map(|model| model.name.as_deref().unwrap_or_default());
    let [ours, theirs] =
        both.map(|model| format!("{:?}", (&model.config.cost, &model.entry.upstream_key_env)));
    ensure!(
        ours == theirs,
        "{one} and {other} share {place}, so they need the same price, and the same key if it has one"
    );
    let is_gpu = both[0].entry.upstream.is_none()
        && ["cuda", "metal"].iter().any(|kind| place.starts_with(kind));
    ensure!(
        !is_gpu
            || both
                .iter()
                .all(|model| model.config.engine.kv_cache_mib.is_some()),
        "{one} and {other} share {place}, so each needs an engine.kv_cache_mib"
    );
    Ok(())
}

/// `loader` takes the config of one local model.
pub fn settings(
    config: &Config,
    loader: impl Fn(Config) -> Arc<dyn Loader>,
    find_shape: &FindShape,
) -> Result<Settings> {
    check(config)?;
    let model = |served: Served| {
        let Served {
            entry, config: own, ..
        } = &served;
        let started_by = (
            &own.server.model,
            &own.server.revision,
            &own.engine,
            entry.load,
        );
        let reached_by = (
            &entry.upstream,
            &entry.upstream_model,
            &entry.upstream_key_env,
            entry.gpu,
            &entry.gpu_index,
            &entry.dcgm_url,
        );
        let source = match &entry.upstream {
            Some(urls) => Source::Upstream(upstreams::settings(
                &served,
                &urls.0,
                !config.models.is_empty(),
                find_shape,
            )?),
            None => Source::Local(local(&served, loader(own.clone()))),
        };
        Ok(ModelSettings {
            identity: format!("{started_by:?} {reached_by:?}"),
            aliases: entry.aliases(),
            name: served.name,
            source,
        })
    };
    Ok(Settings {
        models: config
            .served()?
            .into_iter()
            .map(model)
            .collect::<Result<_>>()?,
        gateway: gateway(config)?,
        max_loaded_bytes: config
            .server
            .max_loaded_mib
            .map(|mib| usize::from(mib) << 20),
        needs_ledger: config
            .ledger
            .on_failure
            .is_some_and(|choice| choice.refuses),
    })
}

fn gateway(config: &Config) -> Result<brim_gateway::Settings> {
    Ok(brim_gateway::Settings {
        access: access::access(config)?,
        tls: settings::tls(config)?,
        limits: settings::limits(config)?,
    })
}

fn local(Served { entry, config, .. }: &Served, loader: Arc<dyn Loader>) -> LocalSettings {
    let own = config.clone();
    LocalSettings {
        device: device(config),
        loader,
        terms: Arc::new(move |engine| terms(&own, engine)),
        is_on_demand: entry.load == Some(Load::OnDemand),
        unload_after: entry.unload_after_ms.map(Into::into),
        step_timeout: settings::step_timeout(config),
        asked_revision: config.server.revision.clone(),
    }
}

/// The name under which models share it.
fn device(config: &Config) -> String {
    match (
        &config.engine.process,
        settings::target(config).first_choice(),
    ) {
        (Some(Process::Url(url)), _) => url.clone(),
        (_, DeviceId::Cpu) => "cpu".into(),
        (_, DeviceId::Cuda(ordinal)) => format!("cuda:{ordinal}"),
        (_, DeviceId::Metal) => "metal".into(),
    }
}

/// With no engine yet, they are those of the device that it will try first.
pub fn terms(config: &Config, engine: Option<&Handshake>) -> Result<LocalTerms> {
    let target = settings::target(config);
    let gpu = |name| {
        (
            name,
            DeviceKind::Gpu {
                uuid: String::new(),
            },
        )
    };
    let (name, kind) = match engine
        .map(|engine| &engine.device)
        .ok_or_else(|| target.first_choice())
    {
        Ok(device) => (device.name.clone(), device.kind.clone()),
        Err(DeviceId::Cpu) => (
            String::new(),
            DeviceKind::Cpu {
                threads: target.threads,
            },
        ),
        Err(DeviceId::Cuda(ordinal)) => gpu(Monitor::card(ordinal as u32).unwrap_or_default().0),
        Err(DeviceId::Metal) => gpu(String::new()),
    };
    let batching = settings::batching(config, matches!(kind, DeviceKind::Gpu { .. }));
    engine
        .map(|engine| settings::check_room(&batching, engine.capacity))
        .transpose()?;
    let prices = prices::over(config, prices::example(&name, &kind))?;
    Ok(LocalTerms { batching, prices })
}
