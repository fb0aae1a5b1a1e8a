//! The slow half of applying settings: loading models, and asking upstreams what they serve. Nothing that is
//! being served changes here.

use std::sync::{Arc, Weak};

use anyhow::{Context, Result, ensure};
use brim_meter::{PriceSource, Prices};
use brim_upstream::{Connected, Server, Wanted};

use crate::local::Setup;
use crate::models::{Backend, Models, Prepared, Ready};
use crate::place::Place;
use crate::settings::{
    LocalSettings, ModelSettings, ReplicaSettings, Settings, Source, UpstreamSettings,
};

impl Models {
    /// It takes the models out of `settings`, and gives the tenants' lists of models their proper names.
    pub async fn prepare(&mut self, settings: &mut Settings) -> Result<Vec<Prepared>> {
        let (mut prepared, are_several) = (Vec::new(), settings.models.len() > 1);
        for model in std::mem::take(&mut settings.models) {
            let name = model.name.clone().filter(|_| are_several);
            let done = self.prepare_one(model, settings, &mut prepared).await;
            done.map_err(|error| {
                name.into_iter().fold(error, |error, name| {
                    error.context(format!("can't serve {name}"))
                })
            })?;
        }
        for account in settings.gateway.access.accounts.values_mut() {
            for name in account.quota.models.iter_mut().flatten() {
                match prepared
                    .iter()
                    .find(|model| model.name == *name || model.aliases.contains(name))
                {
                    Some(model) => name.clone_from(&model.name),
                    None => tracing::warn!(
                        "the tenant {} may use {name}, which is not served",
                        account.tenant
                    ),
                }
            }
        }
        let mut new = prepared
            .iter()
            .filter(|model| self.find(&model.name, &model.identity).is_none());
        if let Some(prices) = new.find_map(|model| {
            Some(model.prices()).filter(|prices| prices.source == PriceSource::Example)
        }) {
            let price = prices.usd_per_hour;
            tracing::info!(
                "costs use an example price of ${price:.2} an hour; set cost.usd_per_hour to yours"
            );
        }
        Ok(prepared)
    }

    async fn prepare_one(
        &mut self,
        model: ModelSettings,
        all: &Settings,
        prepared: &mut Vec<Prepared>,
    ) -> Result<()> {
        let ModelSettings {
            name,
            aliases,
            identity,
            source,
        } = model;
        let (name, ready) = match source {
            Source::Upstream(settings) if settings.wanted.names.is_empty() => {
                return self.discover(name, identity, settings, prepared).await;
            }
            Source::Upstream(settings) => {
                let name = name.unwrap_or_default();
                let replicas = self.connect(&name, &identity, &settings).await?;
                (name, Ready::Upstream(settings.into(), replicas))
            }
            Source::Local(settings) => {
                let name = name.unwrap_or_default();
                let mut ready = self.load(&name, &identity, settings, all).await?;
                share_price(&mut ready, prepared);
                (name, ready)
            }
        };
        prepared.push(Prepared {
            name,
            aliases,
            identity,
            ready,
        });
        Ok(())
    }

    async fn load(
        &mut self,
        name: &str,
        identity: &str,
        settings: LocalSettings,
        all: &Settings,
    ) -> Result<Ready> {
        let (place, limit, mut loaded) = (self.place(&settings.device), all.max_loaded_bytes, None);
        let (bytes, engine) = match self.find(name, identity) {
            Some(Backend::Local(local)) => (local.setup().bytes, local.engine()),
            _ => {
                // A model that loads later is checked now, so that a mistake in its name is found at once.
                let bytes = match settings.is_on_demand || limit.is_some() {
                    true => settings.loader.bytes().await?,
                    false => 0,
                };
                let [needed, most] = [bytes, limit.unwrap_or(bytes)].map(|bytes| bytes >> 20);
                ensure!(
                    needed <= most,
                    "it needs {needed} MiB, and server.max_loaded_mib is {most}"
                );
                if !settings.is_on_demand {
                    let (memory, _loading) = place.make_room(bytes, limit).await?;
                    loaded = Some(Box::new((
                        settings.loader.load(place.turn.clone()).await?,
                        memory,
                    )));
                }
                (
                    bytes,
                    loaded
                        .as_ref()
                        .map(|loaded| loaded.0.engine.handshake().clone()),
                )
            }
        };
        let terms = (settings.terms)(engine.as_ref())?;
        let setup = Setup {
            settings,
            terms,
            tenants: all.tenants(),
            reader_timeout: all.gateway.limits.reader_timeout,
            bytes,
            max_loaded_bytes: limit,
        };
        Ok(Ready::Local(setup.into(), place, loaded))
    }

    /// Every model that an upstream lists. `name` is for the only one.
    async fn discover(
        &mut self,
        name: Option<String>,
        identity: String,
        settings: UpstreamSettings,
        prepared: &mut Vec<Prepared>,
    ) -> Result<()> {
        // It is held until its models hold it.
        let server = self.server(&settings.replicas[0], &settings.key)?;
        // A model that takes another's place under the same name is a new one.
        let prefix = format!("{identity} ");
        let served = Vec::from_iter(self.served.iter().filter_map(|model| {
            let id = model.identity.strip_prefix(&prefix)?;
            Some((id.to_owned(), model.aliases.clone()))
        }));
        let listed: Vec<_> = match server.list().await {
            Ok(listed) => listed
                .into_iter()
                .map(|model| (model.id, model.aliases))
                .collect(),
            Err(error) if served.is_empty() => return Err(error),
            // An upstream that is down must not hold up a change of keys or prices.
            Err(_) => served,
        };
        let is_only = listed.len() == 1;
        if !is_only && (name.is_some() || settings.wanted.shape_from.is_some()) {
            tracing::warn!(
                "the upstream lists several models, so --model and --served-model-name don't apply; list them in [[models]]"
            );
        }
        for (id, aliases) in listed {
            let name = name.clone().filter(|_| is_only).unwrap_or(id.clone());
            let identity = format!("{prefix}{id}");
            let wanted = Wanted {
                names: vec![id],
                or_the_only_one: false,
                shape_from: settings.wanted.shape_from.clone().filter(|_| is_only),
            };
            let settings = UpstreamSettings {
                wanted,
                ..settings.clone()
            };
            let replicas = self.connect(&name, &identity, &settings).await?;
            let ready = Ready::Upstream(settings.into(), replicas);
            prepared.push(Prepared {
                name,
                aliases,
                identity,
                ready,
            });
        }
        Ok(())
    }

    /// None for a model that is being served. A replica that is down is asked again once it is up.
    async fn connect(
        &mut self,
        name: &str,
        identity: &str,
        settings: &UpstreamSettings,
    ) -> Result<Vec<Connected>> {
        let mut connected = Vec::new();
        if self.find(name, identity).is_some() {
            return Ok(connected);
        }
        for replica in &settings.replicas {
            let (server, mut facts) = (self.server(replica, &settings.key)?, None);
            if server.is_up().await {
                facts = Some(
                    server
                        .describe(
                            &server.list().await?,
                            &settings.wanted,
                            &settings.find_shape,
                        )
                        .await?,
                );
            }
            connected.push(Connected {
                server,
                hardware: replica.hardware.clone(),
                prices: replica.prices,
                facts,
            });
        }
        Ok(connected)
    }

    /// Models at one address share it, so that its time is billed once.
    fn server(&mut self, replica: &ReplicaSettings, key: &Option<String>) -> Result<Arc<Server>> {
        let known = self.servers.get(&replica.address).and_then(Weak::upgrade);
        if let Some(server) = known.filter(|server| server.has_key(key.as_deref())) {
            return Ok(server);
        }
        let counters = (replica.counters)().context("can't read the device's counters")?;
        let server = Server::start(
            replica.address.clone(),
            key.clone(),
            replica.prices,
            counters,
        )?;
        self.servers.retain(|_, server| server.strong_count() > 0);
        self.servers
            .insert(replica.address.clone(), Arc::downgrade(&server));
        Ok(server)
    }

    fn place(&mut self, device: &str) -> Arc<Place> {
        let mut places = Vec::from_iter(self.places.iter().filter_map(Weak::upgrade));
        let index = places
            .iter()
            .position(|place| place.name == device)
            .unwrap_or(places.len());
        if index == places.len() {
            places
                .push(Place::new(device, places.iter().all(|place| place.label.is_some())).into());
        }
        self.places = places.iter().map(Arc::downgrade).collect();
        places.swap_remove(index)
    }
}

/// A device has one price, though its models' examples might differ.
fn share_price(ready: &mut Ready, others: &[Prepared]) {
    let Ready::Local(setup, place, _) = ready else {
        return;
    };
    let neighbour = others.iter().find(|other| match &other.ready {
        Ready::Local(_, theirs, _) => Arc::ptr_eq(theirs, place),
        Ready::Upstream(..) => false,
    });
    if let Some(neighbour) = neighbour {
        let rates = setup.terms.prices.rates;
        setup.terms.prices = Prices {
            rates,
            ..neighbour.prices()
        };
    }
}
