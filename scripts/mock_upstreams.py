"""Mocks of vLLM 0.36 and SGLang 1.0.1, with their metrics, cached-token reports and parsers turned on.

    python scripts/mock_upstreams.py vllm 8001

Two things are the mocks' own:
- GET /seen gives the requests so far, and how many were cancelled.
- The field "mock_fault": {"status": 503} makes a request fail. With "after": N it fails in place of its token N, and so
  inside a stream. The error quotes the mock's API key.

Unlike these mocks, SGLang refreshes its gauges only every 40 decode steps, and may take 4 s to notice that a caller
left before the first token.
"""

import argparse
import asyncio
import json
import time
import uuid
from collections import deque

from bench import Json
from mock_dialects import Dialect, Sglang, Vllm
from mock_http import Exchange, compact, serve
from mock_model import CONTEXT, Engine, Job, RefusalError, prompts

DIALECTS: dict[str, type[Dialect]] = {"vllm": Vllm, "sglang": Sglang}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Mock:
    def __init__(self, dialect: Dialect, key: str) -> None:
        self.dialect, self.engine, self.key = dialect, dialect.engine, key
        self.requests, self.cancelled = deque[Json](maxlen=10_000), 0

    async def handle(self, exchange: Exchange) -> None:
        if exchange.path == "/seen":
            open_now = len(self.engine.running) + len(self.engine.waiting)
            exchange.reply({"requests": list(self.requests), "cancelled": self.cancelled, "open": open_now})
            return
        try:
            body = json.loads(exchange.body or "{}")
            self.requests.append({"path": exchange.path, "headers": exchange.headers, "body": body})
            job = await self.route(exchange, body)
        except (RefusalError, LookupError, TypeError, ValueError, AttributeError) as error:
            refusal = error if isinstance(error, RefusalError) else RefusalError(400, f"Bad request: {error!r}")
            exchange.reply(self.dialect.error(refusal, is_event=False), refusal.status)
            return
        if job:
            self.engine.add(job)
            try:
                await self.answer(exchange, job)
            except asyncio.CancelledError:
                self.cancelled += self.engine.drop(job)
                raise

    async def route(self, exchange: Exchange, body: Json) -> Job | None:
        """Answers, or else gives the job that will."""
        dialect, path, is_post = self.dialect, exchange.path, exchange.method == "POST"
        if self.key and dialect.needs_key(path) and exchange.headers.get("authorization") != f"Bearer {self.key}":
            exchange.reply({"error": "Unauthorized"}, 401)
        elif is_post and path in ("/v1/chat/completions", "/v1/completions"):
            job = Job(body, is_chat="chat" in path)
            dialect.check(job)
            if "mock_fault" in body and "after" not in body["mock_fault"]:
                raise self.fault(body)
            return job
        elif is_post and path in [f"{prefix}/tokenize" for prefix in dialect.tokenize_prefixes]:
            tokens = prompts(body)[0]
            exchange.reply({"count": len(tokens), "max_model_len": CONTEXT, "tokens": tokens})
        elif is_post and path in [f"{prefix}/detokenize" for prefix in dialect.tokenize_prefixes]:
            exchange.reply({dialect.detokenized: "".join(map(chr, body["tokens"]))})
        elif path == "/metrics":
            exchange.reply(dialect.metrics())
        elif (page := dialect.pages().get(path)) is not None:
            if isinstance(dialect, Sglang) and path.startswith("/health"):
                # It generates a token, and looks for it once a second.
                await asyncio.sleep(1)
            exchange.reply(page)
        else:
            exchange.reply({"detail": "Not Found"}, 404)
        return None

    def fault(self, body: Json) -> RefusalError:
        return RefusalError(body["mock_fault"]["status"], f"The mock was told to fail. Its key is '{self.key}'.")

    async def answer(self, exchange: Exchange, job: Job) -> None:
        dialect, streams, failure = self.dialect, bool(job.body.get("stream")), None
        kind = ("chat.completion.chunk" if streams else "chat.completion") if job.is_chat else "text_completion"
        head = dialect.identity(job, uuid.uuid4().hex) | {"object": kind, "created": int(time.time())}
        if streams and not dialect.holds_headers:
            exchange.begin_stream()
        for count in range(sum(len(choice.tokens) for choice in job.choices)):
            choice, place = await job.outputs.get()
            if streams and dialect.holds_headers and count == 0:
                exchange.begin_stream()
            if job.body.get("mock_fault", {}).get("after") == count:
                failure = self.fault(job.body)
                self.engine.drop(job)
                break
            for chunk in dialect.chunks(choice, place) if streams else []:
                exchange.event(compact(head | chunk))
        if streams:
            if failure:
                exchange.event(compact(dialect.error(failure, is_event=True)))
            for chunk in dialect.last_chunks(job, has_failed=bool(failure)):
                exchange.event(compact(head | chunk))
            exchange.end_stream()
        elif failure:
            exchange.reply(dialect.error(failure, is_event=False), failure.status)
        else:
            exchange.reply(head | dialect.whole(job))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dialect", choices=DIALECTS)
    parser.add_argument("port", type=int)
    parser.add_argument("--model", default=MODEL, help="the Hugging Face name or the folder that it reports")
    parser.add_argument("--served-model-name", help="default: the value of --model")
    parser.add_argument("--api-key", default="")
    parser.add_argument("--step-ms", type=float, default=10)
    parser.add_argument("--slots", type=int, default=256, help="the most choices in a step")
    given = parser.parse_args()
    dialect = DIALECTS[given.dialect]
    engine = Engine(given.step_ms / 1e3, given.slots, dialect.block)
    mock = Mock(dialect(given.served_model_name or given.model, given.model, engine), given.api_key)
    await asyncio.gather(engine.run(), serve(given.port, mock.handle))


if __name__ == "__main__":
    asyncio.run(main())
