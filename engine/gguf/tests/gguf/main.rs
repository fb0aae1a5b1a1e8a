#![allow(clippy::unwrap_used)]

mod file;
mod fuzz;
mod header;
mod tokenizer;
