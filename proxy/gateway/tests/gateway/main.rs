//! The gateway over real sockets, in front of an engine that says what a test tells it to.

#![allow(clippy::unwrap_used)]

mod grpc;
mod ledger;
mod load;
mod receipts;
mod requests;
mod rig;
mod scripted;
mod tenants;
mod text;
mod tokenizers;
