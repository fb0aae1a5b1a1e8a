//! A page of a stored response's input items.

use std::sync::Arc;

use brim_backend::{Error, within};
use serde::Deserialize;
use serde_json::{Value, json};

use super::item::Item;

#[derive(Deserialize)]
pub struct Page {
    after: Option<String>,
    limit: Option<usize>,
    order: Option<Order>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Order {
    Asc,
    Desc,
}

impl Page {
    pub fn of(&self, items: &[Arc<Item>]) -> Result<Value, Error> {
        let limit = within("limit", self.limit, 1..=100, "from 1 to 100")?.unwrap_or(20);
        let mut items = Vec::from_iter(items);
        if self.order != Some(Order::Asc) {
            items.reverse();
        }
        let start = match &self.after {
            None => 0,
            Some(id) => {
                let place = items.iter().position(|item| item.id == *id);
                let problem = || format!("this response has no input item {id:.80}");
                1 + place.ok_or_else(|| Error::invalid("after", problem()))?
            }
        };
        let page = &items[start..items.len().min(start + limit)];
        Ok(json!({
            "object": "list",
            "data": page.iter().map(|item| item.json()).collect::<Value>(),
            "first_id": page.first().map(|item| &item.id),
            "last_id": page.last().map(|item| &item.id),
            "has_more": start + limit < items.len(),
        }))
    }
}
