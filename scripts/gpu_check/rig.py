"""Runs the bundle's brim."""

import io
import json
import re
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parent
BRIM = str(BUNDLE / "brim")


@dataclass
class Finding:
    name: str
    # None for a figure that has no target, or a check that can't run here.
    passed: bool | None
    summary: str
    data: Any = None


def flags(**options: Any) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def brim(*arguments: str, **options: Any) -> Any:
    run = subprocess.run([BRIM, *arguments, "--json", *flags(**options)], capture_output=True, text=True)
    if not run.stdout:
        sys.stderr.write(run.stderr)
        raise RuntimeError(run.stderr.strip())
    return json.loads(run.stdout)


def pass_on_faults(log: Iterable[str]) -> None:
    """Reads the whole log, since a full pipe would block the server."""
    sys.stderr.writelines(line for line in log if " INFO " not in line)


@dataclass
class Server:
    url: str

    def complete(self, **body: Any) -> Any:
        with urllib.request.urlopen(f"{self.url}/v1/completions", json.dumps(body).encode()) as response:
            return json.load(response)

    def metrics(self) -> dict[str, float]:
        """Each metric summed over its labels."""
        sums: dict[str, float] = defaultdict(float)
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            for name, value in re.findall(r"^brim_(\w+)\{.*\} (\S+)$", response.read().decode(), re.MULTILINE):
                sums[name] += float(value)
        return dict(sums)


@dataclass
class Rig:
    device: str
    peers: list[str]

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def has_candle(self) -> bool:
        """A build with candle's CUDA back end links the driver's library."""
        return not self.on_gpu or "libcuda" in subprocess.run(["ldd", BRIM], capture_output=True, text=True).stdout

    @property
    def shape(self) -> Path:
        return BUNDLE / "shapes" / ("llama-3.1-8b" if self.on_gpu else "small")

    @contextmanager
    def serve(
        self, model: Path, *arguments: str, kernels: str = "tuned", deterministic: bool = False
    ) -> Iterator[Server]:
        """The kernels are named, so that a fallback can't pass for them."""
        with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
            print(f"[engine]\ndeterministic = {json.dumps(deterministic)}", file=config, flush=True)
            options = flags(model=model, device=self.device, config=config.name, http="127.0.0.1:0", grpc="127.0.0.1:0")
            command = [BRIM, "serve", "--ledger=off", f"--kernels={kernels}", *options, *arguments]
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
                try:
                    line, log = "", process.stderr or io.StringIO()
                    for line in log:
                        sys.stderr.write(line)
                        if ready := re.search(r"ready at (\S+)/v1", line):
                            threading.Thread(target=pass_on_faults, args=[log], daemon=True).start()
                            yield Server(ready[1])
                            return
                    raise RuntimeError(line.strip())
                finally:
                    process.terminate()
                    process.wait()
