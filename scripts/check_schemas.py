"""Samples ten answers to each of twenty schemas, and has the jsonschema package validate them.

python scripts/check_schemas.py target/release/brim
"""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jsonschema import Draft202012Validator, FormatChecker

from bench import Bench, Json, post, show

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
    choices = post(f"{url}/v1/chat/completions", body)["choices"]
    whole = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
    assert len(choices) == SAMPLES and whole, (name, choices)
    for text in whole:
        Draft202012Validator(SCHEMAS[name], format_checker=FormatChecker()).validate(json.loads(text))
    return SAMPLES - len(whole)


def main(brim: str) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Bench(brim, Path(folder)).server() as url,
        ThreadPoolExecutor(4) as pool,
    ):
        cut_off = sum(pool.map(check, [url] * len(SCHEMAS), SCHEMAS))
    show("schemas", schemas=len(SCHEMAS), valid=SAMPLES * len(SCHEMAS) - cut_off, cut_off=cut_off)


if __name__ == "__main__":
    main(sys.argv[1])
