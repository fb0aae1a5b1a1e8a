"""An upstream that costs little for each token, for timing brim alone: `python fast_upstream.py PORT STEP_MS`.

It streams text as vLLM does. A first token comes at once, so that a TTFT holds no wait for a step.
"""

import asyncio
import json
import sys
import time
from dataclasses import dataclass, field

from mock_http import Exchange, compact, serve
from mock_upstreams import MODEL

PROMPT_TOKENS = 16
CHUNK = (
    b'{"id":"cmpl-0123456789abcdef","object":"text_completion","created":1800000000,"model":%b,"choices":[%%b],'
    b'"usage":{"prompt_tokens":%d,"total_tokens":%%d,"completion_tokens":%%d}}'
) % (compact(MODEL), PROMPT_TOKENS)
GOING, LAST = (
    compact({"index": 0, "text": " word", "logprobs": None, "finish_reason": reason, "stop_reason": None})
    for reason in (None, "length")
)


@dataclass(eq=False)
class Answer:
    exchange: Exchange
    length: int
    made: int = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def send(self, choice: bytes) -> None:
        self.exchange.event(CHUNK % (choice, PROMPT_TOKENS + self.made, self.made))


class Fast:
    def __init__(self) -> None:
        self.answers, self.tokens = set[Answer](), 0

    def advance(self, answer: Answer) -> None:
        answer.made += 1
        self.tokens += 1
        answer.send(GOING if answer.made < answer.length else LAST)
        if answer.made == answer.length:
            answer.send(b"")
            answer.exchange.end_stream()
            self.answers.discard(answer)
            answer.ended.set()

    async def run(self, step_seconds: float) -> None:
        while True:
            await asyncio.sleep(step_seconds - time.monotonic() % step_seconds)
            for answer in list(self.answers):
                self.advance(answer)

    async def handle(self, exchange: Exchange) -> None:
        match exchange.path:
            case "/v1/completions":
                answer = Answer(exchange, json.loads(exchange.body)["max_tokens"])
                self.answers.add(answer)
                exchange.begin_stream()
                self.advance(answer)
                try:
                    await answer.ended.wait()
                finally:
                    self.answers.discard(answer)
            case "/v1/models":
                card = {"id": MODEL, "object": "model", "owned_by": "vllm", "root": MODEL, "max_model_len": 8192}
                exchange.reply({"object": "list", "data": [card]})
            case "/metrics":
                values = {"num_requests_running": len(self.answers), "num_requests_waiting": 0}
                values["generation_tokens_total"] = self.tokens
                labels = f'engine="0",model_name="{MODEL}"'
                exchange.reply("".join(f"vllm:{name}{{{labels}}} {value}\n" for name, value in values.items()))
            case path:
                exchange.reply("", 200 if path == "/health" else 404)


async def main(port: str, step_ms: str) -> None:
    fast = Fast()
    await asyncio.gather(fast.run(float(step_ms) / 1e3), serve(int(port), fast.handle))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
