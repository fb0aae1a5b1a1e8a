"""Writes the GGUF files that the engine's tests read, and the grids of the IQ types.

pip install gguf torch accelerate "transformers>=5.27"
python scripts/make_gguf_fixtures.py [grids] [types] [model]
"""

import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "engine/tests/gguf"
GRIDS = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S"]
TYPES = [
    *GRIDS,
    *["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"],
    *["IQ1_M", "IQ4_NL", "IQ4_XS", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4"],
]
# For the types in the model: where a block has each f16, and that number's size beside the others.
FLOATS = {"Q4_0": {0: 1.0}, "Q8_0": {0: 1.0}, "Q4_K": {0: 1.0, 2: 7.5}, "Q5_K": {0: 1.0, 2: 15.5}, "Q6_K": {208: 1.0}}


def save(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def grids() -> None:
    points = []
    for name in GRIDS:
        kind = getattr(gguf.quants, name)
        kind.init_grid()
        levels = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
        points.append((levels << np.arange(0, 16, 16 // kind.grid_shape[1])).sum(axis=1))
    (ROOT / "engine/src/weights/ggml/grids.bin").write_bytes(np.concatenate(points).astype("<u2").tobytes())


def types() -> None:
    """Four rows of 512 weights in each type, from random bytes, with a hash of their values' bits."""
    random, writer = np.random.default_rng(0), gguf.GGUFWriter(FIXTURES / "block-types.gguf", "none")
    for name in TYPES:
        kind = gguf.GGMLQuantizationType[name]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        blocks: list[Any] = []
        while len(blocks) < 2048 // weights:
            block = random.integers(256, size=size, dtype=np.uint8)
            if name == "MXFP4" and len(blocks) < 3:
                block[0] = len(blocks)  # The smallest scales are subnormal.
            with np.errstate(all="ignore"):
                if np.abs(gguf.dequantize(block, kind)).max() < 1e37:
                    blocks.append(block)
        data, digest = np.stack(blocks).reshape(4, -1), 0
        for bits in gguf.dequantize(data, kind).view(np.uint32).ravel().tolist():
            digest = (digest ^ bits) * 0x100000001B3 % 2**64
        writer.add_string(f"hash.{name}", str(digest))
        writer.add_tensor(name, data, raw_dtype=kind)
    save(writer)


def random_matrix(random: Any, name: str, outputs: int, inputs: int) -> Any:
    """Random codes, under scales that keep each product's outputs near the size of its inputs."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(outputs * inputs // weights, size), dtype=np.uint8)

    def set_scales(scale: float) -> None:
        for place, share in FLOATS[name].items():
            blocks[:, place : place + 2] = np.array([scale * share], dtype=np.float16).view(np.uint8)

    set_scales(1.0)
    set_scales(1.2 / inputs**0.5 / float(gguf.dequantize(blocks, kind).std()))
    return blocks.reshape(outputs, -1)


def model() -> None:
    """A Llama of mixed types with a tied head. transformers reads the file itself to give the reference."""
    import torch
    from transformers import AutoModelForCausalLM

    from make_references import greedy_case, write

    hidden, inner, vocabulary, head = 256, 32, 64, 16
    random, writer = np.random.default_rng(1), gguf.GGUFWriter(FIXTURES / "mixed.gguf", "llama")
    writer.add_name("mixed")
    writer.add_block_count(1)
    writer.add_context_length(256)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_vocab_size(vocabulary)
    writer.add_head_count(2)
    writer.add_head_count_kv(1)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(500.0)
    writer.add_layer_norm_rms_eps(1e-5)
    for tensor, name, outputs, inputs in [
        ("token_embd", "Q6_K", vocabulary, hidden),
        ("blk.0.attn_q", "Q4_K", 2 * head, hidden),
        ("blk.0.attn_k", "Q5_K", head, hidden),
        ("blk.0.attn_v", "Q6_K", head, hidden),
        ("blk.0.attn_output", "Q8_0", hidden, 2 * head),
        ("blk.0.ffn_gate", "Q4_K", inner, hidden),
        ("blk.0.ffn_up", "Q4_K", inner, hidden),
        ("blk.0.ffn_down", "Q4_0", hidden, inner),
    ]:
        data = random_matrix(random, name, outputs, inputs)
        writer.add_tensor(f"{tensor}.weight", data, raw_dtype=gguf.GGMLQuantizationType[name])
    for tensor in ["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"]:
        writer.add_tensor(f"{tensor}.weight", random.uniform(0.5, 1.5, hidden).astype(np.float32))
    save(writer)

    loaded = AutoModelForCausalLM.from_pretrained(FIXTURES, gguf_file="mixed.gguf", dtype=torch.float32)
    prompts = [random.integers(vocabulary, size=length).tolist() for length in (1, 16, 45)]
    write(FIXTURES / "reference.json", {"cases": [greedy_case(loaded, prompt) for prompt in prompts]})


if __name__ == "__main__":
    jobs = {"grids": grids, "types": types, "model": model}
    for job in sys.argv[1:] or jobs:
        jobs[job]()
