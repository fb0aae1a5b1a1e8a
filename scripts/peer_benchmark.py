"""Times brim beside its peers: same cores, weights and prompts, in turns, with one up at a time.

    python scripts/peer_benchmark.py --gguf Q4_K_M.gguf --llama-server PATH --openvino
    python scripts/peer_benchmark.py --gguf BF16.gguf --llama-server PATH --openvino --precision bf16

Build llama.cpp for this CPU (-DGGML_NATIVE=ON): a generic build is several times slower. --openvino needs the
openvino-genai package. It runs at its default precision, with no HTTP, which favours it a little.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from bench import Bench, Json, get, serving


class Case(NamedTuple):
    prompt: int
    output: int
    clients: int

    @property
    def requests(self) -> int:
        return max(self.clients, 3)

    def __str__(self) -> str:
        return f"{self.prompt}/{self.output}x{self.clients}"


USUAL = [Case(128, 128, 1), Case(128, 128, 8), Case(128, 128, 32), Case(2048, 32, 4)]
CASES = {str(case): case for case in [*USUAL, Case(1024, 256, 16)]}
# Gives the output tokens a second of each case.
Contender = Callable[[list[Case], int], Iterator[float]]
# A peer under this share of another's speed is not the one to beat, and its repeats would take the longest.
OUTRUN = 0.75


def roofline(profile: Json, case: Case) -> float:
    """Output tokens a second if each product, and attention, ran at whichever ceiling binds it."""
    shape, (flops, bandwidth) = profile["shape"], profile["peaks"].values()
    heads, kv_heads = (shape[key] * shape["head_size"] * shape["layers"] for key in ("heads", "kv_heads"))
    plain = shape["hidden"] * (2 * (heads + kv_heads) + 3 * shape["intermediate"] * shape["layers"])
    full = {"pair_flops": 4 * heads, "read": 2 * kv_heads}
    costs = shape.get("costs", {"weights": plain, "row_flops": 2 * plain, "full": full, "state_bytes": 0})
    head, pair_flops = shape["hidden"] * shape["vocabulary"], costs["full"]["pair_flops"]
    stored = shape.get("stored")
    read = stored["layers"] + stored["head"] if stored else (costs["weights"] + head) * shape["weight_bytes"]
    if experts := costs.get("experts"):
        # As if rows chose evenly.
        unread = (1 - experts["active"] / experts["count"]) ** case.clients
        whole = experts["layers"] * experts["count"] * experts["weights"] * shape["weight_bytes"]
        read -= unread * (stored["experts"] if stored else whole)
    prompt = (costs["row_flops"] * case.prompt + pair_flops * case.prompt**2 / 2) / flops
    products = max((costs["row_flops"] + 2 * head) / flops, read / bandwidth / case.clients)
    kv_bytes = costs["full"]["read"] * (4 if shape.get("kv_f32") else 2)
    attention = (case.prompt + case.output / 2) * max(pair_flops / flops, kv_bytes / bandwidth)
    attention += 2 * costs["state_bytes"] / bandwidth
    return float(case.output / (prompt + (case.output - 1) * (products + attention)))


def load(brim: str, url: str, case: Case, seed: int) -> float:
    flags = [f"--prompt-tokens={case.prompt}", f"--output-tokens={case.output}", f"--clients={case.clients}"]
    flags += [f"--requests={case.requests}", f"--prompt-seed={seed + sum(case)}", "--tpot-ms=60000", "--ttft-ms=600000"]
    result = Bench(brim, Path()).load(url, *flags)
    if result["completion_tokens"] < 0.9 * case.requests * case.output:
        sys.exit(f"{url} did not answer in full: {result['errors']}")
    # llama.cpp fails an answer that ends inside a character, after it has done the work.
    return float(case.requests * case.output / result["seconds"])


def contenders(given: argparse.Namespace, profiles: list[Json]) -> dict[str, Contender]:
    def brim(cases: list[Case], seed: int) -> Iterator[float]:
        config = f"[engine]\nprecision = '{given.precision}'\ninstructions = '{given.instructions}'\n"
        config += f"threads = {given.threads}\nkv_cache_mib = 2048\n[batching]\nspeculation = false\n"
        # Like the peers: 512 tokens a step, and no care for latency.
        config += "max_step_tokens = 512\n[targets]\ntpot_ms = 60000\noccupancy = 'off'\n"
        with Bench(given.brim, Path(given.brim).parent).server(config, f"--model={given.model or given.gguf}") as url:
            profiles.append(json.loads(get(f"{url}/profile")))
            yield from (load(given.brim, url, case, seed) for case in cases)

    def llama(cases: list[Case], seed: int) -> Iterator[float]:
        for case in cases:
            command = [given.llama_server, "--port", "{port}", "-t", str(given.threads), "-fa", "on", "-m", given.gguf]
            command += ["-np", str(case.clients), "-c", str(case.clients * (case.prompt + case.output + 64))]
            with serving([*command, "--cache-ram", "0"]) as (url, _):
                yield load(given.brim, url, case, seed)

    def openvino(cases: list[Case], seed: int) -> Iterator[float]:
        command = [sys.executable, str(Path(__file__).with_name("openvino_peer.py")), given.gguf]
        job = {"threads": given.threads, "seed": seed, "cases": [[*case, case.requests] for case in cases]}
        narrower = {"ONEDNN_MAX_CPU_ISA": "AVX2_VNNI"} if given.instructions == "avx2" else {}
        printed = subprocess.check_output([*command, json.dumps(job)], env=os.environ | narrower, text=True)
        yield from json.loads(printed.splitlines()[-1])

    wanted = {"brim": (brim, True), "llama.cpp": (llama, given.llama_server), "OpenVINO": (openvino, given.openvino)}
    return {name: contender for name, (contender, is_given) in wanted.items() if is_given}


def is_outrun(name: str, rates: dict[str, list[float]]) -> bool:
    peers = {peer: max(runs) for peer, runs in rates.items() if peer != "brim"}
    return name in peers and peers[name] < OUTRUN * max(peers.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gguf", required=True, help="the file that every server loads")
    parser.add_argument("--llama-server")
    parser.add_argument("--openvino", action="store_true")
    parser.add_argument("--brim", default="target/release/brim")
    parser.add_argument("--model", help="another form of the same model, for brim")
    parser.add_argument("--precision", choices=["exact", "int16", "bf16", "int8", "int4"], default="exact")
    parser.add_argument("--instructions", default="auto", help="avx2 needs a llama.cpp that was built for it")
    parser.add_argument("--cases", nargs="+", choices=CASES, help="tokens in/out x clients")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()

    cases, profiles = [CASES[name] for name in given.cases or map(str, USUAL)], list[Json]()
    rates: dict[Case, dict[str, list[float]]] = {case: defaultdict(list) for case in cases}
    for _ in range(given.repeats):
        seed = random.getrandbits(32)
        for name, contender in contenders(given, profiles).items():
            if not (wanted := [case for case in cases if not is_outrun(name, rates[case])]):
                continue
            for case, rate in zip(wanted, contender(wanted, seed), strict=True):
                rates[case][name].append(rate)
                print(f"{name} at {case}: {rate:.1f} tokens/s", file=sys.stderr, flush=True)

    best = profiles[0] | {"peaks": {key: max(one["peaks"][key] for one in profiles) for key in profiles[0]["peaks"]}}
    print(f"{best['device']}: {', '.join(f'{key} {peak:.3g}' for key, peak in best['peaks'].items())}\n")
    print(f"| Case | {' | '.join(rates[cases[0]])} | Over the fastest peer | Share of the roofline |")
    for case, seen in rates.items():
        ours, *peers = (statistics.median(runs) for runs in seen.values())
        cells = [f"{statistics.median(runs):.1f} ({', '.join(f'{r:.1f}' for r in runs)})" for runs in seen.values()]
        ratio = f"{ours / max(peers):.2f}" if peers else ""
        print(f"| {case} | {' | '.join(cells)} | {ratio} | {ours / roofline(best, case):.0%} |")


if __name__ == "__main__":
    main()
