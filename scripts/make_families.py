"""Has transformers write a small random checkpoint of each newer family, with the values that tests hold brim to.

pip install torch accelerate "transformers>=5.27"
python scripts/make_families.py [NAME...]
"""

import importlib
import json
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from make_references import ROOT, counted_flops, randomise, tiny_cases, write

FOLDER = ROOT / "engine/tests/checkpoints"
SHAPE: dict[str, Any] = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 101}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 256}
SHAPE |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
EXPERTS = {"num_experts_per_tok": 2, "intermediate_size": 32}
GRANITE = {"embedding_multiplier": 6.0, "residual_multiplier": 0.4, "attention_multiplier": 0.15, "logits_scaling": 1.7}
GRANITE |= {"rms_norm_eps": 0.01}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
DELTA_NET |= {"linear_value_head_dim": 16, "num_hidden_layers": 3, "head_dim": 32}
HYBRID = DELTA_NET | {"layer_types": [LINEAR, FULL, LINEAR]}
GEMMA4: dict[str, Any] = {"sliding_window": 21, "global_head_dim": 32, "vocab_size_per_layer_input": 101}
GPT_OSS: dict[str, Any] = {"num_local_experts": 4, "sliding_window": 21, "swiglu_limit": 2.0, **EXPERTS}
GPT_OSS |= {"rope_parameters": YARN | {"truncate": False}}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75, "factor": 2.0}
LONG_ROPE |= {"short_factor": [1.0] * 6, "long_factor": [1.1, 1.5, 2.0, 4.0, 7.0, 11.0]}
LATENT = {
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 16,
    "num_key_value_heads": 2,
}
SHARED = {"n_routed_experts": 8, "n_shared_experts": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
SHARED |= {"num_experts_per_tok": 3, "num_hidden_layers": 3}

# By folder: the model type, and its settings.
SERVED: dict[str, tuple[str, dict[str, Any]]] = {
    "granite": ("granite", GRANITE | {"attention_bias": True}),
    "granite-moe": ("granitemoe", GRANITE | EXPERTS | {"num_local_experts": 5, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", EXPERTS | {"num_local_experts": 4}),
    "qwen2-yarn": (
        "qwen2",
        {"rope_parameters": YARN, "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"num_experts": 6, "moe_intermediate_size": 16, "mlp_only_layers": [0]}),
    "qwen3.5": ("qwen3_5_text", HYBRID | {"tie_word_embeddings": True}),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        HYBRID | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 32},
    ),
    "gemma3": (
        "gemma3_text",
        {"layer_types": [SLIDING, FULL], "sliding_window": 21, "query_pre_attn_scalar": 200}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 16, "use_double_wide_mlp": True, "final_logit_softcapping": 4.0},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {"layer_types": [SLIDING, FULL], "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_key_value_heads": 2, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "gemma4-unified": (
        "gemma4_unified_text",
        {"layer_types": [SLIDING, FULL], "sliding_window": 21, "global_head_dim": 32},
    ),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "gpt-oss-mxfp4": ("gpt_oss", GPT_OSS),
    "phi3": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 15}),
    "seed-oss": ("seed_oss", {}),
    "ministral3": (
        "ministral3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
    ),
}
# brim counts their work, and does not run them.
COUNTED: dict[str, tuple[str, dict[str, Any]]] = {
    "deepseek-v3": ("deepseek_v3", LATENT | SHARED | {"q_lora_rank": 20, "first_k_dense_replace": 1}),
    "deepseek-v2": ("deepseek_v2", LATENT | SHARED | {"q_lora_rank": None, "first_k_dense_replace": 2}),
    "glm4-moe": ("glm4_moe", SHARED),
    "glm4-moe-lite": ("glm4_moe_lite", LATENT | SHARED | {"q_lora_rank": 20}),
}
# These are saved beside a vision tower, as they are published.
TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
TOWERS: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma3": ("gemma3", TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}),
    "ministral3": ("mistral3", TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}),
    "qwen3.5-moe": (
        "qwen3_5_moe",
        TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 32, "num_position_embeddings": 4},
    ),
}


def random_model(name: str, model_type: str, settings: dict[str, Any]) -> Any:
    torch.manual_seed(zlib.crc32(name.encode()))
    config, maker = AutoConfig.for_model(model_type, **SHAPE | settings), AutoModelForCausalLM
    if name in TOWERS:
        outer, tower = TOWERS[name]
        tied = config.tie_word_embeddings
        config = AutoConfig.for_model(outer, text_config=config, vision_config=dict(tower), tie_word_embeddings=tied)
        maker = AutoModelForImageTextToText
    model = maker.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for key, weights in model.state_dict().items():
            randomise(weights)
            # So that some heads remember for many positions.
            if key.endswith("A_log"):
                weights.uniform_(-5, 0)
            # Gemma 4 doesn't scale its scores down, and Qwen3.5 adds 1 to these gains.
            if key.endswith(("q_norm.weight", "k_norm.weight")) and model_type.startswith(("gemma4", "qwen3_5")):
                weights.mul_(0.5)
    return model


def pack_experts_in_mxfp4(folder: Path) -> None:
    """transformers reads the format on a CPU, but writes it only on a GPU. Any codes will do."""
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(122, 125, (count, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": plain}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


@contextmanager
def recurrence_in_products(model: Any) -> Iterator[None]:
    """transformers takes a prompt through Gated DeltaNet in blocks, with more arithmetic than the rule itself has."""

    def by_position(queries: Any, keys: Any, values: Any, **_: Any) -> tuple[Any, Any]:
        queries, keys = (x.repeat_interleave(values.shape[2] // x.shape[2], dim=2) for x in (queries, keys))
        state = torch.zeros(values.shape[2], keys.shape[3], values.shape[3])
        for query, key, value in zip(queries[0], keys[0], values[0], strict=True):
            state = state + key[:, :, None].bmm(value[:, None] - key[:, None].bmm(state))
            query[:, None].bmm(state)
        return torch.zeros_like(values), state[None]

    module = importlib.import_module(type(model).__module__)
    with patch.object(module, "torch_chunk_gated_delta_rule", by_position, create=True):
        yield


def serve(name: str) -> None:
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    # Some families publish their experts one by one, and some stacked.
    random_model(name, *SERVED[name]).to(torch.bfloat16).save_pretrained(
        folder, save_original_format=name != "qwen3.5-moe"
    )
    if name.endswith("mxfp4"):
        pack_experts_in_mxfp4(folder)
    maker = AutoModelForImageTextToText if name in TOWERS else AutoModelForCausalLM
    model, narrow = (
        maker.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
        for dtype in (torch.float32, torch.bfloat16)
    )
    # MXFP4 is widened to bf16, which holds it exactly.
    model.float()
    # brim always takes LongRoPE's long factors, and transformers only past the original context.
    reference = tiny_cases(model, narrow, [16, 45, 150] if name == "phi3" else [1, 16, 45, 150])
    with recurrence_in_products(model):
        write(folder / "reference.json", reference | {"flops_of_150_tokens": counted_flops(model, 150)})


def count(name: str) -> None:
    model = random_model(name, *COUNTED[name])
    model.config.save_pretrained(FOLDER / "counted" / name)
    matrices = (weights for key, weights in model.named_parameters() if weights.dim() > 1 and ".layers." in key)
    reference = {"layer_weights": sum(weights.numel() for weights in matrices)}
    write(FOLDER / "counted" / name / "reference.json", reference | {"flops_of_150_tokens": counted_flops(model, 150)})


if __name__ == "__main__":
    for wanted in sys.argv[1:] or [*SERVED, *COUNTED]:
        (serve if wanted in SERVED else count)(wanted)
