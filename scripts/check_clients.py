"""Checks that real clients get chats, streams, tool calls, structured output and costs from brim.

    npm install --prefix scripts/node
    python scripts/check_clients.py target/release/brim

It needs node and grpcurl on PATH, and the Python packages openai, langchain-openai and litellm.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

import openai
from openai.types import completion_create_params as text_params
from openai.types.chat import completion_create_params as chat_params
from pydantic import BaseModel

from bench import show

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
ASKED: Any = [{"role": "user", "content": QUESTION}]
GREEDY: Any = {"temperature": 0, "max_tokens": 100}


class Weather(BaseModel):
    """Gives a city's weather."""

    city: Literal["Paris", "Oslo"]
    unit: Literal["celsius", "fahrenheit"]


TOOL: Any = openai.pydantic_function_tool(Weather)


def check_openai(url: str) -> str:
    client = openai.OpenAI(base_url=url, api_key="unused")
    chat, asked = client.chat.completions, {"model": client.models.list().data[0].id, **GREEDY}
    whole = chat.create(messages=ASKED, **asked)
    *chunks, last = chat.create(messages=ASKED, stream=True, stream_options={"include_usage": True}, **asked)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert len(chunks) > 3 and "Paris" in text and text == whole.choices[0].message.content, text
    assert whole.usage.cost > 0 and last.usage.receipt["useful_flops"] > 0, last

    assert isinstance(chat.parse(messages=ASKED, response_format=Weather, **asked).choices[0].message.parsed, Weather)
    calling = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, **asked}
    called = chat.create(messages=ASKED, **calling).choices[0]
    with chat.stream(messages=ASKED, **calling) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls or []
    [call] = called.message.tool_calls
    assert called.finish_reason == "tool_calls" and call.function.arguments == streamed.function.arguments
    assert isinstance(streamed.function.parsed_arguments, Weather)
    result: Any = {"role": "tool", "tool_call_id": call.id, "content": "12 degrees"}
    assert chat.create(messages=[*ASKED, called.message, result], tools=[TOOL], **asked).choices[0].message.content

    try:
        chat.create(model=MODEL, messages=ASKED, max_tokens=0)
    except openai.BadRequestError as error:
        assert error.param == "max_tokens", error
    else:
        raise AssertionError("max_tokens=0 was accepted")
    show("openai", version=openai.__version__, cost=whole.usage.cost)
    return text


def check_langchain(url: str, text: str) -> None:
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=url, api_key="unused", model=MODEL, stream_usage=True, **GREEDY)
    whole, chunks = model.invoke(QUESTION), list(model.stream(QUESTION))
    assert whole.content == "".join(chunk.content for chunk in chunks) == text
    assert sum(chunks[1:], chunks[0]).usage_metadata["output_tokens"] == whole.usage_metadata["output_tokens"]
    for method in ["json_schema", "function_calling"]:
        assert isinstance(model.with_structured_output(Weather, method=method).invoke(QUESTION), Weather)
    calling = model.bind_tools([Weather], tool_choice="Weather")
    first, *rest = calling.stream(QUESTION)
    [call], [streamed] = calling.invoke(QUESTION).tool_calls, sum(rest, first).tool_calls
    assert Weather(**call["args"]) == Weather(**streamed["args"])
    cost = whole.response_metadata["token_usage"]["cost"]
    assert cost > 0
    show("langchain", cost=cost)


def check_litellm(url: str, text: str) -> None:
    # Or it fetches a price list.
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    import litellm

    def ask(**more: Any) -> Any:
        return litellm.completion(f"openai/{MODEL}", ASKED, api_base=url, api_key="unused", **GREEDY, **more)

    whole = ask()
    assert (
        whole.choices[0].message.content == "".join(c.choices[0].delta.content or "" for c in ask(stream=True)) == text
    )
    Weather.model_validate_json(ask(response_format=Weather).choices[0].message.content)
    calling = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "Weather"}}}
    answers = [ask(**calling), litellm.stream_chunk_builder(list(ask(stream=True, **calling)))]
    calls = [
        Weather.model_validate_json(answer.choices[0].message.tool_calls[0].function.arguments) for answer in answers
    ]
    assert calls[0] == calls[1] and whole.usage.cost > 0
    show("litellm", cost=whole.usage.cost, response_cost=whole._hidden_params.get("response_cost"))


def check_grpcurl(address: str, text: str) -> None:
    def call(*arguments: str) -> str:
        return subprocess.check_output(["grpcurl", "-plaintext", *arguments], text=True)

    assert "brim.v1.Inference" in call(address, "list")
    assert "SERVING" in call(address, "grpc.health.v1.Health/Check")
    printed = call("-d", json.dumps({"messages": ASKED, **GREEDY}), address, "brim.v1.Inference/GenerateStream")
    messages = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    assert len(messages) > 3 and int(messages[-1]["usage"]["receipt"]["usefulFlops"]) > 0, messages
    assert "".join(message.get("text", "") for message in messages) == text
    show("grpcurl", cost=messages[-1]["usage"]["cost"])


def check_manual() -> None:
    manual = (HERE.parent / "docs/api.md").read_text()
    kinds = [chat_params.CompletionCreateParamsStreaming, text_params.CompletionCreateParamsStreaming]
    fields = {field for kind in kinds for field in kind.__annotations__}
    assert not (unlisted := [field for field in fields if f"`{field}`" not in manual]), unlisted
    show("manual", openai_fields=len(fields))


def main(brim: str) -> None:
    command = [brim, "serve", "--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0", "--ledger", "off"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"ready at (\S+) and grpc://(\S+)", line) for line in server.stderr or [])
            url, address = next(filter(None, found)).groups()
            text = check_openai(url)
            subprocess.run(["node", HERE / "node/openai.test.mjs", url, text], check=True)
            check_langchain(url, text)
            check_litellm(url, text)
            check_grpcurl(address, text)
            check_manual()
        finally:
            server.terminate()


if __name__ == "__main__":
    main(sys.argv[1])
