"""Checks that brim renders chat templates as transformers does, with and without tools.

    python scripts/check_templates.py target/release/brim [MODEL_OR_JINJA_FILE_OR_FOLDER ...]

Where transformers refuses a chat or drops its tools, brim must still put all of it in the prompt.
Each template is served with SmolLM2's weights and tokenizer, so no other weights are downloaded. By default it
tries SmolLM's and Granite's, and the other families' as the trl package ships them.
A folder stands for its .jinja files.
"""

import copy
import json
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import distribution
from itertools import product
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from jinja2 import TemplateError
from transformers import AutoTokenizer

import histories
from bench import Bench, Json, post, show

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
MODELS = [BASE, "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"]
FAMILIES = [
    *("llama3", "llama3_1", "llama3_2", "mistral", "mistral_v2", "mistral_v3", "mistral_medium_3_5"),
    *("qwen2", "qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"),
    *("gemma3", "gemma4", "gemma4_v10", "gptoss", "phi3", "phi3_5", "phi4", "phi4_mini"),
]
THOUGHT = "It needs a forecast."
PLACE = {
    "city": {"type": "string", "description": "Such as 'Orléans' <or> \"Oslo\""},
    "days": {"type": "integer", "description": "Ahead", "default": 1},
    "hourly": {"type": ["boolean", "null"], "description": "In detail"},
    "units": {"type": "array", "description": "By rank", "items": {"type": "string", "enum": ["C", "F"]}},
    "near": {
        "type": "object",
        "description": "A point",
        "properties": {"x": {"type": "number", "description": "East"}},
    },
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "Any text", "default": None},
}
WEATHER = {"name": "weather", "description": "A forecast", "parameters": {"type": "object", "properties": PLACE}}
CLOCK = {"name": "clock", "description": "The time", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]


def say(role: str, content: str, **more: object) -> Json:
    return {"role": role, "content": content, **more}


def calls(*ids: str, **more: object) -> list[Json]:
    def call(id: str, city: str) -> Json:
        function = {"name": "weather", "arguments": {"city": f"{city}, not Orléans", "days": 2, "hourly": True}}
        return {"id": id, "type": "function", "function": function}

    asked = say("assistant", "", tool_calls=list(map(call, ids, ["Bergen", "Narvik"])), **more)
    return [asked, *(say("tool", '{"high": 12.5}', tool_call_id=id) for id in ids)]


SYSTEM, USER = say("system", " Be brief.\n"), say("user", 'Is it <b>"warm"</b> in 語 \U0001f980? ')
CHATS = [
    [USER],
    [SYSTEM, USER],
    [SYSTEM, USER, say("assistant", "<think>\nHm.\n</think>\n\nWhere?"), USER],
    [USER, *calls("a1b2c3d4e")],
    [USER, *calls("a1b2c3d4e", reasoning_content=THOUGHT)],
    [USER, say("assistant", "Where?", reasoning_content=THOUGHT), USER],
    [SYSTEM, USER, *calls("a1b2c3d4e", "f5g6h7i8j"), say("assistant", "Mild."), USER],
]
VARIABLES: list[Json] = [{}, {"enable_thinking": False}, {"enable_thinking": True, "thinking": True}]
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


def respelled(chat: list[Json]) -> Iterator[list[Json]]:
    """The chat with its reasoning in the places where gpt-oss's and Ministral's templates look for it."""

    def as_part(message: Json) -> Json:
        return {"content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": message["content"]}]}

    yield [{**one, "thinking": THOUGHT} if "reasoning_content" in one else one for one in chat]
    yield [{**one, **as_part(one)} if "reasoning_content" in one else one for one in chat]


def reference(tokenizer: Any, chat: list[Json], **options: object) -> str:
    """What transformers renders, or nothing if the template refuses the chat."""

    def render(chat: list[Json]) -> str:
        try:
            return str(tokenizer.apply_chat_template(copy.deepcopy(chat), tokenize=False, **options))
        except (TemplateError, TypeError):
            return ""

    prompts = [render(one) for one in (chat, *respelled(chat))]
    # A template that knows no parts prints their list as it is.
    return next((prompt for prompt in prompts if THOUGHT in prompt and "'thinking'" not in prompt), prompts[0])


def check(bench: Bench, source: str) -> None:
    template = (
        Path(source).read_text() if Path(source).is_file() else AutoTokenizer.from_pretrained(source).chat_template
    )
    bench.write("chat_template.jinja", template)
    tokenizer, same, adapted = AutoTokenizer.from_pretrained(bench.out), 0, 0
    with bench.server("", f"--model={bench.out}", "--kv-cache-mib=16") as url:
        for chat, tools, variables, ending in product(CHATS, [None, TOOLS], VARIABLES, ENDINGS):
            if ending.get("continue_final_message"):
                chat = [*chat, say("assistant", "It is ")]
            expected = reference(tokenizer, chat, tools=tools, **ending, **variables)
            body = {"messages": as_sent(chat), "tools": tools, "chat_template_kwargs": variables, **ending}
            rendered = prompt_of(url, body)
            needed = [word for word in ("warm", "clock", "Bergen", "Narvik", "12.5") if word in json.dumps(body)]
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
        for source in sources or [*MODELS, *shipped]:
            for template in sorted(map(str, Path(source).glob("*.jinja"))) or [source]:
                check(Bench(brim, Path(folder)), template)


if __name__ == "__main__":
    main(*sys.argv[1:])
