"""The model and the step loop under the mocks. A token is one character, and an answer depends only on its request."""

import asyncio
import json
from collections import Counter, deque
from dataclasses import dataclass
from random import Random
from typing import Any, Literal, NamedTuple

from bench import Json

CONTEXT = 8192
POOL_TOKENS = 1 << 18
END_ID = 2
WORDS = ["the", "tide", "brings", "salt", "café", "to", "a", "quiet", "harbour", "語", "and", "gulls"]


class RefusalError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param = status, message, param


class Token(NamedTuple):
    """A `hidden` one is a marker, an end token or part of a stop string. A `call` one holds a function's name."""

    kind: Literal["content", "reasoning", "call", "arguments", "hidden"]
    text: str = ""
    call: int = 0

    @property
    def id(self) -> int:
        return ord(self.text[0]) if self.text else END_ID

    def ranked(self, count: int) -> list[tuple[str, float]]:
        """Itself and the next most likely tokens, each with its log-probability."""
        texts = [self.text or "<|im_end|>", *(chr(self.id + 32 + rank) for rank in range(1, count))]
        return [(text, -(1 + self.id % 7) / 16 - rank) for rank, text in enumerate(texts)]


@dataclass(eq=False)
class Choice:
    job: "Job"
    index: int
    prompt: list[int]
    tokens: list[Token]
    finish: str
    stop: str | None
    cached: int = 0
    made: int = 0

    def text(self, kind: str, call: int = 0) -> str:
        return "".join(token.text for token in self.tokens if (token.kind, token.call) == (kind, call))

    def reasoning_tokens(self, count: int) -> int:
        return sum(token.kind == "reasoning" for token in self.tokens[:count])

    def call_id(self, call: int) -> str:
        return f"{Random(str((self.prompt, self.index, call))).getrandbits(64):016x}"


def instance(schema: Json, root: Json, chance: Random) -> Any:
    if "$ref" in schema:
        return instance(root["$defs"][schema["$ref"].split("/")[-1]], root, chance)
    if "enum" in schema:
        return chance.choice(schema["enum"])
    match schema.get("type", "object"):
        case "object":
            return {name: instance(inner, root, chance) for name, inner in schema.get("properties", {}).items()}
        case "array":
            return [instance(schema.get("items", {}), root, chance)]
        case "integer" | "number":
            return chance.randrange(100)
        case "boolean":
            return chance.random() < 0.5
        case _:
            return chance.choice(WORDS)


def spelled(schema: Json, chance: Random) -> str:
    return json.dumps(instance(schema, schema, chance), ensure_ascii=False)


def prose(chance: Random, words: int) -> str:
    return " ".join(chance.choices(WORDS, k=words))


def prompts(body: Json) -> list[list[int]]:
    given: Any
    if "messages" in body:
        turns = [f"<{turn['role']}>{turn.get('content') or ''}\n" for turn in body["messages"]]
        given = "".join([*(f"{tool['function']['name']}\n" for tool in body.get("tools") or []), *turns, "<assistant>"])
    else:
        given = body["prompt"]
    several: list[Any] = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    return [[ord(letter) for letter in one] if isinstance(one, str) else list(one) for one in several]


class Job:
    """One request, with every token of its answer planned."""

    def __init__(self, body: Json, is_chat: bool) -> None:
        self.body, self.is_chat, self.n = body, is_chat, int(body.get("n") or 1)
        self.format: Json = body.get("response_format") or {"type": "text"}
        if self.format["type"] not in ("text", "json_object", "json_schema"):
            raise RefusalError(400, f"{self.format['type']} is no type of response_format", "response_format")
        each = [prompt for prompt in prompts(body) for _ in range(self.n)]
        self.choices = [self.plan(index, prompt) for index, prompt in enumerate(each)]
        # A choice, and the place of the token that it has just made.
        self.outputs = asyncio.Queue[tuple[Choice, int]]()

    @property
    def firsts(self) -> list[Choice]:
        """One for each prompt."""
        return self.choices[:: self.n]

    def functions(self) -> list[Json]:
        choice, offered = self.body.get("tool_choice"), [tool["function"] for tool in self.body.get("tools") or []]
        if isinstance(choice, dict):
            return [function for function in offered if function["name"] == choice["function"]["name"]]
        return [] if not offered or choice == "none" or self.body["messages"][-1]["role"] == "tool" else offered

    def plan(self, index: int, prompt: list[int]) -> Choice:
        body, chance = self.body, Random(str((prompt, index, self.body.get("seed"))))
        limit = body.get("max_completion_tokens") if self.is_chat else None
        limit = limit or body.get("max_tokens") or (CONTEXT - len(prompt) if self.is_chat else 16)
        if len(prompt) >= CONTEXT or len(prompt) + limit > CONTEXT:
            raise RefusalError(400, f"This model's maximum context length is {CONTEXT} tokens.", "input_tokens")
        tokens, stop, hidden = list[Token](), None, Token("hidden")
        if (body.get("chat_template_kwargs") or {}).get("enable_thinking"):
            tokens += [hidden, *(Token("reasoning", letter) for letter in prose(chance, 3)), hidden]
        if functions := self.functions():
            for call, function in enumerate(functions):
                arguments = spelled(function.get("parameters", {}), chance)
                tokens += [hidden, Token("call", function["name"], call)]
                tokens += [Token("arguments", letter, call) for letter in arguments]
        else:
            text = prose(chance, limit if body.get("ignore_eos") else chance.randint(3, 6))
            if self.format["type"] != "text":
                text = spelled(self.format.get("json_schema", {}).get("schema", {}), chance)
            stops = [body["stop"]] if isinstance(body.get("stop"), str) else body.get("stop") or []
            if stop := min((each for each in stops if each in text), key=text.index, default=None):
                text = text[: text.index(stop)]
            tokens += [Token("content", letter) for letter in text]
        tokens += [hidden] * (len(stop) if stop else 1)
        if len(tokens) > limit:
            return Choice(self, index, prompt, tokens[:limit], "length", None)
        return Choice(self, index, prompt, tokens, "tool_calls" if functions else "stop", stop)


class Engine:
    """Each step gives a token to every running choice. A prompt is computed in the step of its first token."""

    def __init__(self, step_seconds: float, slots: int, block: int) -> None:
        self.step_seconds, self.slots, self.block = step_seconds, slots, block
        self.waiting, self.running = deque[Choice](), list[Choice]()
        self.cache = deque[tuple[str | None, list[int]]](maxlen=32)
        self.counts = Counter[str]()
        self.has_work = asyncio.Event()

    @property
    def used_tokens(self) -> int:
        return sum(len(choice.prompt) + choice.made for choice in self.running)

    def add(self, job: Job) -> None:
        salt = job.body.get("cache_salt")
        for choice in job.choices:
            choice.cached = self.hit(salt, choice.prompt)
        self.cache.extend((salt, choice.prompt) for choice in job.firsts)
        self.waiting.extend(job.choices)
        self.has_work.set()

    def hit(self, salt: str | None, prompt: list[int]) -> int:
        """The last token is always computed."""

        def shared(other: list[int]) -> int:
            most = min(len(prompt) - 1, len(other))
            return next((place for place in range(most) if prompt[place] != other[place]), most)

        longest = max((shared(other) for its_salt, other in self.cache if its_salt == salt), default=0)
        return longest - longest % self.block

    def drop(self, job: Job) -> bool:
        """Says whether it had work left."""
        self.waiting = deque(choice for choice in self.waiting if choice.job is not job)
        self.running = [choice for choice in self.running if choice.job is not job]
        return any(choice.made < len(choice.tokens) for choice in job.choices)

    async def run(self) -> None:
        while await self.has_work.wait():
            while self.waiting and len(self.running) < self.slots:
                self.running.append(self.waiting.popleft())
            await asyncio.sleep(self.step_seconds)
            for choice in self.running:
                self.advance(choice)
            self.running = [choice for choice in self.running if choice.made < len(choice.tokens)]
            if not self.running and not self.waiting:
                self.has_work.clear()

    def advance(self, choice: Choice) -> None:
        choice.job.outputs.put_nowait((choice, choice.made))
        choice.made += 1
        self.counts["output"] += 1
        if choice.made == 1:
            self.counts.update(prompt=len(choice.prompt), cached=choice.cached, begun=1)
        if choice.made == len(choice.tokens):
            self.counts["length" if choice.finish == "length" else "stop"] += 1
            self.counts.update(ended_prompt=len(choice.prompt), ended_cached=choice.cached, ended_output=choice.made)
