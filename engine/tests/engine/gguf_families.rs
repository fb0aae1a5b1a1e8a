//! Each family, in a file that llama.cpp's converter wrote. See `scripts/convert_families.py`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;

use brim_engine::{read_dimensions, read_shape};
use brim_gguf::Header;
use brim_step::{ModelShape, StoredBytes};
use tempfile::tempdir;

use crate::allocation::{LARGEST, runs_alone};
use crate::checkpoints::TOLERANCE;
use crate::gguf::assert_refused;
use crate::rig::*;

const SERVED: [&str; 15] = [
    "gemma3",
    "gemma4",
    "gemma4-moe",
    "gpt-oss",
    "gpt-oss-mxfp4",
    "granite",
    "granite-moe",
    "ministral3",
    "mixtral",
    "phi3",
    "qwen2-yarn",
    "qwen3-moe",
    "qwen3.5",
    "qwen3.5-moe",
    "smollm3",
];
const COUNTED: [&str; 4] = ["deepseek-v2", "deepseek-v3", "glm4-moe", "glm4-moe-lite"];

fn converted(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/gguf/converted/{name}/model.gguf"))
}

/// A file has its own where GGUF can't hold all the checkpoint's settings.
fn reference(name: &str) -> PathBuf {
    let own = converted(name).with_file_name("reference.json");
    match own.exists() {
        true => own.parent().unwrap().into(),
        false => folder(name),
    }
}

#[test]
fn every_family_matches_transformers() {
    for name in SERVED {
        let mut engine = load(&converted(name)).unwrap();
        let error = error_against_transformers(&mut *engine, &reference(name));
        let most = match name {
            // Products with blocks round their inputs to bytes.
            "gpt-oss-mxfp4" => 5.0 * TOLERANCE,
            // Its attention factor doubles the scores, and so the effect of rounding the cached keys.
            "phi3" => 2.0 * TOLERANCE,
            _ => TOLERANCE,
        };
        assert!(error < most, "{name}: {error}");
        assert_flops_match_torch(&mut *engine, &reference(name));
        let counted = read_dimensions(&converted(name)).unwrap();
        assert!(
            counted.has_dimensions_of(&engine.handshake().shape),
            "{name}"
        );
    }
}

#[test]
fn deepseek_and_glm_are_counted_as_their_configs_are_and_not_served() {
    for name in COUNTED {
        let (shape, folder) = (
            read_dimensions(&converted(name)).unwrap(),
            folder("counted").join(name),
        );
        assert_meter_matches_torch(&shape, &folder);
        assert_eq!(
            shape.costs(),
            read_dimensions(&folder).unwrap().costs(),
            "{name}"
        );
        assert_eq!(
            shape.stored.unwrap().experts,
            2 * shape.costs().expert_weights(),
            "{name}"
        );
        assert_refused(&converted(name), "its architecture is");
    }
}

#[test]
fn the_bytes_of_experts_and_of_layer_embeddings_are_counted() {
    // Two layers of four experts in MXFP4, with attention in bf16 and a router in f32.
    let (experts, head) = (2 * 4 * 3 * 32 * 17, 101 * 32 * 2);
    let layers = experts + 2 * (96 * 32 * 2 + 4 * 32 * 4);
    let stored = read_dimensions(&converted("gpt-oss-mxfp4")).unwrap().stored;
    assert_eq!(
        stored,
        Some(StoredBytes {
            layers,
            experts,
            head,
            total: layers + 2 * head
        })
    );

    let [in_file, in_folder] =
        [converted("gemma4"), folder("gemma4")].map(|path| read_dimensions(&path).unwrap());
    let total = |shape: ModelShape| shape.bytes_of_weights(true);
    assert_eq!(total(in_file), total(in_folder));
    assert_eq!(read_shape(&converted("mixtral")).unwrap().weight_bytes, 2);
}

#[test]
fn a_positive_decay_is_refused_with_its_tensor() {
    let (files, whole) = (tempdir().unwrap(), converted("qwen3.5"));
    let (mut bytes, tensors) = (
        fs::read(&whole).unwrap(),
        Header::read(&whole).unwrap().tensors,
    );
    let tensor = tensors
        .iter()
        .find(|each| each.name == "blk.2.ssm_a")
        .unwrap();
    bytes[tensor.offset as usize + 3] ^= 0x80;
    let path = files.path().join("model.gguf");
    fs::write(&path, bytes).unwrap();
    assert_refused(&path, "blk.2.ssm_a");
}

#[test]
fn no_extreme_setting_causes_a_panic_or_a_huge_allocation() {
    if !runs_alone("gguf_families::no_extreme_setting_causes_a_panic_or_a_huge_allocation") {
        return;
    }
    let (files, mut refused) = (tempdir().unwrap(), 0);
    let path = files.path().join("model.gguf");
    for name in SERVED.into_iter().chain(COUNTED) {
        let (whole, header) = (
            fs::read(converted(name)).unwrap(),
            Header::read(&converted(name)).unwrap(),
        );
        for key in header.metadata.keys() {
            let end = key.len()
                + whole
                    .windows(key.len())
                    .position(|bytes| bytes == key.as_bytes())
                    .unwrap();
            // After the key and its type come the value, or a list's type, length and first item.
            for at in [end + 4, end + 16] {
                for value in [0, 1, 3, 4096, 1 << 24, u32::MAX] {
                    let mut bytes = whole.clone();
                    bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
                    fs::write(&path, bytes).unwrap();
                    let _ = read_dimensions(&path);
                    refused += usize::from(read_shape(&path).is_err());
                    assert!(
                        LARGEST.load(Relaxed) <= 16 << 20,
                        "{name}: {key} of {value}"
                    );
                }
            }
        }
    }
    assert!(refused > 1000, "{refused}");
}
