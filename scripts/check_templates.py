"""Checks that brim renders chat templates as transformers does, with and without tools.

    python scripts/check_templates.py target/release/brim [MODEL_OR_JINJA_FILE ...]

Each template is served with SmolLM2's weights and tokenizer, so no other weights are downloaded. By default it
tries SmolLM's, and the other families' as the trl package ships them.
"""

import copy
import json
import sys
import tempfile
import urllib.error
from importlib.metadata import distribution
from itertools import product
from pathlib import Path

from huggingface_hub import hf_hub_download
from jinja2 import TemplateError
from transformers import AutoTokenizer

from bench import Bench, Json, post, show

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
FAMILIES = ["llama3", "llama3_1", "llama3_2", "mistral", "mistral_v2", "mistral_v3", "qwen2", "qwen2_5", "qwen3"]
PLACE = {"city": {"type": "string", "description": "Such as 'Orléans' <or> \"Oslo\""}, "days": {"type": "integer"}}
WEATHER = {"name": "weather", "description": "A forecast", "parameters": {"type": "object", "properties": PLACE}}
CLOCK = {"name": "clock", "description": "The time", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


def say(role: str, content: str, **more: object) -> Json:
    return {"role": role, "content": content, **more}


def calls(*ids: str) -> list[Json]:
    function = {"name": "weather", "arguments": {"city": "Orléans", "days": 2}}
    asked = say("assistant", "", tool_calls=[{"id": id, "type": "function", "function": function} for id in ids])
    return [asked, *(say("tool", '{"high": 12.5}', tool_call_id=id) for id in ids)]


SYSTEM, USER = say("system", " Be brief.\n"), say("user", 'Is it <b>"warm"</b> in 語 \U0001f980? ')
CHATS = [
    [USER],
    [SYSTEM, USER],
    [SYSTEM, USER, say("assistant", "<think>\nHm.\n</think>\n\nWhere?"), USER],
    [USER, *calls("a1b2c3d4e")],
    [SYSTEM, USER, *calls("a1b2c3d4e", "f5g6h7i8j"), say("assistant", "Mild."), USER],
]


def as_sent(chat: list[Json]) -> list[Json]:
    """In OpenAI's API, a call's arguments are a string."""
    chat = list(json.loads(json.dumps(chat)))
    for call in (call for message in chat for call in message.get("tool_calls", [])):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return chat


def check(bench: Bench, source: str) -> None:
    template = (
        Path(source).read_text() if Path(source).is_file() else AutoTokenizer.from_pretrained(source).chat_template
    )
    bench.write("chat_template.jinja", template)
    tokenizer, same, refused = AutoTokenizer.from_pretrained(bench.out), 0, 0
    with bench.server("", f"--model={bench.out}", "--kv-cache-mib=16") as url:
        for chat, tools, variables in product(CHATS, [None, TOOLS], [{}, {"enable_thinking": False}]):
            try:
                expected = tokenizer.apply_chat_template(
                    copy.deepcopy(chat), tools=tools, add_generation_prompt=True, tokenize=False, **variables
                )
            except TemplateError:
                expected = None
            try:
                body = {"messages": as_sent(chat), "tools": tools, "chat_template_kwargs": variables}
                rendered = post(f"{url}/detokenize", {"tokens": post(f"{url}/tokenize", body)["tokens"]})["prompt"]
            except urllib.error.HTTPError as error:
                assert error.code == 400 and expected is None, (source, error.read())
                rendered = None
            assert rendered == expected, f"{source}\n{rendered!r}\n{expected!r}"
            same, refused = same + bool(expected), refused + (not expected)
    assert same
    show("template", source=Path(source).name, same=same, refused_by_both=refused)


def main(brim: str, *sources: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for file in FILES:
            Path(folder, file).symlink_to(hf_hub_download(BASE, file))
        shipped = (str(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")) for name in FAMILIES)
        for source in sources or [BASE, "HuggingFaceTB/SmolLM3-3B", *shipped]:
            check(Bench(brim, Path(folder)), source)


if __name__ == "__main__":
    main(*sys.argv[1:])
