//! Wires a gateway, a runtime and accounting into one server. It is a library so that tests and
//! examples run the same wiring as the program.

use std::time::Duration;

use anyhow::Result;
use brim_accounting::Accounting;
use brim_batcher::Batcher;
use brim_gateway::{Access, Gateway, Limits, Listeners, Stop, Tls};
use brim_meter::Prices;
use brim_runtime::{Model, Runtime};
use brim_step::Handshake;
use brim_workers::Workers;
use futures::{Stream, StreamExt, future, stream};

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

/// Serves until it is told to stop and then hands the model back, or until the engine fails for good.
/// Each of `reloads` replaces the settings, all but the model's name and the ledger.
pub async fn serve(
    model: Model,
    settings: Settings,
    listeners: Listeners,
    reloads: impl Stream<Item = Result<Settings>>,
    stops: impl Stream<Item = Stop>,
) -> Result<Model> {
    let (name, engine) = (&settings.model_name, model.engine.handshake().clone());
    let workers = Workers::default();
    let batcher = Batcher::new(engine.clone(), settings.batching, model.step_time.clone());
    let (accounting, reporter) = Accounting::start(
        brim_runtime::deployment(name, &engine, &batcher),
        settings.accounting(&engine),
        settings.ledger.clone(),
    )?;
    let (runtime, step_thread) = Runtime::start(
        name.clone(),
        model,
        batcher,
        settings.runtime(),
        reporter,
        workers.clone(),
    )?;
    let gateway = Gateway::new(
        vec![runtime.clone()],
        accounting.clone(),
        workers,
        settings.gateway(),
    );

    let reload = |new: Result<Settings>| {
        let new = new?;
        gateway.settings().access.check_successor(&new.access)?;
        runtime.configure(new.runtime());
        accounting.configure(new.accounting(&engine));
        gateway.configure(new.gateway());
        anyhow::Ok(())
    };
    let reloading = reloads.chain(stream::pending()).for_each(|new| {
        match reload(new) {
            Ok(()) => tracing::info!("reloaded the config"),
            Err(error) => {
                accounting.count_failed_reload();
                tracing::error!("keeping the old config: {error:#}");
            }
        }
        future::ready(())
    });
    tokio::select! {
        served = brim_gateway::serve(&gateway, listeners, stops) => served?,
        () = reloading => unreachable!("the stream of reloads has no end"),
    }
    step_thread.join()
}

impl Settings {
    fn gateway(&self) -> brim_gateway::Settings {
        brim_gateway::Settings {
            access: self.access.clone(),
            limits: self.limits,
            tls: self.tls.clone(),
        }
    }

    fn runtime(&self) -> brim_runtime::Settings {
        let tenants = self.access.accounts.values().map(brim_runtime::tenant);
        brim_runtime::Settings {
            batching: self.batching,
            tenants: tenants.collect(),
            reader_timeout: self.limits.reader_timeout,
            step_timeout: self.step_timeout,
        }
    }

    fn accounting(&self, engine: &Handshake) -> brim_accounting::Settings {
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
