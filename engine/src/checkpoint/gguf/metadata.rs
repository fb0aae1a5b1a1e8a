//! The keys of a GGUF file that start with its architecture's name.
//!
//! It notes which keys were asked for, so that a setting that nothing read is refused by name.

use std::cell::RefCell;
use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use brim_gguf::{Header, Value};

/// These don't change the output for text.
const NO_EFFECT: [&str; 5] = [
    "attention.layer_norm_epsilon",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "vocab_size",
];
/// These turn nothing on at this value.
const OFF: [(&str, f32); 10] = [
    ("attention.sliding_window", 0.0),
    ("expert_count", 0.0),
    ("expert_group_count", 0.0),
    ("expert_group_used_count", 0.0),
    ("expert_shared_feed_forward_length", 0.0),
    ("expert_used_count", 0.0),
    ("final_logit_softcapping", 0.0),
    ("pooling_type", 0.0),
    ("rope.scaling.attn_factor", 1.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
];

pub struct Metadata<'a> {
    header: &'a Header,
    pub architecture: &'a str,
    asked: RefCell<BTreeSet<&'static str>>,
}

impl<'a> Metadata<'a> {
    pub fn of(header: &'a Header) -> Result<Self> {
        let architecture = header.get("general.architecture", Value::as_str)?;
        Ok(Self {
            header,
            architecture: architecture.context("it has no general.architecture")?,
            asked: RefCell::default(),
        })
    }

    pub fn key(&self, name: &str) -> String {
        format!("{:.100}.{name}", self.architecture)
    }

    pub fn get<T>(
        &self,
        name: &'static str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.asked.borrow_mut().insert(name);
        self.header.get(&self.key(name), read)
    }

    pub fn count(&self, name: &'static str) -> Result<Option<usize>> {
        self.get(name, Value::as_usize)
    }

    pub fn number(&self, name: &'static str) -> Result<Option<f32>> {
        self.get(name, Value::as_f32)
    }

    pub fn flag(&self, name: &'static str) -> Result<Option<bool>> {
        self.get(name, Value::as_bool)
    }

    /// One for each layer.
    pub fn flags(&self, name: &'static str) -> Result<Option<Vec<bool>>> {
        self.get(name, flags)
    }

    /// The key holds a count for each layer, or one for all.
    pub fn layer_count(&self, name: &'static str, layer: usize) -> Result<Option<usize>> {
        self.get(name, |value| {
            value
                .as_list()
                .map_or(Some(value), |each| each.get(layer))?
                .as_usize()
        })
    }

    pub fn needed<T>(
        &self,
        name: &'static str,
        read: impl FnOnce(&Self, &'static str) -> Result<Option<T>>,
    ) -> Result<T> {
        read(self, name)?.with_context(|| format!("it has no {}", self.key(name)))
    }

    /// For a setting that brim has only one value of.
    pub fn expect(&self, name: &'static str, supported: usize) -> Result<()> {
        let stated = self.count(name)?.unwrap_or(supported);
        ensure!(
            stated == supported,
            "{} is {stated}; for this model brim supports {supported}",
            self.key(name)
        );
        Ok(())
    }

    pub fn refuse_unread(&self) -> Result<()> {
        let (prefix, asked) = (self.key(""), self.asked.borrow());
        for (key, value) in &self.header.metadata {
            let is_harmless = |name| {
                asked.contains(name)
                    || NO_EFFECT.contains(&name)
                    || value
                        .as_f32()
                        .is_some_and(|value| OFF.contains(&(name, value)))
                    || (name == "attention.causal" && value.as_bool() == Some(true))
            };
            // Weights in a rotated basis keep their names and shapes, and their keys have another prefix.
            ensure!(
                key.strip_prefix(&prefix).is_none_or(is_harmless) && !key.contains(".hadamard."),
                "it sets {key:.100}, which brim does not support"
            );
        }
        Ok(())
    }
}

pub fn flags(value: &Value) -> Option<Vec<bool>> {
    let flag = |item: &Value| item.as_bool().or_else(|| Some(item.as_usize()? != 0));
    value.as_list()?.iter().map(flag).collect()
}
