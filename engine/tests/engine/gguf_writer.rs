//! Turns a test checkpoint into a GGUF file, as llama.cpp's converter would, for a test to edit and write.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};

use crate::rig::{folder, read_json};

const NAMES: [(&str, &str); 15] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub struct Converted {
    /// A null is left out.
    pub metadata: BTreeMap<String, Value>,
    pub tensors: BTreeMap<String, Tensor>,
}

impl Converted {
    pub fn from(checkpoint: &str) -> Self {
        let (folder, mut tensors) = (folder(checkpoint), BTreeMap::new());
        let config = read_json(&folder.join("config.json"));
        let kind = config["model_type"]
            .as_str()
            .unwrap()
            .replace("mistral", "llama");
        let head_size = config["head_dim"].as_u64().unwrap_or(16) as usize;
        let files = folder
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path());
        for file in files.filter(|file| file.extension().unwrap() == "safetensors") {
            for (name, mut tensor) in candle_core::safetensors::load(file, &Device::Cpu).unwrap() {
                let name = (NAMES.iter()).fold(name, |name, (from, to)| name.replace(from, to));
                if !kind.starts_with("qwen")
                    && (name.contains("attn_q.") || name.contains("attn_k."))
                {
                    let halves = tensor.reshape(((), 2, head_size / 2, 32)).unwrap();
                    tensor = halves
                        .transpose(1, 2)
                        .unwrap()
                        .reshape(tensor.dims())
                        .unwrap();
                }
                tensors.insert(name, tensor);
            }
        }
        let rope = &config["rope_parameters"];
        let linear = json!(
            rope["factor"]
                .as_f64()
                .filter(|_| rope["rope_type"] == "linear")
        );
        let settings = [
            ("block_count", &config["num_hidden_layers"]),
            ("context_length", &config["max_position_embeddings"]),
            ("embedding_length", &config["hidden_size"]),
            ("feed_forward_length", &config["intermediate_size"]),
            ("attention.head_count", &config["num_attention_heads"]),
            ("attention.head_count_kv", &config["num_key_value_heads"]),
            ("attention.key_length", &config["head_dim"]),
            ("attention.layer_norm_rms_epsilon", &config["rms_norm_eps"]),
            ("attention.sliding_window", &config["sliding_window"]),
            ("rope.freq_base", &rope["rope_theta"]),
            ("rope.scaling.factor", &linear),
        ];
        let mut metadata =
            BTreeMap::from(settings.map(|(key, value)| (format!("{kind}.{key}"), value.clone())));
        metadata.insert("general.architecture".into(), kind.into());
        if rope["rope_type"] == "llama3" {
            tensors.insert("rope_freqs.weight".into(), llama3_factors(rope, head_size));
        }
        Self { metadata, tensors }
    }

    pub fn with(mut self, changes: &Value) -> Self {
        self.metadata.extend(changes.as_object().unwrap().clone());
        self
    }

    /// Gives the first part.
    pub fn write(&self, folder: &Path, parts: usize) -> PathBuf {
        let path = |part: usize| match parts {
            1 => folder.join("model.gguf"),
            _ => folder.join(format!("model-{:05}-of-{parts:05}.gguf", part + 1)),
        };
        for part in 0..parts {
            let mut metadata = self.metadata.clone();
            metadata.retain(|_, value| part == 0 && !value.is_null());
            metadata.extend([
                ("split.no".to_owned(), part.into()),
                ("split.count".to_owned(), parts.into()),
            ]);
            let tensors = Vec::from_iter(self.tensors.iter().skip(part).step_by(parts));
            std::fs::write(path(part), file(&metadata, &tensors)).unwrap();
        }
        path(0)
    }
}

fn llama3_factors(rope: &Value, head_size: usize) -> Tensor {
    let number = |key: &str| rope[key].as_f64().unwrap();
    let (low, high) = (number("low_freq_factor"), number("high_freq_factor"));
    let factors = (0..head_size).step_by(2).map(|index| {
        let period =
            std::f64::consts::TAU * number("rope_theta").powf(index as f64 / head_size as f64);
        let turns = number("original_max_position_embeddings") / period;
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        (1.0 / ((1.0 - kept) / number("factor") + kept)) as f32
    });
    Tensor::from_iter(factors, &Device::Cpu).unwrap()
}

fn long(number: usize) -> Vec<u8> {
    (number as u64).to_le_bytes().into()
}

fn word(number: usize) -> Vec<u8> {
    (number as u32).to_le_bytes().into()
}

fn text(text: &str) -> Vec<u8> {
    [long(text.len()), text.into()].concat()
}

/// Its type's number, and its bytes.
fn encode(value: &Value) -> (Vec<u8>, Vec<u8>) {
    match value {
        Value::String(string) => (word(8), text(string)),
        Value::Array(items) => {
            let bytes = items.iter().flat_map(|item| encode(item).1).collect();
            (
                word(9),
                [encode(&items[0]).0, long(items.len()), bytes].concat(),
            )
        }
        _ if value.is_u64() => (word(4), word(value.as_u64().unwrap() as usize)),
        _ => (
            word(6),
            (value.as_f64().unwrap() as f32).to_le_bytes().into(),
        ),
    }
}

fn file(metadata: &BTreeMap<String, Value>, tensors: &[(&String, &Tensor)]) -> Vec<u8> {
    let mut header = [
        b"GGUF".into(),
        word(3),
        long(tensors.len()),
        long(metadata.len()),
    ]
    .concat();
    for (key, value) in metadata {
        let (kind, bytes) = encode(value);
        header.extend([text(key), kind, bytes].concat());
    }
    let mut data = Vec::new();
    for (name, tensor) in tensors {
        let kind = match tensor.dtype() {
            DType::F32 => 0,
            DType::F16 => 1,
            DType::BF16 => 30,
            _ => 28,
        };
        let dims = tensor
            .dims()
            .iter()
            .rev()
            .flat_map(|&dim| long(dim))
            .collect();
        header.extend(
            [
                text(name),
                word(tensor.rank()),
                dims,
                word(kind),
                long(data.len()),
            ]
            .concat(),
        );
        tensor.write_bytes(&mut data).unwrap();
        data.resize(data.len().next_multiple_of(32), 0);
    }
    header.resize(header.len().next_multiple_of(32), 0);
    [header, data].concat()
}
