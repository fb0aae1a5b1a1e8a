"""Checks brim beside real neighbours: a router in front of two replicas, an OTLP receiver, and schemathesis.

    python scripts/check_fleet.py target/release/brim

It needs vllm-router, phoenix (the package arize-phoenix) and schemathesis on PATH.
"""

import asyncio
import json
import math
import random
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

from bench import Bench, Json, free_port, get, metric, serving, show
from wire import request, send

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS = 120


def ask(url: str, number: int) -> Json:
    body: Json = {"model": MODEL, "messages": [{"role": "user", "content": f"Count from {number}."}], "max_tokens": 12}
    body |= {"stream": True, "stream_options": {"include_usage": True}} if number % 2 else {}
    sent = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode())
    sent.add_header("content-type", "application/json")
    with urllib.request.urlopen(sent, timeout=120) as response:
        last = next(line for line in response.read().decode().splitlines() if '"receipt"' in line)
    return dict(json.loads(last.removeprefix("data: "))["usage"])


def check_router(bench: Bench) -> None:
    ledgers = [f"--ledger={bench.out / name}.db" for name in "ab"]
    command = [bench.brim, "serve", "--http=127.0.0.1:{port}", "--grpc=127.0.0.1:0", "--threads=1"]
    with ExitStack() as running, ThreadPoolExecutor(8) as clients:
        (first, drained), (second, kept) = (running.enter_context(serving([*command, one])) for one in ledgers)
        router = ["vllm-router", "--host=127.0.0.1", "--port={port}", "--policy=round_robin"]
        # It stops choosing a replica after 10 failures in a row, so a request must outlast that many.
        router += ["--retry-max-retries=20"]
        router += [f"--prometheus-port={free_port()}", "--prometheus-host=127.0.0.1", "--worker-urls", first, second]
        url, _ = running.enter_context(serving(router))
        answers = clients.map(ask, [url] * REQUESTS, range(REQUESTS))
        deadline = time.monotonic() + 120
        while metric(first, "requests_total") < REQUESTS / 4 or not (
            open_at_drain := metric(first, "requests_running")
        ):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        drained.send_signal(signal.SIGTERM)
        usages, by_second = list(answers), metric(second, "requests_total")
        kept.send_signal(signal.SIGTERM)
        assert drained.wait(60) == kept.wait(60) == 0
    booked = bench.run("report", *ledgers)["requests"]
    assert booked["completion_tokens"] == sum(usage["completion_tokens"] for usage in usages), booked
    assert math.isclose(booked["cost"], sum(usage["cost"] for usage in usages)), booked
    show("router", answered=len(usages), by_second=by_second, open_at_drain=open_at_drain, booked=booked["requests"])


@contextmanager
def receiver(bench: Bench) -> Iterator[dict[str, str]]:
    """Arize Phoenix, with its address for each protocol."""
    grpc = free_port()
    settings = [f"WORKING_DIR={bench.out}", "HOST=127.0.0.1", "PORT={port}", f"GRPC_PORT={grpc}"]
    settings += ["TELEMETRY_ENABLED=false", "ALLOW_EXTERNAL_RESOURCES=false"]
    with serving(["env", *(f"PHOENIX_{setting}" for setting in settings), "phoenix", "serve"], "/healthz") as (url, _):
        yield {"http/protobuf": url, "grpc": f"http://127.0.0.1:{grpc}"}


def check_traces(bench: Bench, urls: dict[str, str], protocol: str) -> None:
    project, parents = protocol[:4], [f"{random.getrandbits(128):032x}" for _ in range(5)]
    variables = {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol, "OTEL_EXPORTER_OTLP_ENDPOINT": urls[protocol]}
    variables["OTEL_RESOURCE_ATTRIBUTES"] = f"openinference.project.name={project}"
    with mock.patch.dict("os.environ", variables), bench.server() as url:
        headers = [f"traceparent: 00-{parent}-00f067aa0ba902b7-01\r\n" for parent in parents] + [""]
        body = {"prompt": "A private matter", "max_tokens": 5, "min_tokens": 5}
        answers = [asyncio.run(send(url, request(body, headers=header))) for header in headers]
    received: list[Json] = []
    for _ in range(60):
        time.sleep(1)
        with suppress(urllib.error.HTTPError):
            received = json.loads(get(f"{urls['http/protobuf']}/v1/projects/{project}/spans"))["data"]
        if len(received) >= 4 * len(answers):
            break
    traces: dict[str, dict[str, Json]] = defaultdict(dict)
    for span in received:
        traces[span["context"]["trace_id"]][span["name"]] = span
    assert len(traces) == len(answers) and set(parents) < traces.keys() and "private" not in str(received), received
    costs = {}
    for spans in traces.values():
        root, *phases = (spans[name] for name in [f"text_completion {MODEL}", "queue", "prefill", "decode"])
        assert {phase["parent_id"] for phase in phases} == {root["context"]["span_id"]}
        edges = [root["start_time"], *(phase["end_time"] for phase in phases)]
        assert edges[:3] == [phase["start_time"] for phase in phases]
        assert root["attributes"]["gen_ai.usage.output_tokens"] == 5 and root["attributes"]["brim.receipt.joules"] > 0
        assert root["attributes"]["gen_ai.response.finish_reasons"] == ["length"]
        costs[root["attributes"]["gen_ai.response.id"]] = root["attributes"]["brim.cost"]
    assert costs == {json.loads(answer.text)["id"]: (answer.usage or {})["cost"] for answer in answers}
    show("traces", protocol=protocol, traces=len(traces), spans=sum(map(len, traces.values())))


def check_schema(bench: Bench) -> None:
    """The pool is small, so that no answer is long. One worker, since Python 3.11 can't parse source on two threads."""
    with bench.server("", "--kv-cache-mib=2", bench.new_ledger()) as url:
        checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        command = ["schemathesis", "run", f"{url}/openapi.json", f"--checks={checks}", "--max-examples=100", "--seed=1"]
        subprocess.run([*command, "--request-timeout=120"], check=True, cwd=bench.out)
        assert "ok" in get(f"{url}/health") and metric(url, "requests_total", "failed") == 0


def main(brim: str, *steps: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(brim, Path(folder))
        if not steps or "router" in steps:
            check_router(bench)
        if not steps or "traces" in steps:
            with receiver(bench) as urls:
                for protocol in urls:
                    check_traces(bench, urls, protocol)
        if not steps or "schema" in steps:
            check_schema(bench)


if __name__ == "__main__":
    main(*sys.argv[1:])
