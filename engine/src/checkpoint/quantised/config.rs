//! Reads each tool's `quantization_config` into the formats that its modules may have.
//!
//! A setting that changes how weights are read, or what is computed with them, is refused by name.
//! The one exception is the rounding of a product's inputs: leaving it out only loses less.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::format::{Format, Packing, WHOLE};

/// Each needs an operation that brim lacks.
const UNSUPPORTED: [&str; 13] = [
    "adapter",
    "attention_input_activations",
    "hadamard_config",
    "is_marlin_format",
    "kv_cache_scheme",
    "moe_sparsity_config",
    "rotation",
    "rotation_config",
    "rotation_configs",
    "spinquant_config",
    "static_attention_dtype",
    "static_kv_dtype",
    "transform_config",
];

pub fn formats(method: &str, config: &Value) -> Result<Vec<Format>> {
    let formats = match method.to_lowercase().as_str() {
        "compressed-tensors" => compressed_tensors,
        "fp8" => fp8,
        "awq" => awq,
        "gptq" => gptq,
        "auto-round" | "intel/auto-round" => auto_round,
        "mxfp4" => mxfp4,
        _ => bail!("it supports compressed-tensors, fp8, mxfp4, awq, gptq and auto-round"),
    };
    for key in UNSUPPORTED {
        ensure!(
            !is_set(&config[key]),
            "{key} is set, which is not supported"
        );
    }
    formats(config)
}

fn compressed_tensors(config: &Value) -> Result<Vec<Format>> {
    // Sparse weights that are stored with their zeros need nothing more.
    let sparsity = &config["sparsity_config"];
    choice(sparsity, "format", &["dense"]).context("in sparsity_config")?;
    let groups = config["config_groups"].as_object();
    let groups = (groups.filter(|groups| !groups.is_empty())).context("it has no config_groups")?;
    let formats = groups.iter().map(|(name, group)| {
        let stated = if is_set(&group["format"]) {
            group
        } else {
            config
        };
        config_group(group, &stated["format"]).with_context(|| format!("in {name}"))
    });
    formats.collect()
}

fn config_group(group: &Value, format: &Value) -> Result<Format> {
    let weights = &group["weights"];
    ensure!(weights.is_object(), "no weights are quantised");
    ensure!(
        !is_set(&group["output_activations"]),
        "output_activations is set, which is not supported"
    );
    let is_float = choice(weights, "type", &["int", "float"])? == "float";
    let bits = bits(&weights["num_bits"], "num_bits", &[2, 3, 4, 5, 6, 7, 8])?;
    let packing = match (format.as_str().unwrap_or_default(), is_float, bits) {
        ("pack-quantized", false, _) => Packing::Words,
        ("int-quantized" | "naive-quantized", false, _) => Packing::Bytes,
        ("float-quantized" | "naive-quantized", true, 8) => Packing::Fp8,
        ("mxfp4-pack-quantized", true, 4) => Packing::Mxfp4,
        _ => bail!(
            "format is {format}, with {bits} bits; brim supports pack-quantized, int-quantized, float-quantized at 8 bits and mxfp4-pack-quantized"
        ),
    };
    let tile = match choice(
        weights,
        "strategy",
        &["group", "channel", "tensor", "block"],
    )? {
        "tensor" => [WHOLE, WHOLE],
        "channel" => [1, WHOLE],
        "block" => block(weights, "block_structure")?,
        _ => [1, group_size(&weights["group_size"])?],
    };
    let is_symmetric = weights["symmetric"] != false;
    ensure!(
        is_symmetric || !is_float,
        "symmetric is false; brim supports zero points for whole numbers only"
    );
    let order = &weights["actorder"];
    Ok(Format {
        packing,
        bits,
        tile,
        is_symmetric,
        is_reordered: tile[1] != WHOLE && (order == "group" || order == "dynamic" || order == true),
    })
}

fn fp8(config: &Value) -> Result<Vec<Format>> {
    choice(config, "fmt", &["e4m3"])?;
    Ok(vec![Format {
        packing: Packing::Fp8,
        bits: 8,
        tile: match config["weight_block_size"] {
            Value::Null => [WHOLE, WHOLE],
            _ => block(config, "weight_block_size")?,
        },
        is_symmetric: true,
        is_reordered: false,
    }])
}

/// As gpt-oss has its experts.
fn mxfp4(_: &Value) -> Result<Vec<Format>> {
    Ok(vec![Format {
        packing: Packing::Mxfp4,
        bits: 4,
        tile: [1, 32],
        is_symmetric: true,
        is_reordered: false,
    }])
}

fn awq(config: &Value) -> Result<Vec<Format>> {
    choice(config, "version", &["gemm"])?;
    choice(config, "format", &["gemm"])?;
    ensure!(
        config["backend"] != "llm-awq",
        "backend is llm-awq; brim supports AutoAWQ's packing"
    );
    grouped(Packing::Awq, config, &Value::Null)
}

fn gptq(config: &Value) -> Result<Vec<Format>> {
    let key = match config["checkpoint_format"] {
        Value::Null => "format",
        _ => "checkpoint_format",
    };
    let is_v1 = choice(config, key, &["gptq", "gptq_v2"])? == "gptq";
    choice(config, "pack_dtype", &["int32"])?;
    grouped(Packing::Gptq { is_v1 }, config, &config["dynamic"])
}

fn auto_round(config: &Value) -> Result<Vec<Format>> {
    let packings = [
        ("auto_round:auto_gptq", Packing::Gptq { is_v1: true }),
        ("auto_round:gptqmodel", Packing::Gptq { is_v1: false }),
        ("auto_round", Packing::Gptq { is_v1: false }),
        ("auto_round:auto_awq", Packing::Awq),
    ];
    let stated = &config["packing_format"];
    let Some(&(_, packing)) = packings.iter().find(|(name, _)| stated == name) else {
        let names = packings.map(|(name, _)| name).join(", ");
        bail!("packing_format is {stated}; brim supports {names}");
    };
    grouped(packing, config, &config["extra_config"])
}

/// The checkpoint's main format, then those of `exceptions`, a map from modules to what they change.
fn grouped(packing: Packing, config: &Value, exceptions: &Value) -> Result<Vec<Format>> {
    let format = |changes: &Value| {
        let setting = |key: &str| {
            changes
                .get(key)
                .filter(|v| !v.is_null())
                .unwrap_or(&config[key])
        };
        let kind = setting("data_type");
        ensure!(
            matches!(kind.as_str(), None | Some("int" | "int_sym" | "int_asym")),
            "data_type is {kind}; brim supports int"
        );
        // With fewer, auto-round packs weights in another way.
        let act_bits = setting("act_bits").as_u64().unwrap_or(16);
        ensure!(act_bits >= 16, "act_bits is {act_bits}; brim supports 16");
        let widths: &[u8] = match packing {
            Packing::Awq => &[4],
            _ => &[2, 3, 4, 8],
        };
        let bits = bits(setting("bits"), "bits", widths)?;
        let inputs = group_size(setting("group_size"))?;
        Ok(Format {
            packing,
            bits,
            tile: [1, inputs],
            is_symmetric: setting("sym").as_bool().unwrap_or(packing != Packing::Awq),
            is_reordered: inputs != WHOLE
                && setting("desc_act") == true
                && setting("static_groups") != true,
        })
    };
    let mut formats = vec![format(&Value::Null)?];
    for (name, changes) in exceptions.as_object().into_iter().flatten() {
        let is_plain = name.starts_with("-:") || changes["bits"].as_u64() >= Some(16);
        if !is_plain {
            formats.push(format(changes).with_context(|| format!("for {name}"))?);
        }
    }
    Ok(formats)
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

/// The first of `known` is the default.
fn choice(config: &Value, key: &str, known: &[&'static str]) -> Result<&'static str> {
    let value = &config[key];
    let is_named = |name: &&str| {
        value.is_null() || value.as_str().is_some_and(|v| v.eq_ignore_ascii_case(name))
    };
    (known.iter().copied().find(is_named))
        .with_context(|| format!("{key} is {value}; brim supports {}", known.join(", ")))
}

fn bits(value: &Value, key: &str, known: &[u8]) -> Result<u8> {
    (known.iter().copied().find(|&bits| *value == bits))
        .with_context(|| format!("{key} is {value}; brim supports {known:?}"))
}

fn group_size(value: &Value) -> Result<usize> {
    match value.as_i64() {
        Some(-1) => Ok(WHOLE),
        Some(size @ 1..) => Ok(size as usize),
        _ => bail!("group_size is {value}; it must be 1 or more, or -1 for a whole row"),
    }
}

fn block(config: &Value, key: &str) -> Result<[usize; 2]> {
    let sides = serde_json::from_value::<[usize; 2]>(config[key].clone()).ok();
    (sides.filter(|sides| !sides.contains(&0))).with_context(|| {
        format!(
            "{key} is {}; it must be two sizes of 1 or more",
            config[key]
        )
    })
}
