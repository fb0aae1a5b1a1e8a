"""What the check and the benchmark of batch jobs share: a server to kill, and the audit of a job's results."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bench import Bench, Json, free_port
from upstream_rig import Server, report, rows, started

CHAT = "/v1/chat/completions"


class Restartable:
    """It keeps its port, its ledger and its jobs."""

    def __init__(self, bench: Bench, name: str, command: list[str], stack: ExitStack) -> None:
        self.bench, self.name, self.command, self.stack, self.port = bench, name, command, stack, free_port()
        self.server = self.start()
        self.url = self.server.url

    def start(self) -> Server:
        return self.stack.enter_context(started(self.bench, self.name, self.command, port=self.port))

    def restart(self, is_kill: bool = True) -> None:
        (self.server.process.kill if is_kill else self.server.process.terminate)()
        self.server.process.wait()
        self.stack.close()
        self.server = self.start()


@contextmanager
def restartable(bench: Bench, name: str, config: str, *flags: str) -> Iterator[Restartable]:
    with ExitStack() as stack:
        yield Restartable(bench, name, bench.serve_command(config, bench.new_ledger(name), *flags, name=name), stack)


def write_lines(path: Path, bodies: Iterator[Json], url: str = CHAT) -> Path:
    with path.open("w") as file:
        for index, body in enumerate(bodies):
            print(json.dumps({"custom_id": f"id-{index}", "method": "POST", "url": url, "body": body}), file=file)
    return path


def audit(bench: Bench, name: str, job: Json, output: str) -> None:
    """Each line is answered once, and the ledger's rows and totals bill exactly those answers."""
    lines = [json.loads(line) for line in output.splitlines()]
    total = job["request_counts"]["total"]
    assert [line["custom_id"] for line in lines] == [f"id-{index}" for index in range(total)], job
    usages = {line["response"]["request_id"]: line["response"]["body"]["usage"] for line in lines}
    given = {id: (one["completion_tokens"], one["cost"], one["receipt"]["charge"]) for id, one in usages.items()}
    query = "SELECT lower(hex(id)), completion_tokens, cost, charge FROM requests"
    query += f" WHERE instr(tags, '{job['id']}') AND (outcome IN ('stop', 'length') OR charge > 0)"
    booked = {id: tuple(figures) for id, *figures in rows(bench, name, query)}
    assert len(given) == total and given == booked, Counter([*given, *booked]).most_common()[-3:]
    charge = sum(figures[2] for figures in given.values())
    [reported] = [line for line in report(bench, name, "--by=tag:batch_id")["lines"] if job["id"] in str(line)]
    assert math.isclose(charge, reported["charge"]) and math.isclose(charge, job["usage"]["charge"]), (reported, job)
