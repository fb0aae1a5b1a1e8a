//! The whole proxy over real sockets, in front of an engine that says what a test tells it to.

#![allow(clippy::unwrap_used)]

mod access;
mod admission;
mod batch;
mod choices;
mod dashboard;
mod forms;
mod fuzz;
mod grammars;
mod grpc;
mod histories;
mod ledger;
mod lifecycle;
mod load;
mod messages;
mod metrics;
mod models;
mod pooling;
mod receipts;
mod requests;
mod responses;
mod rig;
mod scripted;
mod tenants;
mod text;
mod tokenizers;
mod tools;
mod upstreams;
mod vllm;
