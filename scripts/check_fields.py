"""Walks OpenAI's request schema. Each valid value must be served, or refused for a reason that the manual gives.

    python scripts/check_fields.py target/release/brim

The schema is read from the openai package's types, which are generated from OpenAI's published document.
"""

import json
import re
import sys
import tempfile
import urllib.error
from collections import abc
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Required, Union, get_args, get_origin

from openai._types import SequenceNotStr
from openai.types import completion_create_params as text_params
from openai.types.chat import completion_create_params as chat_params
from typing_extensions import get_type_hints, is_typeddict

from bench import Bench, Json, post, show

DOCS = Path(__file__).resolve().parent.parent / "docs"
REFUSED = (DOCS / "api.md").read_text().split("### Refused fields")[1].split("###")[0]
TOOL = {"type": "function", "function": {"name": "a"}}
SCALARS: dict[type, list[Any]] = {str: ["a"], int: [1], float: [0.5], bool: [True, False], NoneType: [None]}
# The types don't say what these strings and objects mean.
EXAMPLES: dict[str, list[Any]] = {
    "model": ["brim"],
    "logit_bias": [{}, {"5": -100}],
    "schema": [{"type": "object"}],
    "parameters": [{"type": "object", "properties": {}}],
    "allowed_tools.tools": [[TOOL]],
}
# Other refusals: words in the error, and the sentence of the manual that gives their reason.
REASONS = {
    "brim reads text only": "brim reads text only",
    "prompt: is required": "`prompt` is required",
    "only function tools": "brim has only function tools",
    "no other tools": "brim has only function tools",
}


def is_required(field: Any) -> bool:
    origin: Any = get_origin(field)
    return origin is Required


def values(kind: Any, path: str) -> Iterator[Any]:
    """Each alternative of each part comes at least once, with the other parts at their first."""
    origin, arguments = get_origin(kind), get_args(kind)
    if known := [examples for name, examples in EXAMPLES.items() if f".{path}".endswith(f".{name}")]:
        yield from known[0]
    elif origin in (Union, UnionType, Required):
        for alternative in arguments:
            yield from values(alternative, path)
    elif origin is Literal:
        yield from arguments
    elif origin in (list, abc.Iterable, abc.Sequence, SequenceNotStr):
        yield from ([item] for item in values(arguments[0], path))
    elif origin is dict:
        yield from ({}, {"a": "a"})
    elif is_typeddict(kind):
        fields = get_type_hints(kind, include_extras=True)
        each = {name: list(values(field, f"{path}.{name}")) for name, field in fields.items()}
        least = {name: each[name][0] for name, field in fields.items() if is_required(field)}
        yield from (least | {name: value} for name in fields for value in each[name])
    else:
        yield from SCALARS[kind]


def walk(url: str, kind: Any, least: Json) -> None:
    manual, served, refused = " ".join(page.read_text() for page in DOCS.glob("*.md")), 0, 0
    for name, field in get_type_hints(kind, include_extras=True).items():
        for value in {json.dumps(value): value for value in values(field, name)}.values():
            body = least | {"max_tokens": 2} | ({"tools": [TOOL]} if name == "tool_choice" else {}) | {name: value}
            if body["max_tokens"] is None:
                body["max_completion_tokens"] = 2
            try:
                assert post(url, body)["choices"], body
                served += 1
            except urllib.error.HTTPError as response:
                error = json.load(response)["error"]
                is_listed = f"`{error['param']}`" in REFUSED and not re.search(r"\bline \d", error["message"])
                has_reason = any(words in error["message"] and said in manual for words, said in REASONS.items())
                assert response.code == 400 and (is_listed or has_reason), (body, error)
                refused += 1
    show("fields", route=url.split("/v1/")[1], served=served, refused_as_documented=refused)


def main(brim: str) -> None:
    with tempfile.TemporaryDirectory() as out, Bench(brim, Path(out)).server("", "--served-model-name=brim") as url:
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        walk(f"{url}/v1/chat/completions", chat_params.CompletionCreateParamsNonStreaming, chat)
        walk(f"{url}/v1/completions", text_params.CompletionCreateParamsNonStreaming, {"prompt": "Hi"})


if __name__ == "__main__":
    main(sys.argv[1])
