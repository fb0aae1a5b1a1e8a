"""Checks brim on this machine's GPU in under 10 minutes, and writes results.json.

python3 check.py --out RESULTS [--peer http://127.0.0.1:8000] [--device cpu]

Each step runs in a process of its own, so one that fails or hangs doesn't stop the rest.
"""

import argparse
import contextlib
import json
import lzma
import os
import signal
import subprocess
import sys
import sysconfig
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import correctness
import speed
from rig import BRIM, Finding, Rig

BUDGET_SECONDS = 560
# In order of importance, with the most seconds that each may take.
STEPS = {
    "device": (correctness.device, 40),
    "numerics": (correctness.numerics, 130),
    "sweep": (speed.sweep, 160),
    "compare": (speed.compare, 150),
    "deterministic": (speed.deterministic, 60),
    "candle": (speed.candle, 70),
    "sanitizer": (correctness.sanitizer, 70),
    "transformers": (speed.transformers_generate, 90),
    "peers": (speed.peers, 90),
}


def run_apart(step: str, seconds: float) -> list[dict[str, Any]]:
    if seconds < 5:
        return [asdict(Finding(step, False, "no time was left"))]
    command = [sys.executable, *sys.argv, "--step", step]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, start_new_session=True) as process:
        try:
            printed, log = process.communicate(timeout=seconds)
            fault = log.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            printed, log = process.communicate()
            fault = f"stopped after {seconds:.0f} s"
        finally:
            # A step that crashed may have left its server running.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    findings = [json.loads(line) for line in printed.splitlines() if line.startswith('{"name"')]
    return findings + ([asdict(Finding(step, False, fault[:200], log[-4000:]))] if process.returncode else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder for results.json")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu to try the script on a small shape")
    parser.add_argument("--peer", action="append", default=[], help="a vLLM or SGLang URL; repeatable")
    parser.add_argument("--only", action="append", choices=STEPS, help="run this step alone; repeatable")
    parser.add_argument("--step", choices=STEPS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        # brim loads cuBLAS by name; the toolkit's copy, or torch's, may not be on the library path.
        folders = ["/usr/local/cuda/lib64", f"{sysconfig.get_path('purelib')}/nvidia/cu13/lib"]
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))
        for finding in STEPS[arguments.step][0](Rig(arguments.device, arguments.peer)):
            print(json.dumps(asdict(finding)), flush=True)
        return

    Path(BRIM).write_bytes(lzma.decompress(Path(f"{BRIM}.xz").read_bytes()))
    Path(BRIM).chmod(0o755)
    arguments.out.mkdir(parents=True, exist_ok=True)
    start, findings = time.monotonic(), []
    for step in arguments.only or STEPS:
        for found in run_apart(step, min(STEPS[step][1], BUDGET_SECONDS - (time.monotonic() - start))):
            verdict = {True: "ok", False: "FAILED", None: "-"}[found["passed"]]
            print(f"{found['name']:<34} {verdict:<7} {found['summary']}", flush=True)
            findings.append(found)
        results = {"device": arguments.device, "seconds": time.monotonic() - start, "findings": findings}
        (arguments.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    print(f"Wrote {arguments.out / 'results.json'} after {time.monotonic() - start:.0f} s")
    sys.exit(any(found["passed"] is False for found in findings))


if __name__ == "__main__":
    main()
