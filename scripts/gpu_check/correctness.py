"""Whether brim's answers on this device are right."""

import random
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rig import BRIM, BUNDLE, Finding, Rig, Server, brim

VOCABULARY = 1000
PROMPT_LENGTHS = [1, 16, 17, 100, 333, 1500, 2600]
OUTPUT_TOKENS = 24


def device(rig: Rig) -> Iterator[Finding]:
    found = brim("check", device=rig.device, kernels="tuned")
    measured = found["measured"]
    ceilings = f"{measured['flops_per_second'] / 1e12:.2f} TFLOP/s, {measured['bytes_per_second'] / 1e9:.0f} GB/s"
    yield Finding("ceilings", None, f"{found['device']}: {ceilings}", found)
    failed = [kernel["kernel"] for kernel in found["kernels"] if not kernel["passed"]]
    yield Finding("kernels", not failed, f"wrong: {', '.join(failed)}" if failed else "all match the reference")
    if rig.has_candle:
        wrong = [k["kernel"] for k in brim("check", device=rig.device, kernels="candle")["kernels"] if not k["passed"]]
        yield Finding("candle", not wrong, f"wrong: {', '.join(wrong)}" if wrong else "matches the reference")
    else:
        yield Finding("candle", False, "this bundle was built without candle-cuda")
    absent = [name for name, counter in found["counters"].items() if "absent" in counter]
    yield Finding("counters", None, f"absent: {', '.join(absent)}" if absent else "all can be read")


def sanitizer(rig: Rig) -> Iterator[Finding]:
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if not (program and rig.on_gpu):
        yield Finding("compute-sanitizer", None, "skipped: it needs a GPU, and compute-sanitizer on PATH")
        return
    # `brim check` launches every one that the card can use.
    own_kernels = "|".join((BUNDLE / "names.txt").read_text().split())
    for tool in ["memcheck", "racecheck"]:
        command = [
            program,
            "--tool",
            tool,
            "--error-exitcode",
            "9",
            "--report-api-errors",
            "no",
            "--kernel-name",
            f"regex=^({own_kernels})$",
        ]
        run = subprocess.run([*command, BRIM, "check", "--device", rig.device], capture_output=True, text=True)
        log = (run.stdout + run.stderr).strip()
        passed = None if "Device not supported" in log else run.returncode == 0
        summary = "skipped: it refuses this device" if passed is None else log.rpartition("\n")[2]
        yield Finding(f"compute-sanitizer {tool}", passed, summary, log[-4000:])


def answers(server: Server, prompts: list[list[int]], at_once: int) -> list[Any]:
    def answer(prompt: list[int]) -> Any:
        settings = {"max_tokens": OUTPUT_TOKENS, "temperature": 1, "top_p": 0.9, "seed": 1, "ignore_eos": True}
        return server.complete(prompt=prompt, logprobs=5, **settings)["choices"][0]["logprobs"]

    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(answer, prompts))


def errors(rig: Rig, folder: str, prompts: list[list[int]], found: list[Any]) -> tuple[float, float]:
    """How far brim, and transformers in bf16, are from transformers in f32 on brim's top tokens."""
    import torch
    from transformers import AutoModelForCausalLM

    exact, narrow = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(rig.device)
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = theirs = 0.0
    for prompt, answer in zip(prompts, found, strict=True):
        tokens = torch.tensor([prompt + [int(token) for token in answer["tokens"][:-1]]], device=rig.device)
        with torch.inference_mode():
            truth, bf16 = (m(tokens).logits[0, -OUTPUT_TOKENS:].float().log_softmax(-1).cpu() for m in (exact, narrow))
        for step, top in enumerate(answer["top_logprobs"]):
            for token, logprob in top.items():
                expected = truth[step, int(token)].item()
                ours = max(ours, abs(logprob - expected))
                theirs = max(theirs, abs(bf16[step, int(token)].item() - expected))
    return ours, theirs


def numerics(rig: Rig) -> Iterator[Finding]:
    import torch

    from make_references import random_model

    source = random.Random(1)
    prompts = [source.choices(range(VOCABULARY), k=length) for length in PROMPT_LENGTHS]
    shape = {"num_hidden_layers": 3, "hidden_size": 768, "intermediate_size": 1024, "vocab_size": VOCABULARY}
    shape |= {"num_key_value_heads": 2, "max_position_embeddings": 4096}
    for head_size, heads in [(64, 6), (128, 8), (256, 4)]:
        with tempfile.TemporaryDirectory() as folder:
            model = random_model(head_size, head_dim=head_size, num_attention_heads=heads, **shape)
            model.to(torch.bfloat16).save_pretrained(folder)
            for kernels in ["tuned", "candle"] if rig.has_candle else ["tuned"]:
                with rig.serve(Path(folder), "--kv-cache-mib=256", kernels=kernels) as server:
                    found = answers(server, prompts, len(prompts))
                ours, theirs = errors(rig, folder, prompts, found)
                summary = f"error {ours:.4f}; transformers' bf16 has {theirs:.4f}"
                yield Finding(f"{kernels}, heads of {head_size}", ours <= 2 * theirs, summary, [ours, theirs])

            with rig.serve(Path(folder), "--kv-cache-mib=256", "--max-step-tokens=300", deterministic=True) as server:
                same = answers(server, prompts, len(prompts)) == answers(server, prompts, 1)
            summary = f"batched and alone from the cache are {'identical' if same else 'different'}"
            yield Finding(f"invariance, heads of {head_size}", same, summary)
