//! OpenAI's Responses API.
//!
//! A request's items become a chat, which the chat route's reader checks. The answer's events become
//! items again. The store keeps those, so that a later request can continue from them.

mod chat;
mod events;
mod fields;
mod history;
mod input;
mod item;
mod output;
mod page;
mod request;
mod routes;
mod store;
mod tools;
mod unsupported;
mod writer;

pub use routes::routes;
pub use store::ResponseStore;
