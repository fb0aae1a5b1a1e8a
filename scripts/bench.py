"""What the benchmarks and checks share: starting a server, loading it and reading its metrics."""

import argparse
import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CONFIGS = Path(__file__).resolve().parent.parent / "configs"
Json = dict[str, Any]


def show(step: str, **figures: object) -> None:
    print(json.dumps({"step": step, **figures}), flush=True)


def get(url: str) -> str:
    with urllib.request.urlopen(url, timeout=60) as response:
        return str(response.read().decode())


def post(url: str, body: Json) -> Json:
    sent = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    with urllib.request.urlopen(sent, timeout=600) as response:
        return dict(json.load(response))


def metric(url: str, name: str, label: str = "") -> float:
    lines = re.findall(rf"^brim_{name}\{{(.*)\}} (\S+)$", get(f"{url}/metrics"), re.MULTILINE)
    return sum(float(value) for labels, value in lines if label in labels)


def tenant(name: str, key: str) -> str:
    """Its section of a config. The key is also put in the variable of that name, for a workload to use."""
    os.environ[key] = key
    return f'[[tenants]]\nname = "{name}"\napi_key_sha256 = "{hashlib.sha256(key.encode()).hexdigest()}"\n'


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def beside(*command: str, log: Path = Path(os.devnull)) -> Iterator[subprocess.Popen[bytes]]:
    variables = os.environ | {"BRIM_LEDGER": "off"}
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=variables) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def serving(
    command: list[str], health: str = "/health", log: Path = Path(os.devnull), port: int = 0
) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """In the command, "{port}" stands for the port, which is a free one unless it is given."""
    port = port or free_port()
    url, command = f"http://127.0.0.1:{port}", [part.replace("{port}", str(port)) for part in command]
    with beside(*command, log=log) as server:
        for _ in range(3000):
            if server.poll() is not None:
                sys.exit(f"the server stopped; run it to see why: {' '.join(command)}")
            try:
                get(url + health)
                break
            except OSError:
                time.sleep(0.2)
        yield url, server


@dataclass
class Bench:
    brim: str
    out: Path
    trace: str = ""
    # Of the server that was started last.
    pid: int = 0

    def workload(self, name: str, requests: int = 300) -> list[str]:
        flags = {
            "chat": [f"--workload={CONFIGS}/workloads/short-chat.toml"],
            "documents": [f"--workload={CONFIGS}/workloads/documents.toml"],
            "azure": [f"--trace={self.trace}", "--window=600:700", "--length-scale=0.1"],
        }
        return [*flags[name.split()[0]], f"--requests={requests}"]

    def run(self, *arguments: str) -> Json:
        printed = subprocess.check_output([self.brim, *arguments, "--json"], env=os.environ | {"BRIM_LOG": "warn"})
        return dict(json.loads(printed))

    def load(self, url: str, *flags: str) -> Json:
        return dict(self.run("load", f"--url={url}", *flags)["targets"][0]["result"])

    def write(self, name: str, text: str) -> Path:
        (self.out / name).write_text(text)
        return self.out / name

    def new_ledger(self, name: str = "brim") -> str:
        """The flag that names it."""
        for file in self.out.glob(f"{name}.db*"):
            file.unlink()
        return f"--ledger={self.out / name}.db"

    def serve_command(self, config: str, *flags: str, name: str) -> list[str]:
        command = [self.brim, "serve", "--http=127.0.0.1:{port}", "--grpc=127.0.0.1:0", *flags]
        return [*command, f"--config={self.write(f'{name}.toml', config)}"]

    @contextmanager
    def server(self, config: str = "", *flags: str, name: str = "brim") -> Iterator[str]:
        with serving(self.serve_command(config, *flags, name=name)) as (url, process):
            self.pid = process.pid
            yield url


def run_steps(description: str, steps: list[Callable[[Bench], None]]) -> None:
    named = {step.__name__: step for step in steps}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("steps", nargs="+", choices=named)
    parser.add_argument("--trace", default="", help="the conversation trace of github.com/Azure/AzurePublicDataset")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--brim", default="target/release/brim")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for step in arguments.steps:
        named[step](Bench(arguments.brim, arguments.out, arguments.trace))
