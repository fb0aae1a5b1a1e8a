//! The models that are being served, and how a new set takes their place.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::{Result, anyhow};
use brim_accounting::{Accounting, Books};
use brim_gateway::{AnyBackend, ServedModel};
use brim_meter::Prices;
use brim_runtime::Model;
use brim_upstream::{Address, Connected, Server, Upstream};
use brim_workers::Workers;

use crate::local::{Local, Setup};
use crate::place::{Memory, Place};
use crate::settings::{Settings, UpstreamSettings};

pub struct Prepared {
    pub name: String,
    pub aliases: Vec<String>,
    pub identity: String,
    pub ready: Ready,
}

pub enum Ready {
    /// With the model if it is new and loads at the start.
    Local(Box<Setup>, Arc<Place>, Option<Box<(Model, Memory)>>),
    /// With its replicas if it is new.
    Upstream(Box<UpstreamSettings>, Vec<Connected>),
}

impl Prepared {
    /// Of its first device.
    pub fn prices(&self) -> Prices {
        match &self.ready {
            Ready::Local(setup, ..) => setup.terms.prices,
            Ready::Upstream(settings, _) => settings.replicas[0].prices,
        }
    }

    pub fn has_rates(&self) -> bool {
        self.prices().rates.is_some()
    }
}

#[derive(Clone)]
pub enum Backend {
    Local(Arc<Local>),
    Upstream(Arc<Upstream>),
}

pub struct Served {
    pub name: String,
    pub aliases: Vec<String>,
    pub identity: String,
    backend: Backend,
}

pub struct Models {
    pub workers: Workers,
    pub served: Vec<Served>,
    /// Their models own these two.
    pub places: Vec<Weak<Place>>,
    pub servers: HashMap<Address, Weak<Server>>,
    /// Those that the gateway has yet to let go of.
    replaced: Vec<Backend>,
}

impl Backend {
    /// One for each replica.
    fn books(&self) -> Vec<Arc<Books>> {
        match self {
            Self::Local(local) => vec![local.books.clone()],
            Self::Upstream(upstream) => upstream.books().cloned().collect(),
        }
    }

    fn any(&self) -> AnyBackend {
        match self.clone() {
            Self::Local(local) => local,
            Self::Upstream(upstream) => upstream,
        }
    }
}

impl Models {
    pub fn new(workers: Workers) -> Self {
        Self {
            workers,
            served: Vec::new(),
            places: Vec::new(),
            servers: HashMap::new(),
            replaced: Vec::new(),
        }
    }

    pub fn find(&self, name: &str, identity: &str) -> Option<&Backend> {
        let is_it = |model: &&Served| model.name == name && model.identity == identity;
        self.served.iter().find(is_it).map(|model| &model.backend)
    }

    /// Starts the models that are new, and gives the others their new terms. The result is for the gateway.
    pub fn replace(
        &mut self,
        prepared: Vec<Prepared>,
        settings: &Settings,
        accounting: &Accounting,
    ) -> Result<Vec<ServedModel>> {
        let start = |Prepared {
                         name,
                         aliases,
                         identity,
                         ready,
                     }| {
            let backend = self.start(
                &name,
                self.find(&name, &identity),
                ready,
                settings,
                accounting,
            )?;
            Ok(Served {
                name,
                aliases,
                identity,
                backend,
            })
        };
        let new = prepared.into_iter().map(start).collect::<Result<_>>()?;
        for old in std::mem::replace(&mut self.served, new) {
            if self.find(&old.name, &old.identity).is_none() {
                // At once, or two sets of books might have the same series.
                old.backend.books().iter().for_each(|books| books.retire());
                self.replaced.push(old.backend);
            }
        }
        let served = self.served.iter().map(|model| ServedModel {
            name: model.name.clone(),
            aliases: model.aliases.clone(),
            backend: model.backend.any(),
            books: model.backend.books().swap_remove(0),
        });
        Ok(served.collect())
    }

    /// Once no new request can reach them. An upstream's requests hold all that they need.
    pub fn retire_replaced(&mut self) {
        for backend in self.replaced.drain(..) {
            if let Backend::Local(local) = backend {
                tokio::spawn(local.retire());
            }
        }
    }

    /// Fails if one has failed for good.
    pub fn check_engines(&self) -> Result<()> {
        let failure = self.served.iter().find_map(|model| match &model.backend {
            Backend::Local(local) => local.failure(),
            Backend::Upstream(_) => None,
        });
        failure.map_or(Ok(()), |failure| Err(anyhow!(failure)))
    }

    fn start(
        &self,
        name: &str,
        running: Option<&Backend>,
        ready: Ready,
        all: &Settings,
        accounting: &Accounting,
    ) -> Result<Backend> {
        let workers = self.workers.clone();
        match ready {
            Ready::Local(setup, place, loaded) => {
                let local = match running {
                    Some(Backend::Local(local)) => local.clone(),
                    _ => Local::start(
                        name,
                        (*setup).clone(),
                        place,
                        loaded.map(|loaded| *loaded),
                        accounting,
                        workers,
                    )?,
                };
                local.configure(*setup);
                Ok(Backend::Local(local))
            }
            Ready::Upstream(own, replicas) => {
                let settings = || brim_upstream::Settings {
                    batching: own.batching,
                    tenants: all.tenants(),
                    reader_timeout: all.gateway.limits.reader_timeout,
                };
                let finding = (own.wanted.clone(), own.find_shape.clone());
                let upstream = match running {
                    Some(Backend::Upstream(upstream)) => upstream.clone(),
                    _ => Upstream::start(name, replicas, finding, settings(), accounting, workers)?
                        .into(),
                };
                upstream.configure(
                    settings(),
                    own.replicas.iter().map(|replica| replica.prices),
                );
                Ok(Backend::Upstream(upstream))
            }
        }
    }
}
