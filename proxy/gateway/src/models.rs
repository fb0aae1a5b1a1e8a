//! The map of models: which name leads to which backend, and who may see it.

use std::sync::Arc;

use brim_accounting::{Books, RequestTracker};
use brim_backend::{Backend, Error, ErrorKind};

use crate::access::Caller;

pub type AnyBackend = Arc<dyn Backend<Tracker = RequestTracker>>;

#[derive(Clone)]
pub struct ServedModel {
    pub name: String,
    /// Other names that clients may ask for.
    pub aliases: Vec<String>,
    pub backend: AnyBackend,
    /// Where its requests are booked, unless the backend moves them to a replica's.
    pub books: Arc<Books>,
}

/// There is at least one.
pub struct Models(pub Vec<ServedModel>);

impl Models {
    /// To a tenant, a model that it may not use does not exist.
    pub fn visible<'a>(&'a self, caller: &'a Caller) -> impl Iterator<Item = &'a ServedModel> {
        let quota = caller.account().ok().map(|account| &account.quota);
        (self.0.iter()).filter(move |model| quota.is_none_or(|quota| quota.allows(&model.name)))
    }

    /// With no name, the first.
    pub fn find<'a>(
        &'a self,
        caller: &'a Caller,
        name: Option<&str>,
    ) -> Result<&'a ServedModel, Error> {
        let asked = name.unwrap_or_default();
        let is_asked = |model: &&ServedModel| {
            asked.is_empty()
                || model.name == asked
                || model.aliases.iter().any(|alias| alias == asked)
        };
        self.visible(caller).find(is_asked).ok_or_else(|| {
            let served = Vec::from_iter(self.visible(caller).map(|model| &*model.name)).join(", ");
            let problem = format!("{asked:.200} is not served here; this server has {served}");
            Error::in_field(ErrorKind::UnknownModel, "model", problem)
        })
    }
}
