"""What the checks and benchmarks of upstreams share: servers that keep their logs, and light streaming clients."""

import asyncio
import json
import re
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bench import Bench, Json, get, serving
from wire import connected, request

HERE = Path(__file__).resolve().parent
TOKEN = re.compile(rb'"(?:text|content)": ?"')


class Server(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]


@contextmanager
def started(bench: Bench, name: str, command: list[str], health: str = "/health", port: int = 0) -> Iterator[Server]:
    """If anything fails while it runs, the end of its log is printed."""
    log = bench.out / f"{name}.log"
    try:
        with serving(command, health, log, port) as (url, process):
            yield Server(url, process)
    except (Exception, SystemExit):
        if lines := log.read_text(errors="replace").splitlines()[-15:]:
            print(f"The end of {log}:", *(f"    {line:.300}" for line in lines), sep="\n", file=sys.stderr)
        raise


def brim(
    bench: Bench, name: str, config: str, *flags: str, variables: Json | None = None, port: int = 0
) -> AbstractContextManager[Server]:
    """Its config, its log and its new ledger are files of that name. It takes models only from the cache."""
    settings = [f"{variable}={value}" for variable, value in {"HF_HUB_OFFLINE": 1, **(variables or {})}.items()]
    command = bench.serve_command(config, bench.new_ledger(name), *flags, name=name)
    return started(bench, name, ["env", *settings, *command], port=port)


def mock(bench: Bench, name: str, dialect: str, *flags: str, port: int = 0) -> AbstractContextManager[Server]:
    command = [sys.executable, str(HERE / "mock_upstreams.py"), dialect, "{port}", *flags]
    return started(bench, name, command, "/seen", port)


def rows(bench: Bench, name: str, query: str) -> list[Any]:
    with closing(sqlite3.connect(bench.out / f"{name}.db")) as ledger:
        return ledger.execute(query).fetchall()


def report(bench: Bench, name: str, *flags: str) -> Json:
    return bench.run("report", f"--ledger={bench.out / name}.db", *flags)


def scraped(url: str, series: str) -> float:
    """The sum of any server's metrics whose lines begin with that pattern."""
    return sum(float(line.split()[-1]) for line in get(f"{url}/metrics").splitlines() if re.match(series, line))


def until(is_so: Callable[[], object], what: str, seconds: float = 20) -> None:
    end = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < end, f"waited {seconds} s in vain until {what}"
        time.sleep(0.05)


@dataclass(eq=False)
class Call:
    """A request, streamed or whole, and what has come of it so far. It parses no chunk that is only a token."""

    body: Json
    key: str = ""
    status: int = 0
    sent: float = 0
    ended: float = 0
    # When each chunk of text came.
    times: list[float] = field(default_factory=list, repr=False)
    usage: Json | None = None
    error: Any = None

    async def send(self, url: str, pause: float = 0) -> None:
        """It pauses between connecting and sending. Cancel it to hang up."""
        route = "/v1/chat/completions" if "messages" in self.body else "/v1/completions"
        data = request(self.body, route, f"authorization: Bearer {self.key}\r\n" if self.key else "")
        async with connected(url) as (reader, writer):
            await asyncio.sleep(pause)
            self.sent = time.monotonic()
            writer.write(data)
            self.status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
            async for line in reader:
                if TOKEN.search(line):
                    self.times.append(time.monotonic())
                if b'"error":' in line or b'"receipt":' in line:
                    parsed = json.loads(line.removeprefix(b"data:"))
                    self.usage, self.error = parsed.get("usage") or self.usage, parsed.get("error") or self.error
        self.ended = time.monotonic()
