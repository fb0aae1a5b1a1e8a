//! How far each form of a model is from a reference, counted as `llama-perplexity -c 512` counts it.
//!
//! `cargo run --release --example kl_divergence -- TEXT REFERENCE MODEL[@PRECISION]...`
//!
//! The reference and each model are a folder or a .gguf file.

use std::path::Path;

use anyhow::{Context, Error, Result};
use brim_config::{Config, settings};
use brim_text::Tokenizer;

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let ([text, reference], models) = arguments
        .split_first_chunk()
        .context("give a text, a reference and the models")?;
    let reference = Path::new(reference);
    let tokens = Tokenizer::load(reference)?.tokens_of(&std::fs::read_to_string(text)?)?;
    let exact = settings::engine(&Config::default());
    for model in models {
        let (path, precision) = model.rsplit_once('@').unwrap_or((model, "exact"));
        let mut config = Config::default();
        config.engine.precision = Some(precision.parse().map_err(Error::msg)?);
        let judged = (Path::new(path), &settings::engine(&config));
        let quality = brim_engine::quality_against((reference, &exact), judged, &tokens)?;
        println!("{model}: {quality:.5?}");
    }
    Ok(())
}
