"""Times brim beside llama.cpp: same cores, weights and prompts, in turns, with one server up at a time.

    scripts/peer_benchmark.py --llama-server PATH --gguf F16.gguf --gguf BF16.gguf

Build llama.cpp for this CPU (-DGGML_NATIVE=ON): a generic build is several times slower.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import get, serving

TOKENS = 128
# Clients, and requests in all.
ALONE, CROWD = (1, 6), (32, 64)
# One at a time takes as long whatever waits behind it, so one wave of requests is enough.
CROWD_ONE_WAVE = (32, 32)


@dataclass
class Contender:
    name: str
    # "{port}" stands for a free port.
    command: list[str]
    cases: list[tuple[int, int]]


def load(brim: str, url: str, case: tuple[int, int], seed: int) -> dict[str, Any]:
    flags = {"url": url, "clients": case[0], "requests": case[1], "prompt-seed": seed + case[0]}
    flags |= {"prompt-tokens": TOKENS, "output-tokens": TOKENS}
    command = [brim, "load", "--json", *(f"--{name}={value}" for name, value in flags.items())]
    result: dict[str, Any] = json.loads(subprocess.check_output(command))["targets"][0]["result"]
    if result["completion_tokens"] != case[1] * TOKENS:
        sys.exit(f"{url} did not answer every request in full: {result['errors']}")
    return result


def peak(metrics: str, name: str) -> float:
    return float(re.findall(rf"^brim_peak_{name}_per_second\S* (\S+)$", metrics, re.MULTILINE)[0])


def contenders(arguments: argparse.Namespace) -> list[Contender]:
    threads = str(arguments.threads)
    brim = [arguments.brim, "serve", "--model", arguments.model, "--threads", threads]
    brim += ["--http", "127.0.0.1:{port}", "--grpc", "127.0.0.1:0", "--policy"]
    llama = [arguments.llama_server, "--port", "{port}", "-t", threads, "-fa", "on"]
    llama += ["-np", "32", "-c", "49152", "--cache-ram", "0", "-m"]
    return [
        Contender("brim", [*brim, "adaptive"], [ALONE, CROWD]),
        Contender("brim serial", [*brim, "serial"], [CROWD_ONE_WAVE]),
        *(Contender(f"llama.cpp {Path(gguf).stem}", [*llama, gguf], [ALONE, CROWD]) for gguf in arguments.gguf),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", action="append", required=True, help="the same model; repeatable")
    parser.add_argument("--brim", default="target/release/brim")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    results: dict[tuple[int, str], list[dict[str, Any]]] = defaultdict(list)
    peaks: dict[str, list[float]] = {"flops": [], "bytes": []}
    for _ in range(arguments.repeats):
        seed = random.getrandbits(32)
        for contender in contenders(arguments):
            with serving(contender.command) as (url, _):
                for case in contender.cases:
                    result = load(arguments.brim, url, case, seed)
                    results[case[0], contender.name].append(result)
                    rate = result["output_tokens_per_second"]
                    print(f"{contender.name} at {case[0]}: {rate:.1f} tokens/s", file=sys.stderr)
                if contender.name.startswith("brim"):
                    for name, seen in peaks.items():
                        seen.append(peak(get(f"{url}/metrics"), name))

    def median(runs: list[dict[str, Any]], key: str) -> float:
        return float(statistics.median(run[key]["p50"] if key.endswith("_ms") else run[key] for run in runs))

    print("| Clients | Server | Output tokens/s (range) | brim over it | TTFT ms | TPOT ms | Longest gap ms |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for (clients, name), runs in sorted(results.items()):
        rates = [run["output_tokens_per_second"] for run in runs]
        rate, ours = statistics.median(rates), median(results[clients, "brim"], "output_tokens_per_second")
        latencies = " | ".join(f"{median(runs, key):.1f}" for key in ("ttft_ms", "tpot_ms", "longest_gap_ms"))
        spread = f"{min(rates):.0f}-{max(rates):.0f}"
        print(f"| {clients} | {name} | {rate:.1f} ({spread}) | {ours / rate:.2f} | {latencies} |")
    print(f"\nBest probes: {max(peaks['flops']) / 1e9:.0f} GFLOP/s, {max(peaks['bytes']) / 1e9:.1f} GB/s")


if __name__ == "__main__":
    main()
