"""Samples answers under many schemas, and has the jsonschema package validate them.

    python scripts/check_schemas.py target/release/brim [TOKENS]

SmolLM2 gives ten answers to each of twenty schemas. Then a model with random weights, which tries far more of each
grammar, gets the schemas of library_schemas.py: as response formats, as strict tools, and under each tool_choice.
That model has the first TOKENS of SmolLM2's 49152 tokens: 4096 by default, for speed.
"""

import json
import math
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Context
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

from jsonschema import Draft202012Validator, FormatChecker, validators

import library_schemas
import model_folder
from bench import CONFIGS, Bench, Json, post, show

CHAT = "/v1/chat/completions"
# What a tool that is not strict may go without, if its schema can't be enforced in full.
SKIPPED = ["pattern", "not", "uniqueItems", "propertyNames", "minProperties", "maxProperties", "multipleOf"]
SAMPLES = 10
WORD = {"type": "string", "maxLength": 12}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**fields: Json) -> Json:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def few(items: Json, least: int = 0) -> Json:
    return {"type": "array", "items": items, "minItems": least, "maxItems": 3}


SCHEMAS: dict[str, Json] = {
    "flat": record(name={"type": "string"}, age={"type": "integer"}, alive={"type": "boolean"}),
    "optional fields": record(a=DIGIT, b=WORD, c=DIGIT) | {"required": ["b"]},
    "nested": record(owner=record(name=WORD, home=record(city=WORD, floor=DIGIT))),
    "list of records": few(record(id=DIGIT, tags=few(WORD)), least=1),
    "tuple": {"type": "array", "prefixItems": [WORD, DIGIT, {"type": "null"}], "items": False, "minItems": 3},
    "mixed enum": {"enum": ["red", 7, None, True, [1], {"a": "b"}]},
    "awkward text": record(**{'a "key"\\\n': {"enum": ["café", "語\U0001f980", "tab\t", "</think>"]}}),
    "constants": record(version={"const": 2}, kind={"const": {"of": ["x"]}}),
    "whole range": few({"type": "integer", "exclusiveMinimum": -15, "maximum": 230, "multipleOf": 5}, least=2),
    "real range": record(share={"type": "number", "minimum": 0.25, "exclusiveMaximum": 0.75}),
    "string lengths": {"type": "string", "minLength": 5, "maxLength": 8},
    "pattern": record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    "formats": record(**{name: {"type": "string", "format": name} for name in ["date", "uuid", "ipv4"]}),
    "nullable": record(note={"type": ["string", "null"], "maxLength": 10}, count={"type": ["integer", "null"]}),
    "any of": {"anyOf": [record(error=WORD), record(value=DIGIT), few(DIGIT)]},
    "one of": {"oneOf": [record(kind={"const": "dot"}), record(kind={"const": "box"}, side=DIGIT)]},
    "all of": {"allOf": [{"type": "integer", "minimum": 100}, {"maximum": 120}]},
    "references": record(to={"$ref": "#/$defs/at"}, via={"$ref": "#/$defs/at"}) | {"$defs": {"at": record(x=DIGIT)}},
    "recursive": record(value=DIGIT, below={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}) | {"required": []},
    "map": {"type": "object", "additionalProperties": {"type": "boolean"}, "minProperties": 1, "maxProperties": 2},
}


def check(url: str, name: str) -> int:
    """Gives how many answers were cut off."""
    body: Json = {"messages": [{"role": "user", "content": f"Write an example in JSON: {name}."}]}
    body |= {"response_format": {"type": "json_schema", "json_schema": {"name": "example", "schema": SCHEMAS[name]}}}
    body |= {"n": SAMPLES, "temperature": 1, "seed": 1, "max_tokens": 120}
    choices = post(url + CHAT, body)["choices"]
    whole = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
    assert len(choices) == SAMPLES and whole, (name, choices)
    for text in whole:
        Draft202012Validator(SCHEMAS[name], format_checker=FormatChecker()).validate(json.loads(text))
    return SAMPLES - len(whole)


def validate(text: str, schema: Json, is_whole: bool) -> None:
    # Decimals, so that 0.07 is a multiple of 0.01. One with a huge exponent becomes infinite or zero.
    exact = partial(json.loads, parse_float=Context(prec=300, traps=[]).create_decimal)
    kind: Any = validators.validator_for(schema, Draft202012Validator)
    if not is_whole:
        skip: Any = validators.extend
        kind = skip(kind, dict.fromkeys(SKIPPED, lambda *_: ()) | {"oneOf": kind.VALIDATORS["anyOf"]})
    kind(exact(json.dumps({key: value for key, value in schema.items() if key != "$schema"}))).validate(exact(text))


def check_library(url: str, bias: Json, name: str, schema: Json) -> Counter[str]:
    counts: Counter[str] = Counter()
    named = {"type": "function", "function": {"name": "f"}}

    def body(**more: object) -> Json:
        sampling = {"temperature": 1, "seed": counts.total(), "logit_bias": bias, "max_tokens": 200}
        return {"messages": [{"role": "user", "content": "Go"}], **sampling, **more}

    def as_tool(choice: object, strict: bool = False, **more: object) -> Json:
        tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
        other = {"type": "function", "function": {"name": "g"}}
        tools = [tool] if choice == "required" else [tool, other]
        return body(tools=tools, tool_choice=choice, parallel_tool_calls=False, **more)

    def allowed(mode: str) -> Json:
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [named]}}

    def refusal(asked: Json) -> str:
        """A stream's status comes before its first token, so this is empty for a failure in mid-answer."""
        try:
            post(url + CHAT, asked | {"stream": True})
        except HTTPError as error:
            return str(json.load(error)["error"]["message"]) if error.code == 400 else ""
        except json.JSONDecodeError:
            pass
        return ""

    def sample(asked: Json, is_whole: bool = True, may_refuse: bool = False) -> bool:
        try:
            choice = post(url + CHAT, asked)["choices"][0]
        except HTTPError as error:
            cause = refusal(asked)
            assert may_refuse and cause, error.read()
            counts["refused as strict"] += 1
            show("refused as strict", schema=name, cause=cause)
            return False
        message, is_cut_off = choice["message"], choice["finish_reason"] == "length"
        counts["cut off" if is_cut_off else "valid"] += 1
        if not is_cut_off:
            text = message["tool_calls"][0]["function"]["arguments"] if "tools" in asked else message["content"]
            validate(text, schema, is_whole)
        return True

    try:
        held_to = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        is_whole = sample(body(response_format=held_to), may_refuse=True) and sample(as_tool(named, strict=True))
        for forced in ("required", named, allowed("required")):
            sample(as_tool(forced), is_whole)
        for free in ("none", "auto", allowed("auto")):
            post(url + CHAT, as_tool(free, max_tokens=1))
    except Exception as error:
        error.add_note(f"{name}: {json.dumps(schema)}")
        raise
    return counts


def check_libraries(bench: Bench, pool: ThreadPoolExecutor, tokens: int) -> None:
    schemas = library_schemas.schemas()
    assert len(schemas) >= 200, len(schemas)
    model = model_folder.fill(bench.out, "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}Go")
    shape = json.loads((CONFIGS / "shapes/small/config.json").read_text())
    shape |= {"hidden_size": 64, "num_attention_heads": 1, "vocab_size": tokens, "eos_token_id": 2}
    bench.write("config.json", json.dumps(shape))
    vocabulary = model_folder.keep_first_tokens(bench.out, tokens)
    # Left to chance, a string would hardly ever end.
    bias = {str(vocabulary[token]): amount for token, amount in {'"': math.log(tokens / 2), "}": 2, "]": 2}.items()}
    with bench.server("", model, "--random-weights") as url:
        counts = sum(pool.map(partial(check_library, url, bias), schemas, schemas.values()), Counter[str]())
    show("libraries", schemas=len(schemas), **counts)
    assert counts["valid"] > 5 * counts["cut off"] and counts["refused as strict"] < len(schemas) / 4, counts


def main(brim: str, tokens: str = "4096") -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4) as pool:
        bench = Bench(brim, Path(folder))
        with bench.server() as url:
            cut_off = sum(pool.map(check, [url] * len(SCHEMAS), SCHEMAS))
        show("schemas", schemas=len(SCHEMAS), valid=SAMPLES * len(SCHEMAS) - cut_off, cut_off=cut_off)
        check_libraries(bench, pool, int(tokens))


if __name__ == "__main__":
    main(*sys.argv[1:])
