//! A tenant, and what it may ask for.

use std::sync::Arc;
use std::time::Duration;

use brim_backend::{Error, ErrorKind};

#[derive(Clone, Debug)]
pub struct Account {
    pub tenant: Arc<str>,
    /// Its share of the device is this over the sum for all tenants that have work.
    pub weight: f64,
    pub quota: Quota,
}

impl Default for Account {
    /// Everyone's account, on a server with no tenants.
    fn default() -> Self {
        Self {
            tenant: "default".into(),
            weight: 1.0,
            quota: Quota::default(),
        }
    }
}

/// In the order of the batcher's classes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum ServiceTier {
    Priority,
    #[default]
    Default,
    Flex,
}

impl ServiceTier {
    pub const ALL: [Self; 3] = [Self::Priority, Self::Default, Self::Flex];

    pub fn name(self) -> &'static str {
        ["priority", "default", "flex"][self as usize]
    }

    /// From any of OpenAI's tiers. `None` for one that leaves the choice to the server.
    fn named(name: &str) -> Result<Option<Self>, Error> {
        match &*name.trim().to_ascii_lowercase() {
            "" | "auto" | "scale" => Ok(None),
            "priority" | "fast" | "ultrafast" => Ok(Some(Self::Priority)),
            "default" => Ok(Some(Self::Default)),
            "flex" => Ok(Some(Self::Flex)),
            _ => Err(Error::invalid(
                "service_tier",
                format!("must be priority, default or flex, not {name:.40}"),
            )),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quota {
    pub requests_per_minute: Option<f64>,
    pub max_concurrent: Option<usize>,
    pub max_usd_per_day: Option<f64>,
    pub max_usd_per_month: Option<f64>,
    pub classes: Option<Vec<ServiceTier>>,
    /// The only models that it may use, by their names.
    pub models: Option<Vec<String>>,
    pub min_ttft: Option<Duration>,
    pub min_tpot: Option<Duration>,
}

impl Quota {
    pub fn allows(&self, model: &str) -> bool {
        (self.models.as_ref()).is_none_or(|models| models.iter().any(|name| name == model))
    }

    pub(crate) fn has_budget(&self) -> bool {
        self.max_usd_per_day.or(self.max_usd_per_month).is_some()
    }

    /// A request that names no tier gets the default one, or else the lowest that is allowed.
    pub(crate) fn service_tier(&self, tier: &str) -> Result<ServiceTier, Error> {
        let named = ServiceTier::named(tier)?;
        let asked = named.unwrap_or_default();
        let allowed = self.classes.as_deref().unwrap_or(&ServiceTier::ALL);
        match allowed.iter().max() {
            _ if allowed.contains(&asked) => Ok(asked),
            Some(&lowest) if named.is_none() => Ok(lowest),
            _ => {
                let names: Vec<_> = allowed.iter().map(|class| class.name()).collect();
                Err(Error::in_field(
                    ErrorKind::Forbidden,
                    "service_tier",
                    format!("this tenant's classes are {}", names.join(", ")),
                ))
            }
        }
    }
}
