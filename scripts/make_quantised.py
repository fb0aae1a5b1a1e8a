"""Has each format's own tool quantise one tiny Llama, and saves what that tool's weights answer in f32.

pip install "llmcompressor==0.15.*" "auto-round==0.16.*"
python scripts/make_quantised.py [NAME ...]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.quantization import disable_quantization
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig, FineGrainedFP8Config

from make_references import OUTPUT_TOKENS, ROOT, TOP, error, random_model, write

FOLDER = ROOT / "engine/tests/checkpoints/quantised"
SHAPE = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 192, "vocab_size": 101}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
MLP = "model.layers.0.mlp"


def group(targets: str = "Linear", **weights: Any) -> dict[str, Any]:
    return {"targets": [targets], "weights": weights}


def whole(bits: int, size: int, symmetric: bool = True, targets: str = "Linear") -> dict[str, Any]:
    return group(targets, num_bits=bits, strategy="group", group_size=size, symmetric=symmetric)


LLM_COMPRESSOR: dict[str, dict[str, Any]] = {
    "ct-w4a16": {"config_groups": {"all": whole(4, 32)}, "ignore": ["lm_head", "re:.*k_proj"]},
    "ct-w4a16-asymmetric": {"config_groups": {"all": whole(4, 64, symmetric=False)}, "ignore": []},
    "ct-w8a16": {"config_groups": {"all": group(num_bits=8, strategy="channel")}},
    "ct-w8a8": {"scheme": "W8A8"},
    "ct-fp8-channel": {"scheme": "FP8_DYNAMIC"},
    "ct-fp8-block": {
        "config_groups": {"all": group(num_bits=8, type="float", strategy="block", block_structure=[32, 128])}
    },
    "ct-mxfp4": {"scheme": "MXFP4A16"},
    "ct-mixed": {
        "config_groups": {
            "attention": group("re:.*self_attn.*proj", num_bits=8, type="float", strategy="tensor"),
            "gate": whole(3, 16, symmetric=False, targets="re:.*gate_proj"),
            "up": group("re:.*up_proj", num_bits=8, strategy="tensor", symmetric=False),
            "down": whole(6, 32, targets="re:.*down_proj"),
        }
    },
}

MIXED = {f"{MLP}.down_proj": {"bits": 3, "group_size": 64}, "model.layers.0.self_attn.o_proj": {"bits": 16}}
AUTO_ROUND: dict[str, tuple[str, dict[str, Any]]] = {
    "awq": ("auto_awq", {"bits": 4, "group_size": 32, "sym": False}),
    "gptq-4": ("auto_gptq", {"bits": 4, "group_size": 32, "sym": False}),
    "gptq-8": ("auto_gptq", {"bits": 8, "group_size": -1, "sym": True}),
    "auto-round-mixed": ("auto_round", {"bits": 4, "group_size": 32, "sym": True, "layer_config": MIXED}),
    "auto-round-v2": ("auto_round:gptqmodel", {"bits": 4, "group_size": 32, "sym": False}),
    "fp8": ("fp8", {"scheme": "FP8_BLOCK", "group_size": (32, 64), "act_group_size": 64}),
}
# Neither tool writes reordered columns any more, so these are made from the fixtures named.
REORDERED = {"ct-reordered": "ct-w4a16", "gptq-reordered": "gptq-4"}


def llama(work: Path, dtype: Any) -> Any:
    """With weights that bf16 holds exactly. It is loaded again, since the cast rounds its rotary frequencies too."""
    random_model(0, **SHAPE).to(torch.bfloat16).to(dtype).save_pretrained(work / "plain")
    return AutoModelForCausalLM.from_pretrained(work / "plain")


@torch.inference_mode()
def cases(model: Any) -> list[dict[str, Any]]:
    """As greedy_case in make_references.py, whose cache needs a later transformers than llmcompressor allows."""
    torch.manual_seed(1)
    found = []
    for length in (1, 16, 45):
        prompt, steps = torch.randint(SHAPE["vocab_size"], (length,)).tolist(), list[Any]()
        for _ in range(OUTPUT_TOKENS):
            tokens = prompt + [top[0][0] for top in steps]
            logprobs, ids = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).topk(TOP)
            steps.append([[i, round(p, 5)] for i, p in zip(ids.tolist(), logprobs.tolist(), strict=True)])
        found.append({"prompt": prompt, "steps": steps})
    return found


def to_bytes(_: Any, inputs: tuple[Any]) -> Any:
    step = inputs[0].abs().amax(-1, keepdim=True) / 127
    return (inputs[0] / step).round() * step


def reference(model: Any) -> dict[str, Any]:
    """With how far the answers move if every product's inputs are rounded to 8 bits, with one scale for a row."""
    exact = cases(model)
    for name, module in model.named_modules():
        if name.endswith(("_proj", "lm_head")):
            module.register_forward_pre_hook(to_bytes)
    return {"int8_inputs_error": round(max(error(model, case) for case in exact), 5), "cases": exact}


def keep(saved: Path, name: str, expected: dict[str, Any]) -> None:
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    write(folder / "reference.json", expected)
    for file in ["config.json", "model.safetensors"]:
        shutil.copy(saved / file, folder)


def with_llm_compressor(name: str, work: Path, tokenizer: Any) -> None:
    model = llama(work, torch.bfloat16)
    settings = {"ignore": ["lm_head"]} | LLM_COMPRESSOR[name]
    oneshot(model=model, processor=tokenizer, recipe=QuantizationModifier(**settings))
    model.save_pretrained(work / "saved", save_compressed=True)

    widened = CompressedTensorsConfig(run_compressed=False)
    model = AutoModelForCausalLM.from_pretrained(work / "saved", dtype=torch.float32, quantization_config=widened)
    # brim reads a format's weights, and leaves out its rounding of inputs.
    with_rounding = cases(model.float())
    model.apply(disable_quantization)
    rounding_error = max(error(model, case) for case in with_rounding)
    keep(work / "saved", name, {"tools_rounding_error": round(rounding_error, 5)} | reference(model))


def unpacked(packing: str, linear: Any, qweight: Any, qzeros: Any, scales: Any) -> Any:
    """By auto-round's own layers, in f32. Its loader lacks some of its packings on a CPU."""
    inputs, outputs = linear.in_features, linear.out_features
    size = inputs // len(scales)
    if packing == "auto_awq":
        return dequantize_gemm(qweight, qzeros, scales.float(), 4, size)
    kind = qlinear_torch if packing == "auto_round:gptqmodel" else qlinear_torch_zp
    layer = kind.QuantLinear(32 * len(qweight) // inputs, size, inputs, outputs, bias=False)
    layer.qweight, layer.qzeros, layer.scales = qweight, qzeros, scales.float()
    return layer(torch.eye(inputs))


def with_auto_round(name: str, work: Path, tokenizer: Any) -> None:
    packing, settings = AUTO_ROUND[name]
    model = llama(work, torch.float32)
    tool = AutoRound(
        model,
        tokenizer=tokenizer,
        iters=0,
        disable_opt_rtn=True,
        amp=False,
        device_map="cpu",
        low_cpu_mem_usage=False,
        **settings,
    )
    tool.quantize()
    tool.save_quantized(str(work / "saved"), format=packing)
    saved = next((work / "saved").rglob("config.json")).parent
    if packing == "fp8":
        widened = FineGrainedFP8Config(dequantize=True)
        model = AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32, quantization_config=widened)
    else:
        model = llama(work, torch.float32)
        tensors = load_file(saved / "model.safetensors")
        for module, linear in model.named_modules():
            if f"{module}.qweight" in tensors:
                parts = [tensors[f"{module}.{part}"] for part in ["qweight", "qzeros", "scales"]]
                linear.weight.data = unpacked(packing, linear, *parts).T
    keep(saved, name, reference(model))


def reorder(name: str) -> None:
    """Shuffles the MLP's units in eights, which are whole words. The answers stay, and down_proj's groups scatter."""
    folder = FOLDER / name
    shutil.copytree(FOLDER / REORDERED[name], folder, dirs_exist_ok=True)
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    torch.manual_seed(2)
    words = torch.randperm(SHAPE["intermediate_size"] // 8)
    units = (words[:, None] * 8 + torch.arange(8)).flatten()
    settings = config["quantization_config"]
    if settings["quant_method"] == "gptq":
        settings["desc_act"] = True
        outputs = {"qweight": (1, units), "scales": (1, units), "qzeros": (1, words)}
        moves, index = {"down_proj.qweight": (0, words)}, "g_idx"
    else:
        for scheme in settings["config_groups"].values():
            scheme["weights"]["actorder"] = "group"
        outputs = {"weight_packed": (0, units), "weight_scale": (0, units)}
        moves, index = {"down_proj.weight_packed": (1, words)}, "weight_g_idx"
    moves |= {f"{module}.{part}": move for module in ["gate_proj", "up_proj"] for part, move in outputs.items()}
    for part, (axis, order) in moves.items():
        tensors[f"{MLP}.{part}"] = tensors[f"{MLP}.{part}"].index_select(axis, order)
    tensors[f"{MLP}.down_proj.{index}"] = (units // 32).int()
    for key in [key for key in tensors if key.endswith(("qweight", "weight_packed"))]:
        module = key.rpartition(".")[0]
        tensors.setdefault(f"{module}.{index}", torch.arange(SHAPE["hidden_size"]).int() // 32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write(folder / "config.json", config)


def main() -> None:
    torch.set_num_threads(1)
    # Both tools ask for a tokenizer, though rounding to nearest reads no text.
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name in sys.argv[1:] or [*LLM_COMPRESSOR, *AUTO_ROUND, *REORDERED]:
        if name in REORDERED:
            reorder(name)
            continue
        with tempfile.TemporaryDirectory() as work:
            (with_auto_round if name in AUTO_ROUND else with_llm_compressor)(name, Path(work), tokenizer)


if __name__ == "__main__":
    main()
