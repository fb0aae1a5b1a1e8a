//! All the items that a request continues from: a stored response's, and then its own.

use std::collections::HashSet;
use std::sync::Arc;

use brim_backend::{Error, MAX_MESSAGES};

use super::input::InputItem;
use super::item::{self, Item, Kind};
use super::store::{NOT_STORED, TenantStore};
use crate::openai::body::MAX_BODY_BYTES;

#[derive(Default)]
pub struct History {
    /// No two have one id, or a client that pages through them would never finish.
    pub items: Vec<Arc<Item>>,
    /// Of the items that came from the store, and not in the body.
    pub recalled_bytes: usize,
    bytes: usize,
    ids: HashSet<String>,
    call_ids: HashSet<String>,
}

impl History {
    pub fn gather(
        store: &TenantStore,
        previous_id: Option<&str>,
        input: Vec<InputItem>,
    ) -> Result<Self, Error> {
        let mut history = Self::default();
        if let Some(id) = previous_id {
            let previous = store.find(id).ok_or_else(|| {
                let problem = format!("there is no response {id:.80}; {NOT_STORED}");
                Error::invalid("previous_response_id", problem)
            })?;
            for item in previous.input.iter().chain(&previous.output) {
                history.recall(item.clone())?;
            }
        }
        for (index, given) in input.into_iter().enumerate() {
            match given {
                InputItem::Given(item) => {
                    history.check_call(index, &item)?;
                    history.push(item.into())?;
                }
                InputItem::Reference(id) => {
                    history.recall(referenced(store, &id).ok_or_else(|| {
                        let problem = format!("no response has the item {id:.80}; {NOT_STORED}");
                        Error::invalid(&format!("input[{index}].id"), problem)
                    })?)?;
                }
            }
        }
        Ok(history)
    }

    fn check_call(&self, index: usize, item: &Item) -> Result<(), Error> {
        match &item.kind {
            Kind::CallOutput { call_id, .. } if !self.call_ids.contains(call_id) => {
                let problem = format!(
                    "no earlier call has the id {call_id:.80}; send the call too, or set previous_response_id"
                );
                Err(Error::invalid(&format!("input[{index}].call_id"), problem))
            }
            _ => Ok(()),
        }
    }

    fn recall(&mut self, item: Arc<Item>) -> Result<(), Error> {
        self.recalled_bytes += item.bytes();
        self.push(item)
    }

    fn push(&mut self, mut item: Arc<Item>) -> Result<(), Error> {
        self.bytes += item.bytes();
        if self.items.len() == MAX_MESSAGES || self.bytes > MAX_BODY_BYTES {
            let problem = format!(
                "the conversation is over the limit of {MAX_MESSAGES} items or {} MiB",
                MAX_BODY_BYTES >> 20
            );
            return Err(Error::invalid("input", problem));
        }
        if !self.ids.insert(item.id.clone()) {
            Arc::make_mut(&mut item).id = item.kind.new_id();
        }
        if let Kind::Call { call_id, .. } = &item.kind {
            self.call_ids.insert(call_id.clone());
        }
        self.items.push(item);
        Ok(())
    }
}

fn referenced(store: &TenantStore, id: &str) -> Option<Arc<Item>> {
    let (response, index) = item::place_of(id)?;
    let found = store.get(response)?.output.get(index).cloned();
    found.filter(|item| item.id == id)
}
