"""Checks that brim renders chat templates as transformers does, with and without tools.

    python scripts/check_templates.py target/release/brim [MODEL_OR_JINJA_FILE ...]

Where transformers refuses a chat or drops its tools, brim must still put all of it in the prompt.
Each template is served with SmolLM2's weights and tokenizer, so no other weights are downloaded. By default it
tries SmolLM's, and the other families' as the trl package ships them.
"""

import copy
import json
import sys
import tempfile
from importlib.metadata import distribution
from itertools import product
from pathlib import Path

from huggingface_hub import hf_hub_download
from jinja2 import TemplateError
from transformers import AutoTokenizer

import histories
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
    function = {"name": "weather", "arguments": {"city": "Bergen, not Orléans", "days": 2}}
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
ENDINGS: list[Json] = [
    {"add_generation_prompt": True},
    {"add_generation_prompt": False},
    {"continue_final_message": True},
]


def prompt_of(url: str, body: Json) -> str:
    return str(post(f"{url}/detokenize", {"tokens": post(f"{url}/tokenize", body)["tokens"]})["prompt"])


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
    tokenizer, same, adapted = AutoTokenizer.from_pretrained(bench.out), 0, 0
    with bench.server("", f"--model={bench.out}", "--kv-cache-mib=16") as url:
        for chat, tools, variables, ending in product(CHATS, [None, TOOLS], [{}, {"enable_thinking": False}], ENDINGS):
            if ending.get("continue_final_message"):
                chat = [*chat, say("assistant", "It is ")]
            try:
                expected = str(
                    tokenizer.apply_chat_template(
                        copy.deepcopy(chat), tools=tools, tokenize=False, **ending, **variables
                    )
                )
            except TemplateError:
                expected = ""
            body = {"messages": as_sent(chat), "tools": tools, "chat_template_kwargs": variables, **ending}
            rendered = prompt_of(url, body)
            needed = [word for word in ("warm", "clock", "Bergen", "12.5") if word in json.dumps(body)]
            is_whole = all(word in expected for word in needed)
            assert rendered == expected or not is_whole, f"{source}\n{rendered!r}\n{expected!r}"
            assert all(word in rendered for word in needed), f"{source}\n{rendered!r}"
            same, adapted = same + is_whole, adapted + (not is_whole)
        for framework, chat in histories.written():
            rendered = prompt_of(url, {"messages": chat, "tools": TOOLS})
            assert all(word in rendered for word in histories.WORDS), f"{source}, {framework}\n{rendered!r}"
    assert same
    show("template", source=Path(source).name, same=same, adapted=adapted)


def main(brim: str, *sources: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for file in FILES:
            Path(folder, file).symlink_to(hf_hub_download(BASE, file))
        shipped = (str(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")) for name in FAMILIES)
        for source in sources or [BASE, "HuggingFaceTB/SmolLM3-3B", *shipped]:
            check(Bench(brim, Path(folder)), source)


if __name__ == "__main__":
    main(*sys.argv[1:])
