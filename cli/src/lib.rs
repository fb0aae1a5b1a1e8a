//! Wires a gateway, a runtime and accounting into one server. It is a library so that tests and
//! examples run the same wiring as the program.

use anyhow::Result;
use brim_accounting::Accounting;
use brim_batcher::Batcher;
pub use brim_config::settings::Settings;
use brim_gateway::{Gateway, Listeners, Stop};
use brim_runtime::{Model, Runtime};
use brim_workers::Workers;
use futures::{Stream, StreamExt, future, stream};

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
