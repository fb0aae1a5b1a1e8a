//! Listeners, keys, the map of models, and one folder for each protocol.
//!
//! A protocol reads its request into a [`brim_backend::Request`], calls `Gateway::generate`, and
//! writes the events that come back. It never learns which backend serves the model. Its routes are
//! merged in `http.rs`, and keys are read in `access.rs`.

mod access;
mod admin;
mod answer;
mod anthropic;
mod body;
mod conversation;
mod cors;
mod dashboard;
mod gateway;
mod grpc;
mod http;
mod listener;
mod models;
mod openai;
mod serve;
mod settings;
mod targets;
mod wrong_keys;

pub use access::{Access, KeyHash, Role, hash_key};
pub use cors::CorsOrigin;
pub use gateway::Gateway;
pub use models::{AnyBackend, ServedModel};
pub use serve::{Listeners, Stop, serve};
pub use settings::{Limits, Settings, Tls};
