//! The load tester against a mock server with known delays.

#![allow(clippy::unwrap_used)]

mod endings;
mod measuring;
mod mock;
mod prompts;
mod reports;
mod traces;
