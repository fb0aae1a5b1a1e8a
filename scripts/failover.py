"""A drill: under load, one of two replicas is killed, restarted, frozen and continued."""

import asyncio
import signal
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from bench import Bench, free_port, show
from mock_upstreams import MODEL
from upstream_rig import Call, Server, brim, rows, scraped, until

# Starts a brim or a mock of vLLM, given a name and a port.
Starter = Callable[[str, int], AbstractContextManager[Server]]
ANSWERED = r'(brim_requests_total|vllm:request_success_total)\{.*"length"'
CLIENTS, HELD, BURST = 4, 6, 6
SHORT, ENDLESS = 8, 6000


async def waited(is_so: Callable[[], object], what: str) -> None:
    await asyncio.to_thread(until, is_so, what, 40)


class Load:
    def __init__(self, url: str) -> None:
        self.url, self.tasks, self.goes_on = url, dict[Call, asyncio.Task[None]](), True

    def start(self, tokens: int, streams: bool = True) -> Call:
        """No two prompts begin alike, so brim spreads them by load."""
        user = uuid.uuid4().hex
        body = {"prompt": f"{user[:8]} is", "user": user, "max_tokens": tokens, "ignore_eos": True, "stream": streams}
        call = Call(body | {"stream_options": {"include_usage": True}} if streams else body)
        self.tasks[call] = asyncio.create_task(call.send(self.url))
        return call

    async def client(self, streams: bool) -> None:
        """One that does not stream has no token until the end, so none of its requests may fail."""
        while self.goes_on:
            await self.tasks[call := self.start(SHORT, streams)]
            assert call.status == 200, f"a request that had no token failed: {call}"

    async def served_by(self, replica: Server, which: str) -> None:
        before = await asyncio.to_thread(scraped, replica.url, ANSWERED)
        await waited(lambda: scraped(replica.url, ANSWERED) >= before + 2, f"the {which} replica answers requests")

    async def strike(self, replica: Server, blow: signal.Signals) -> None:
        """Endless streams are sure to be open when the signal comes. A burst follows before brim can know of it."""
        held = [self.start(ENDLESS) for _ in range(HELD)]
        await waited(lambda: all(call.times for call in held), "each endless stream has a token")
        replica.process.send_signal(blow)
        struck, burst = time.monotonic(), [self.start(SHORT) for _ in range(BURST)]
        await waited(lambda: any(call.ended for call in held), f"a stream ends after {blow.name}")
        noticed = time.monotonic()
        await waited(lambda: all(call.ended for call in burst), f"the requests sent after {blow.name} end")
        await waited(lambda: all(call.ended or call.times[-1] > noticed for call in held), "no stream hangs")
        assert not any(call.error for call in burst), f"a request sent after {blow.name} failed: {burst}"
        broken = [call for call in held if call.ended]
        assert len(broken) < HELD, f"{blow.name} also ended the other replica's streams: {broken}"
        assert all(call.error for call in broken), f"a stream ended with no error after {blow.name}: {broken}"
        for call in held:
            self.tasks[call].cancel()
        slowest = max(call.ended for call in burst) - struck
        figures = {"broken": len(broken), "noticed_s": noticed - struck, "slowest_new_request_s": slowest}
        show("failover", signal=blow.name, **figures, error=broken[0].error)


async def disturb(url: str, victim: Server, restart: Callable[[], Server]) -> list[Call]:
    load = Load(url)
    async with asyncio.timeout(300), asyncio.TaskGroup() as clients:
        for client in range(CLIENTS):
            clients.create_task(load.client(streams=client > 0))
        await load.served_by(victim, "first")
        await load.strike(victim, signal.SIGKILL)
        victim = await asyncio.to_thread(restart)
        await load.served_by(victim, "restarted")
        try:
            await load.strike(victim, signal.SIGSTOP)
        finally:
            victim.process.send_signal(signal.SIGCONT)
        await load.served_by(victim, "continued")
        load.goes_on = False
    return list(load.tasks)


def judge(call: Call) -> str:
    """Gives the outcome that the ledger must have."""
    assert call.status == 200 and call.times, f"a request that had no token failed: {call}"
    if call.error:
        assert call.error["message"], f"an error names no cause: {call}"
        return "failed"
    if not call.ended and call.body["max_tokens"] == ENDLESS:
        return "cancelled"
    assert call.usage and call.usage["completion_tokens"] == SHORT, (
        f"an answer is cut or doubled, with no error: {call}"
    )
    return "length"


def drill(bench: Bench, start: Starter) -> None:
    port = free_port()
    with ExitStack() as servers:
        victim, other = (servers.enter_context(start(*which)) for which in (("victim", port), ("other", 0)))
        config = f'[[models]]\nname = "{MODEL}"\nupstream = ["{victim.url}", "{other.url}"]\n'
        # So loose that no request waits for an endless stream to end.
        config += '[targets]\ntpot_ms = 5000\noccupancy = "off"\n'
        with brim(bench, "failover", config) as outer:
            calls = asyncio.run(disturb(outer.url, victim, lambda: servers.enter_context(start("restarted", port))))
    outcomes = Counter((call.body["user"], judge(call)) for call in calls)
    booked = Counter(rows(bench, "failover", "SELECT user, outcome FROM requests"))
    assert booked == outcomes, f"the ledger lacks {list(outcomes - booked)}, and has {list(booked - outcomes)} too many"
    show("failover", booked_once=len(calls), **Counter(outcome for _, outcome in outcomes))
