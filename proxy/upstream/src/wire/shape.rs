//! Finds the shape of a model that an upstream runs.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use brim_step::ModelShape;
use futures::future::BoxFuture;
use serde_json::{Value, json};

use super::client::Client;
use super::discovery::{Kind, Listed, count};
use super::ollama;

/// A machine with no way to the hub must not wait for its retries.
const HUB_TIMEOUT: Duration = Duration::from_secs(15);
/// Above any real model's, and low enough that no count of FLOPs overflows.
const MAX_SIZE: usize = 1 << 20;

/// From a Hugging Face name, a folder or a GGUF file.
pub type FindShape = Arc<dyn Fn(String) -> BoxFuture<'static, Result<ModelShape>> + Send + Sync>;

pub async fn find(
    client: &Client,
    kind: Kind,
    model: &Listed,
    given: Option<&str>,
    find_shape: &FindShape,
) -> Result<ModelShape> {
    let page = async |route| client.json(route, None).await.unwrap_or_default();
    let name = match (given, kind) {
        (Some(name), _) => Value::from(name),
        (_, Kind::Ollama) => {
            let shown = client
                .json("/api/show", Some(json!({"model": model.id})))
                .await?;
            return ollama::shape(&shown);
        }
        (_, Kind::Sglang) => page("/model_info").await["model_path"].clone(),
        // Its file can be read only if it is on this machine.
        (_, Kind::LlamaCpp) => Some(page("/props").await["model_path"].clone())
            .filter(|path| path.as_str().is_some_and(|path| Path::new(path).is_file()))
            .unwrap_or_default(),
        (_, Kind::Brim) => {
            let route = format!("/profile?{}", query(&model.id));
            let profile = client.json(&route, None).await.unwrap_or_default();
            if let Ok(shape) = serde_json::from_value(profile["shape"].clone()) {
                return checked(shape);
            }
            Value::Null
        }
        _ => model.entry["root"].clone(),
    };
    let name = name.as_str().unwrap_or(&model.id);
    // llama.cpp names a model by its repository of GGUF files, and transformers adds the revision.
    let is_exact = given.is_some() || Path::new(name).exists();
    let name = if is_exact {
        name
    } else {
        name.split([':', '@'])
            .next()
            .unwrap_or(name)
            .trim_end_matches("-GGUF")
    };
    ensure!(
        is_exact || name.contains('/'),
        "{name} is not a Hugging Face name or a folder"
    );
    let found = tokio::time::timeout(HUB_TIMEOUT, find_shape(name.into())).await;
    let shape = found.with_context(|| format!("the hub did not answer for {name}"))??;
    for (key, size) in [("n_embd", shape.hidden), ("n_vocab", shape.vocabulary)] {
        let reported = count(&model.entry["meta"][key]).unwrap_or(size);
        ensure!(
            reported == size,
            "the upstream's {key} is {reported}, and that of {name} is {size}"
        );
    }
    checked(shape)
}

fn query(model: &str) -> String {
    model
        .bytes()
        .fold("model=".into(), |query, byte| format!("{query}%{byte:02x}"))
}

pub fn checked(shape: ModelShape) -> Result<ModelShape> {
    let ModelShape {
        layers,
        hidden,
        intermediate,
        heads,
        kv_heads,
        head_size,
        vocabulary,
        ..
    } = shape;
    let is_possible = [hidden, intermediate, vocabulary]
        .iter()
        .all(|size| (1..=MAX_SIZE).contains(size))
        && [layers, heads, kv_heads, head_size]
            .iter()
            .all(|size| (1..=1024).contains(size))
        && shape.has_possible_costs();
    ensure!(is_possible, "its shape is impossible");
    Ok(shape)
}
