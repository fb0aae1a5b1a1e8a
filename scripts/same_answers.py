"""Asks the same of a server directly and through brim, with the openai client, and lists what differs."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import openai

from bench import Json

CHAT: Json = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 12}
TEXT: Json = {"prompt": "The capital of France is", "max_tokens": 8}
LONGER = CHAT | {"max_tokens": 80}
PLACE: Json = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Paris", "Oslo"]}}}
PLACE |= {"required": ["city"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PLACE}} for name in ("weather", "time")]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE, "strict": True}}
PIECES = ("text", "content", "reasoning", "reasoning_content", "arguments")


class Case(NamedTuple):
    body: Json
    # A pattern that a mock's own answer must have, or the case would prove nothing.
    shows: str
    stream_options: Json | None = {"include_usage": True}  # noqa: RUF012


ANY_SERVER = {
    "chat": Case(CHAT, '"content"'),
    "text": Case(TEXT, '"cached_tokens"'),
    "an end token": Case(CHAT | {"max_tokens": 48}, '"stop"'),
    "tools": Case(CHAT | {"max_tokens": 48, "tools": TOOLS, "tool_choice": "required"}, '"weather".*"time"'),
    "a schema": Case(CHAT | {"max_tokens": 24, "response_format": SCHEMA}, "Paris|Oslo"),
    "chat logprobs": Case(CHAT | {"max_tokens": 4, "logprobs": True, "top_logprobs": 2}, '"top_logprobs"'),
    "text logprobs": Case(TEXT | {"max_tokens": 3, "logprobs": 2}, '"token_logprobs"'),
    "two choices": Case(CHAT | {"n": 2}, '"index": 1'),
    "an unknown field": Case(CHAT | {"not_in_any_api": {"list": [1, 2.5, None, "é"]}}, '"content"'),
    "a bad field": Case(CHAT | {"response_format": {"type": "sonnet"}}, '"status": 400'),
}
ENGINES_OWN = {"stop": " ", "kv_transfer_params": {"do_remote_decode": True}, "return_cached_tokens_details": True}
NAMED = {"type": "function", "function": {"name": "time"}}
MOCKS_ONLY = {
    "a named tool": Case(LONGER | {"tools": TOOLS, "tool_choice": NAMED}, '"time"'),
    "reasoning": Case(LONGER | {"chat_template_kwargs": {"enable_thinking": True}}, '"reasoning(_content)?"'),
    "logprobs of an end token": Case(LONGER | {"logprobs": True}, "im_end"),
    "two prompts": Case(TEXT | {"prompt": ["One day", "At night"], "n": 2}, '"index": 3'),
    "the engine's own fields": Case(CHAT | ENGINES_OWN, '"stop_reason".*"remote_block_ids"|"matched_stop".*"sglext"'),
    "token ids": Case(TEXT | {"prompt": [72, 105], "return_token_ids": True}, '"token_ids"'),
    "no usage": Case(CHAT, '"content"', None),
    "running usage": Case(CHAT, '"content"', {"include_usage": True, "continuous_usage_stats": True}),
    "a long prompt": Case(TEXT | {"prompt": "a" * 9000}, "maximum context length"),
    "a full queue": Case(CHAT | {"mock_fault": {"status": 429}}, '"status": 429'),
    "an error before a token": Case(CHAT | {"mock_fault": {"status": 400, "after": 0}}, '"status": 400'),
    "an error after a token": Case(CHAT | {"mock_fault": {"status": 500, "after": 3}}, "told to fail"),
}


def client(url: str, key: str = "unused") -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120)


def create(api: openai.OpenAI, model: str, body: Json) -> Any:
    route: Any = api.chat.completions if "messages" in body else api.completions
    named = {name: body[name] for name in ("messages", "prompt", "stream") if name in body}
    return route.create(model=model, **named, extra_body=body)


def join(whole: Json, chunk: Json) -> None:
    for name, value in chunk.items():
        if isinstance(value, dict) and name != "usage":
            join(whole.setdefault(name, {}), value)
        elif name in ("choices", "tool_calls"):
            for part in value or []:
                parts = whole.setdefault(name, [])
                parts.extend({} for _ in range(len(parts), part["index"] + 1))
                join(parts[part["index"]], part)
        elif isinstance(value, list) or (isinstance(value, str) and name in PIECES):
            whole[name] = whole[name] + value if name in whole else value
        elif value is not None:
            whole[name] = value


def pruned(value: Any, nothing: tuple[object, ...] = (None, "", [], {})) -> Any:
    """A server's stream and its whole answer differ in which empty fields they spell out."""
    if isinstance(value, dict):
        inner = {name: pruned(each, nothing) for name, each in value.items()}
        return {name: each for name, each in inner.items() if each not in nothing}
    return [pruned(each, nothing) for each in value] if isinstance(value, list) else value


def ask(api: openai.OpenAI, model: str, body: Json) -> Json:
    """The answer or the error. A stream is joined, and `chunks` has each chunk's choices and running count."""
    answer: Json = {}
    try:
        response = create(api, model, body)
        if not body.get("stream"):
            return dict(pruned(response.to_dict(warnings=False)))
        for chunk in (each.to_dict(warnings=False) for each in response):
            join(answer, chunk)
            if chunk.get("choices"):
                count = (chunk.get("usage") or {}).get("completion_tokens")
                answer.setdefault("chunks", []).append({"choices": chunk["choices"], "completion_tokens": count})
    except openai.APIStatusError as error:
        # The client takes `error` out of a body. A 5xx may have reached brim as an event, which SGLang wraps.
        whole_body = error.response.json() if error.status_code < 500 and isinstance(error.body, dict) else None
        answer = {"status": error.status_code, "error": error.body, "body": whole_body}
    except openai.APIConnectionError:
        raise
    except openai.APIError as error:
        parts = [choice.get("delta", choice) for choice in answer.get("choices", [])]
        if any(part.get(name) for part in parts for name in (*PIECES, "tool_calls")):
            answer["error"] = error.body
        else:
            # brim sends nothing before a token, so it gives such an error as a status.
            answer = {"status": error.body.get("code") if isinstance(error.body, dict) else None, "error": error.body}
    return dict(pruned(answer))


def comparable(answer: Json, body: Json, is_mock: bool) -> Json:
    # SGLang's `metadata` is in no stream, so brim can't have it.
    kept = {name: answer[name] for name in answer.keys() - {"id", "created", "model", "timings", "metadata", "usage"}}
    usage = {name: value for name, value in answer.get("usage", {}).items() if name not in ("cost", "receipt")}
    # llama.cpp counts only one choice in each `usage`.
    if is_mock or "n" not in body:
        kept["usage"] = pruned(usage, (0, {}))
    if not is_mock:
        kept.pop("chunks", None)
    if "mock_fault" in body and "after" in body["mock_fault"]:
        kept.pop("body", None)
    for choice in kept.get("choices", []):
        for call in choice.get("message", choice.get("delta", {})).get("tool_calls", []):
            call.pop("index", None)
            if not is_mock:
                call["id"] = "id" in call
    return kept


def differences(direct: Any, through: Any, path: str = "") -> Iterator[str]:
    if isinstance(direct, dict) and isinstance(through, dict):
        for name in sorted(direct.keys() | through.keys()):
            yield from differences(direct.get(name), through.get(name), f"{path}.{name}")
    elif isinstance(direct, list) and isinstance(through, list) and len(direct) == len(through):
        for place, pair in enumerate(zip(direct, through, strict=True)):
            yield from differences(pair[0], pair[1], f"{path}[{place}]")
    elif not (
        math.isclose(direct, through, abs_tol=1e-4) if {type(direct), type(through)} == {float} else direct == through
    ):
        yield f"{path} is {direct!r:.400} directly, and {through!r:.400} through brim"


class Pair(NamedTuple):
    direct: openai.OpenAI
    through: openai.OpenAI
    model: str
    is_mock: bool

    def compare(self, case: Case, streams: bool) -> tuple[Json, list[str]]:
        """Gives the direct answer, and the faults of brim's, which is asked for last."""
        body = case.body | {"temperature": 0}
        if streams:
            body |= pruned({"stream": True, "stream_options": case.stream_options})
        direct, through = (ask(api, self.model, body) for api in (self.direct, self.through))
        wanted, got = (comparable(answer, body, self.is_mock) for answer in (direct, through))
        if "error" in wanted:
            # An error in a stream has no body of its own, and may have no code.
            got = {name: value for name, value in got.items() if name in wanted or name not in ("status", "body")}
        faults = list(differences(wanted, got))[:5]
        if self.is_mock and not re.search(case.shows, json.dumps(direct)):
            faults.append(f"the mock's own answer lacks {case.shows}: {direct}")
        if "error" not in through:
            if through.get("model") != self.model:
                faults.append(f"brim's answer names the model {through.get('model')}")
            if "usage" in direct and through.get("usage", {}).get("receipt", {}).get("time_source") != "estimated":
                faults.append(f"brim's usage has no estimated receipt: {through.get('usage')}")
        return direct, faults
