//! What a server serves, and on what terms.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brim_accounting::Account;
use brim_batcher::Tenant;
use brim_meter::Prices;
use brim_step::Handshake;
use brim_upstream::{Address, FindShape, Hardware, ReadCounters, Wanted};

use crate::loader::Loader;

pub struct Settings {
    /// There is at least one.
    pub models: Vec<ModelSettings>,
    pub gateway: brim_gateway::Settings,
    /// For the local models of each device.
    pub max_loaded_bytes: Option<usize>,
    /// Whether to refuse new requests while the ledger can't be written.
    pub needs_ledger: bool,
}

#[derive(Clone)]
pub struct ModelSettings {
    /// `None` stands for the upstream's own.
    pub name: Option<String>,
    pub aliases: Vec<String>,
    /// If a reload changes this, the model is started anew.
    pub identity: String,
    pub source: Source,
}

#[derive(Clone)]
pub enum Source {
    Local(LocalSettings),
    Upstream(UpstreamSettings),
}

#[derive(Clone, Copy)]
pub struct LocalTerms {
    pub batching: brim_batcher::Settings,
    pub prices: Prices,
}

/// Defaults depend on the engine, once there is one. It fails if that engine can't keep to the terms.
type TermsOf = dyn Fn(Option<&Handshake>) -> Result<LocalTerms> + Send + Sync;

#[derive(Clone)]
pub struct LocalSettings {
    /// Models that name the same device share it.
    pub device: String,
    pub loader: Arc<dyn Loader>,
    pub terms: Arc<TermsOf>,
    pub is_on_demand: bool,
    pub unload_after: Option<Duration>,
    pub step_timeout: Duration,
    /// The branch, tag or commit that was asked for.
    pub asked_revision: Option<String>,
}

#[derive(Clone)]
pub struct UpstreamSettings {
    /// There is at least one.
    pub replicas: Vec<ReplicaSettings>,
    pub key: Option<String>,
    /// With no names, every model that the first replica lists is served.
    pub wanted: Wanted,
    pub find_shape: FindShape,
    pub batching: brim_batcher::Settings,
}

#[derive(Clone)]
pub struct ReplicaSettings {
    pub address: Address,
    pub hardware: Hardware,
    pub prices: Prices,
    /// Starts reading its device's counters, if it has any.
    pub counters: Arc<dyn Fn() -> Result<Option<ReadCounters>> + Send + Sync>,
}

impl Settings {
    pub(crate) fn accounting(&self) -> brim_accounting::Settings {
        brim_accounting::Settings {
            tenants: self.gateway.access.accounts.values().cloned().collect(),
            needs_ledger: self.needs_ledger,
        }
    }

    pub(crate) fn tenants(&self) -> Vec<Tenant> {
        self.gateway.access.accounts.values().map(tenant).collect()
    }
}

/// What a scheduler needs to know of an account.
pub fn tenant(account: &Account) -> Tenant {
    Tenant {
        name: account.tenant.clone(),
        weight: account.weight,
    }
}
