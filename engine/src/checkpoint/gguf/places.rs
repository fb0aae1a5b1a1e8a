//! Where in a GGUF file each of a model's tensors is. A file must have them all, in their shapes, and no others.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail, ensure};

use super::files::{Files, Place};
use super::names;
use super::rope::Factors;
use crate::model::{Model, Tensors};

/// Modules whose outputs a file may join in one tensor, which is named last.
const JOINED: [(&[&str], &str); 5] = [
    (&["attn_q", "attn_k", "attn_v"], "attn_qkv"),
    (&["attn_qkv", "attn_gate"], "attn_qkv_gate"),
    (&["ssm_beta", "ssm_alpha"], "ssm_beta_alpha"),
    (&["ffn_gate", "ffn_up"], "ffn_up"),
    (&["ffn_gate_exps", "ffn_up_exps"], "ffn_gate_up_exps"),
];

/// By the names that brim asks for.
pub type Places = BTreeMap<String, Place>;
/// By their names in the file: brim's name, and the dimensions.
type Wanted = BTreeMap<String, (String, Vec<usize>)>;

pub fn find(files: &Files, model: &Model, factors: &Factors, mtp_layers: usize) -> Result<Places> {
    let mut places = Places::new();
    place(
        files,
        ["", ""],
        model.outer_matrices(),
        model.outer_vectors(),
        &mut places,
    )?;
    for layer in 0..model.layers.len() {
        let (ours, theirs) = (format!("model.layers.{layer}."), format!("blk.{layer}."));
        place(
            files,
            [&ours, &theirs],
            model.matrices(layer),
            model.vectors(layer),
            &mut places,
        )?;
    }
    for name in factors.names {
        check(files, name, &[factors.pairs])?;
    }
    let used = places.values().map(|place| place.name.as_str());
    let used = BTreeSet::from_iter(used.chain(factors.names.iter().copied()));
    let is_known = |name: &str| used.contains(name) || names::is_spare(name, model, mtp_layers);
    if let Some(name) = files.tensors.keys().find(|name| !is_known(name)) {
        bail!("it has the tensor {name:.100}, which brim does not support");
    }
    Ok(places)
}

/// The tensors of one layer, or those that are in none.
fn place(
    files: &Files,
    [ours, theirs]: [&str; 2],
    matrices: Tensors,
    vectors: Tensors,
    places: &mut Places,
) -> Result<()> {
    let mut wanted = Wanted::new();
    for (ending, tensors) in [(".weight", matrices), ("", vectors)] {
        for (name, dims) in tensors {
            let in_file = names::in_file(files, theirs, &format!("{name}{ending}"));
            if let Some((other, _)) =
                wanted.insert(in_file, (format!("{ours}{name}{ending}"), dims))
            {
                bail!("it lacks a tensor for {other}");
            }
        }
    }
    for (parts, whole) in JOINED {
        for ending in ["weight", "bias"] {
            let named = |module: &&str| format!("{theirs}{module}.{ending}");
            if files.has(&named(&whole))
                && wanted.contains_key(&named(&parts[0]))
                && !files.has(&named(&parts[0]))
            {
                let parts = parts.iter().filter_map(|part| wanted.remove(&named(part)));
                place_joined(files, &named(&whole), parts.collect(), places)?;
            }
        }
    }
    for (in_file, (name, dims)) in wanted {
        check(files, &in_file, &dims)?;
        places.insert(name, files.find(&in_file)?.whole(row_len(&dims)));
    }
    Ok(())
}

fn place_joined(
    files: &Files,
    whole: &str,
    parts: Vec<(String, Vec<usize>)>,
    places: &mut Places,
) -> Result<()> {
    let mut dims = parts[0].1.clone();
    let outputs = dims.len().saturating_sub(2);
    dims[outputs] = parts.iter().map(|(_, own)| own[outputs]).sum();
    check(files, whole, &dims)?;
    // A stack is joined expert by expert.
    let (experts, mut start) = (dims[..outputs].iter().product(), 0);
    for (name, own) in parts {
        let starts = (0..experts).map(|expert| expert * dims[outputs] + start);
        let rows = starts.map(|start| start..start + own[outputs]).collect();
        places.insert(
            name,
            Place {
                name: whole.into(),
                row_len: row_len(&dims),
                rows,
            },
        );
        start += own[outputs];
    }
    Ok(())
}

/// A vector is a column, so that a bias is cut and reordered as its matrix is.
fn row_len(dims: &[usize]) -> usize {
    match dims {
        [_, .., inputs] => *inputs,
        _ => 1,
    }
}

fn check(files: &Files, name: &str, dims: &[usize]) -> Result<()> {
    let stored = files.find(name)?;
    // The converter drops some dimensions of 1.
    let squeezed = |dims: &[usize]| Vec::from_iter(dims.iter().copied().filter(|&dim| dim != 1));
    ensure!(
        squeezed(&stored.dims()) == squeezed(dims),
        "{name} has shape {:?}, but the metadata implies {dims:?}",
        stored.dims()
    );
    stored.bytes_in(row_len(dims)).map(drop)
}
