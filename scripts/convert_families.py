"""Has llama.cpp's converter turn the small test checkpoints into the GGUF files that tests hold brim to.

pip install torch accelerate "transformers>=5.27"
python scripts/convert_families.py LLAMA_CPP_FOLDER [NAME...]
"""

import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

import make_families
from make_families import COUNTED, FOLDER, LONG_ROPE, SERVED
from make_references import ROOT

CONVERTED = ROOT / "engine/tests/gguf/converted"
# The converter leaves these settings out, and llama.cpp takes the published models' values. So these
# checkpoints are made again with those values, and get references of their own.
AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "gemma3": {"query_pre_attn_scalar": 16},
    "gpt-oss": {"swiglu_limit": 7.0},
    "gpt-oss-mxfp4": {"swiglu_limit": 7.0},
    "phi3": {"rope_parameters": {key: value for key, value in LONG_ROPE.items() if key != "factor"}},
    "qwen2-yarn": {"use_sliding_window": False},
    "qwen3-moe": {"norm_topk_prob": True, "mlp_only_layers": []},
}
# The converter's flags.
FUSED = {"granite": {"fuse_qkv": True}, "qwen3.5-moe": {"fuse_gate_up_exps": True}}


def add_mtp_layer(folder: Path) -> None:
    """Published Qwen3.5 models have one, and transformers does not save it."""
    tensors = load_file(folder / "model.safetensors")
    full = {key.partition("layers.1.")[2]: tensor for key, tensor in tensors.items() if "model.layers.1." in key}
    tensors |= {f"mtp.layers.0.{key}": tensor.clone() for key, tensor in full.items()}
    hidden = len(full["input_layernorm.weight"])
    tensors["mtp.fc.weight"] = torch.ones(hidden, 2 * hidden)
    for norm in ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]:
        tensors[f"mtp.{norm}.weight"] = torch.ones(hidden)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def prepare(name: str, folder: Path) -> None:
    if name in COUNTED:
        model_type, settings = COUNTED[name]
        # Published configs state it, and the converter doesn't know transformers' default.
        settings = {"first_k_dense_replace": 1} | settings
        make_families.random_model(name, model_type, settings).to(torch.bfloat16).save_pretrained(folder)
    elif name in AS_PUBLISHED:
        model_type, settings = SERVED[name]
        with (
            patch.dict(SERVED, {name: (model_type, settings | AS_PUBLISHED[name])}),
            patch.object(make_families, "FOLDER", folder.parent),
        ):
            make_families.serve(name)
        shutil.copy(folder / "reference.json", CONVERTED / name)
    else:
        shutil.copytree(FOLDER / name, folder)
    if name.startswith("qwen3.5"):
        add_mtp_layer(folder)
    # Gemma's converter cuts the embeddings down to the tokenizer's size.
    vocabulary = {"model": {"vocab": list(range(make_families.SHAPE["vocab_size"]))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))


def convert(name: str, folder: Path) -> None:
    conversion, gguf = (importlib.import_module(module) for module in ("conversion", "gguf"))
    settings = conversion.ModelBase.load_hparams(folder, False)
    converter = conversion.get_model_class(conversion.get_model_architecture(settings, conversion.ModelType.TEXT))
    path = CONVERTED / name / "model.gguf"
    model = converter(folder, gguf.LlamaFileType.MOSTLY_BF16, path, eager=True, **FUSED.get(name, {}))
    model = getattr(model, "impl", model)
    model.set_vocab = lambda: None
    if name == "gemma3":
        # llama.cpp reads this key. Without it, a model needs six layers to have a full one.
        model.gguf_writer.add_sliding_window_pattern(2)
    model.write()
    if name in COUNTED:
        # Counting needs only the header.
        path.write_bytes(path.read_bytes()[: gguf.GGUFReader(path).data_offset])


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    for wanted in sys.argv[2:] or [*SERVED, "smollm3", *COUNTED]:
        (CONVERTED / wanted).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            prepare(wanted, Path(scratch) / wanted)
            convert(wanted, Path(scratch) / wanted)
