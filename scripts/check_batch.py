"""Checks Files and Batch with the official openai client and `brim batch`, through kills, and with a 200 MB file.

    python scripts/check_batch.py target/release/brim [client] [kills] [memory]

The model is a mock upstream, so that a job is quick and the server's memory is the gateway's alone.
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from random import Random

import openai
from openai.types import Batch

from batch_rig import CHAT, Restartable, audit, restartable, write_lines
from bench import CONFIGS, Bench, Json, show, tenant
from upstream_rig import mock, until
from wire import memory_mb

CONFIG = "[rates]\nprompt = 1\noutput = 4\n" + tenant("one", "KEY_ONE") + tenant("two", "KEY_TWO")
ENDS = {"completed", "failed", "expired", "cancelled"}
MOST_MB = 50


def question(index: int, tokens: int = 4) -> Json:
    return {"messages": [{"role": "user", "content": f"What is {index} squared?"}], "max_tokens": tokens}


def connect(server: Restartable, key: str = "KEY_ONE") -> openai.OpenAI:
    """It holds each response to the client's own types."""
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, _strict_response_validation=True)


def submit(client: openai.OpenAI, path: Path) -> Batch:
    with path.open("rb") as content:
        file = client.files.create(file=content, purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")


def ended(client: openai.OpenAI, job: Batch) -> Batch:
    until(lambda: client.batches.retrieve(job.id).status in ENDS, "the job has ended", 120)
    return client.batches.retrieve(job.id)


def has_answered(client: openai.OpenAI, id: str, count: int) -> bool:
    counts = client.batches.retrieve(id).request_counts
    return counts is not None and counts.completed >= count


def check_client(bench: Bench, server: Restartable) -> None:
    client = connect(server)
    path = write_lines(bench.out / "few.jsonl", map(question, range(5)))
    file = client.files.create(file=path, purpose="batch", expires_after={"anchor": "created_at", "seconds": 3600})
    assert (file.filename, file.bytes, file.expires_at) == (path.name, path.stat().st_size, file.created_at + 3600)
    assert client.files.wait_for_processing(file.id) == file and client.files.content(file.id).text == path.read_text()
    job = client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h", metadata={"run": "nightly"}
    )
    job = ended(client, job)
    assert job.status == "completed" and job.output_file_id and job.metadata == {"run": "nightly"}, job
    audit(bench, server.name, job.model_dump(), client.files.content(job.output_file_id).text)

    long = submit(client, write_lines(bench.out / "long.jsonl", (question(index, 50) for index in range(5000))))
    until(lambda: client.batches.retrieve(long.id).model_dump()["expected_at"], "there is a forecast")
    assert client.batches.retrieve(long.id).model_dump()["expected_cost"] > 0
    assert client.batches.cancel(long.id).status == "cancelling" and ended(client, long).status == "cancelled"
    assert [one.id for one in client.batches.list(limit=1)] == [long.id, job.id]
    assert [one.id for one in client.files.list(limit=1, purpose="batch", order="asc")] == [file.id, long.input_file_id]
    other = connect(server, "KEY_TWO")
    assert not list(other.batches.list()) and not list(other.files.list())
    assert client.files.delete(file.id).deleted and file.id not in [one.id for one in client.files.list()]

    # The command, with a bad line.
    path.write_text(path.read_text() + json.dumps({"custom_id": "bad", "url": "/v1/chat", "body": {}}))
    command = [bench.brim, "batch", str(path), f"--url={server.url}", "--api-key=KEY_ONE"]
    ran = subprocess.run(command, capture_output=True, text=True)
    results = [json.loads(line) for line in ran.stdout.splitlines()]
    assert ran.returncode == 1 and f"line 6: url is /v1/chat, but this batch's endpoint is {CHAT}" in ran.stderr, ran
    assert [result["error"] is None for result in results] == [True] * 5 + [False], results
    show("client", jobs=3)


def check_kills(bench: Bench, server: Restartable) -> None:
    """`brim batch` follows the job through them all. One is a SIGTERM."""
    lines, stops, random = 3000, 8, Random(1)
    path = write_lines(bench.out / "many.jsonl", (question(index, 2 + index % 20) for index in range(lines)))
    output, client = bench.out / "results.jsonl", connect(server, "KEY_TWO")
    command = [bench.brim, "batch", str(path), f"--url={server.url}", "--api-key=KEY_TWO", f"--output={output}"]
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as follower:
        try:
            until(lambda: list(client.batches.list()), "the job is there")
            id, in_progress = client.batches.list().data[0].id, 0
            for stop in range(stops):
                until(partial(has_answered, client, id, 1 + stop * lines // (2 * stops)), "it has got further", 60)
                time.sleep(random.uniform(0, 0.03))
                in_progress += client.batches.retrieve(id).status == "in_progress"
                server.restart(is_kill=stop != 3)
            job = json.loads(follower.communicate(timeout=120)[0])
        finally:
            follower.kill()
    assert follower.returncode == 0 and in_progress >= 5, (job, in_progress)
    audit(bench, server.name, job, output.read_text())
    show("kills", lines=lines, stops_in_mid_job=in_progress)


def check_memory(bench: Bench, server: Restartable) -> None:
    """The file has the most lines that a job may. It is uploaded, sorted, run in part, cancelled and downloaded."""
    server.restart()
    client, pid = connect(server), server.server.process.pid
    before = memory_mb(pid)
    path = write_lines(bench.out / "large.jsonl", (question(index) | {"pad": "x" * 3900} for index in range(50_000)))
    job = submit(client, path)
    until(partial(has_answered, client, job.id, 1000), "it is under way", 120)
    client.batches.cancel(job.id)
    assert ended(client, job).status == "cancelled"
    with client.files.with_streaming_response.content(job.input_file_id) as response:
        assert sum(map(len, response.iter_bytes())) == path.stat().st_size > 200e6
    peak = memory_mb(pid, "VmHWM")
    show("memory", file_mb=path.stat().st_size / 1e6, before_mb=before, peak_mb=peak)
    assert peak - before < MOST_MB


def main(brim: str, *steps: str) -> None:
    checks = {"client": check_client, "kills": check_kills, "memory": check_memory}
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(brim, Path(folder))
        with (
            mock(bench, "mock", "vllm", "--step-ms=5", "--slots=64", f"--model={CONFIGS}/shapes/small") as upstream,
            restartable(bench, "brim", CONFIG, f"--upstream={upstream.url}") as server,
        ):
            for step in steps or checks:
                checks[step](bench, server)


if __name__ == "__main__":
    main(*sys.argv[1:])
