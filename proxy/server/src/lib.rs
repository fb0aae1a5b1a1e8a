//! A whole server: its models behind one gateway, with their books.
//!
//! Settings are applied in two stages, at start-up and at each reload. First whatever is slow or can fail is
//! done, beside the models that are serving (`prepare`). Then the result takes their place (`models`).

mod loader;
mod local;
mod models;
mod place;
mod prepare;
mod settings;

use std::sync::Arc;

use anyhow::Result;
use brim_accounting::Accounting;
use brim_gateway::{Gateway, Listeners, Stop};
use brim_workers::Workers;
use futures::{Stream, StreamExt};

pub use loader::{Lent, Loader, on_own_thread};
use models::Models;
pub use settings::{
    LocalSettings, LocalTerms, ModelSettings, ReplicaSettings, Settings, Source, UpstreamSettings,
    tenant,
};

pub struct Server {
    models: Models,
    accounting: Arc<Accounting>,
    gateway: Arc<Gateway>,
}

impl Server {
    /// Resolves once every model is ready, but for those that load on demand.
    pub async fn start(
        mut settings: Settings,
        ledger: Option<brim_ledger::Options>,
    ) -> Result<Self> {
        let mut models = Models::new(Workers::default());
        let prepared = models.prepare(&mut settings).await?;
        // A model that has since been removed counts as the others do.
        let is_charged = |name: &str| {
            let own = prepared.iter().find(|model| model.name == name);
            own.map_or_else(
                || prepared.iter().any(|model| model.has_rates()),
                |model| model.has_rates(),
            )
        };
        let accounting = Accounting::start(settings.accounting(), ledger, is_charged)?;
        let served = models.replace(prepared, &settings, &accounting)?;
        let gateway = Gateway::new(
            served,
            accounting.clone(),
            models.workers.clone(),
            settings.gateway,
        );
        Ok(Self {
            models,
            accounting,
            gateway,
        })
    }

    /// Turns on files and batch jobs.
    pub fn take_jobs(&self, options: brim_jobs::Options) {
        self.gateway.take_jobs(options);
    }

    /// Serves until it is told to stop, or until an engine fails for good.
    pub async fn serve(
        mut self,
        listeners: Listeners,
        reloads: impl Stream<Item = Result<Settings>>,
        stops: impl Stream<Item = Stop>,
    ) -> Result<()> {
        let gateway = self.gateway.clone();
        let reloading = async {
            let mut reloads = std::pin::pin!(reloads);
            while let Some(new) = reloads.next().await {
                match self.reload(new).await {
                    Ok(()) => tracing::info!("reloaded the config"),
                    Err(error) => {
                        self.accounting.reject_config(format!("{error:#}"));
                        tracing::error!("keeping the old config: {error:#}");
                    }
                }
            }
            std::future::pending().await
        };
        tokio::select! {
            served = brim_gateway::serve(&gateway, listeners, stops) => served?,
            () = reloading => {}
        }
        self.models.check_engines()
    }

    async fn reload(&mut self, new: Result<Settings>) -> Result<()> {
        let mut new = new?;
        self.gateway
            .settings()
            .access
            .check_successor(&new.gateway.access)?;
        let prepared = self.models.prepare(&mut new).await?;
        let served = self.models.replace(prepared, &new, &self.accounting)?;
        self.accounting.configure(new.accounting());
        self.gateway.configure(served, new.gateway);
        self.models.retire_replaced();
        Ok(())
    }
}
