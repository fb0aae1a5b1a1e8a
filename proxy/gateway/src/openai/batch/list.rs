//! OpenAI's lists, which are read a page at a time.

use axum::Json;
use axum::extract::Query;
use axum::extract::rejection::QueryRejection;
use brim_backend::{Error, ErrorKind, within};
use brim_jobs::Page;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub type Asked = Result<Query<Listing>, QueryRejection>;

#[derive(Deserialize)]
pub struct Listing {
    after: Option<String>,
    limit: Option<u32>,
    order: Option<String>,
    pub purpose: Option<String>,
}

impl Listing {
    pub fn read(asked: Asked, usual_limit: u32, most: u32) -> Result<Self, Error> {
        let Query(mut listing) =
            asked.map_err(|rejection| Error::new(ErrorKind::Invalid, rejection.body_text()))?;
        let in_words = format!("from 1 to {most}");
        listing.limit = within("limit", listing.limit, 1..=most, &in_words)?.or(Some(usual_limit));
        match listing.order.as_deref() {
            None | Some("asc" | "desc") => Ok(listing),
            Some(_) => Err(Error::invalid("order", "must be asc or desc")),
        }
    }

    /// It has one item too many, which tells whether there are more.
    pub fn page(&self) -> Page {
        Page {
            after: self.after.clone().filter(|id| !id.is_empty()),
            limit: self.limit.unwrap_or_default() + 1,
            is_ascending: self.order.as_deref() == Some("asc"),
        }
    }

    pub fn write(&self, items: &[impl Serialize]) -> Json<Value> {
        let shown = items.iter().take(self.limit.unwrap_or_default() as usize);
        let data = Vec::from_iter(shown.map(|item| json!(item)));
        let id = |item: Option<&Value>| item.map(|item| item["id"].clone());
        Json(json!({
            "object": "list",
            "first_id": id(data.first()),
            "last_id": id(data.last()),
            "has_more": items.len() > data.len(),
            "data": data,
        }))
    }
}
