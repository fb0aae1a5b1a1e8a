"""Checks Anthropic's Messages API with its real clients, on brim's own engine and in front of mock upstreams.

    python scripts/check_messages.py target/release/brim

It needs the Python packages anthropic and langchain-anthropic.
"""

import math
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

import anthropic
from anthropic.types import Message, message_create_params
from pydantic import BaseModel

from bench import Bench, show, tenant
from upstream_rig import brim, mock, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "MESSAGES_KEY"
QUESTION = "What is the capital of France?"
ASKED: Any = [{"role": "user", "content": QUESTION}]
# The client's own methods take no temperature.
GREEDY: Any = {"model": MODEL, "max_tokens": 100, "extra_body": {"temperature": 0}}


class Weather(BaseModel):
    """Gives a city's weather."""

    city: Literal["Paris", "Oslo"]
    unit: Literal["celsius", "fahrenheit"]


TOOLS: Any = [{"name": "weather", "input_schema": Weather.model_json_schema()}]


def connect(url: str, key: str = KEY) -> anthropic.Anthropic:
    """The client checks each response and event against its types."""
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True)


def ask(client: anthropic.Anthropic, messages: Any = ASKED, **more: Any) -> Any:
    """The whole answer, which its stream must equal."""

    def gist(message: Message) -> object:
        fields = {"type", "text", "thinking", "signature", "name", "input"}
        usage = message.usage
        counts = usage.input_tokens + (usage.cache_read_input_tokens or 0), usage.output_tokens
        blocks = [block.model_dump(include=fields) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, counts

    whole = client.messages.create(messages=messages, **GREEDY, **more)
    with client.messages.stream(messages=messages, **GREEDY, **more) as stream:
        streamed = stream.get_final_message()
    assert gist(whole) == gist(streamed), (whole, streamed)
    assert whole.usage.cost > 0 and whole.usage.receipt["device_seconds"] > 0, whole
    return whole


def check_any_backend(client: anthropic.Anthropic) -> str:
    whole = ask(client)
    text, usage = str(whole.content[0].text), whole.usage
    counted = client.messages.count_tokens(model=MODEL, messages=ASKED).input_tokens
    assert whole.stop_reason == "end_turn" and counted == usage.input_tokens + usage.cache_read_input_tokens, whole
    assert ask(client).usage.cache_read_input_tokens > 0

    stop = text[5:9]
    stopped = ask(client, stop_sequences=["never said", stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop), stopped

    for choice in [{"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}]:
        called = ask(client, tools=TOOLS, tool_choice=choice)
        [call] = called.content
        assert called.stop_reason == "tool_use" and Weather(**call.input), called
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "12 degrees"}
    history = [*ASKED, {"role": "assistant", "content": called.content}, {"role": "user", "content": [result]}]
    assert ask(client, history, tools=TOOLS).content

    assert isinstance(client.messages.parse(messages=ASKED, output_format=Weather, **GREEDY).parsed_output, Weather)
    return text


def check_prefill(client: anthropic.Anthropic) -> None:
    continued = ask(client, [*ASKED, {"role": "assistant", "content": "The capital of France is"}])
    assert continued.content[0].text.startswith(" Paris"), continued


def check_errors(url: str) -> None:
    for key, more, kind, words in [
        ("wrong", {}, anthropic.AuthenticationError, "authentication_error"),
        (KEY, {"model": "other"}, anthropic.NotFoundError, "not_found_error"),
        (KEY, {"system": "word " * 9000}, anthropic.BadRequestError, "prompt is too long"),
    ]:
        try:
            connect(url, key).messages.create(messages=ASKED, **GREEDY | more)
        except anthropic.APIStatusError as error:
            assert type(error) is kind and words in error.message, error
            anthropic.types.ErrorResponse.model_validate(error.body)
        else:
            raise AssertionError(f"there was no {kind.__name__}")


def check_langchain(url: str, text: str) -> None:
    from langchain_anthropic import ChatAnthropic
    from langchain_core.messages import HumanMessage

    model = ChatAnthropic(base_url=url, api_key=KEY, model=MODEL, temperature=0, max_tokens=100)
    whole, (first, *rest) = model.invoke(QUESTION), model.stream(QUESTION)
    streamed = sum(rest, first)
    assert whole.text == streamed.text == text and whole.response_metadata["usage"]["cost"] > 0
    assert whole.usage_metadata["total_tokens"] == streamed.usage_metadata["total_tokens"]
    assert model.get_num_tokens_from_messages([HumanMessage(QUESTION)]) == whole.usage_metadata["input_tokens"]
    for method in ["json_schema", "function_calling"]:
        assert isinstance(model.with_structured_output(Weather, method=method).invoke(QUESTION), Weather)
    calling = model.bind_tools([Weather], tool_choice="Weather")
    first, *rest = calling.stream(QUESTION)
    [call], [streamed] = calling.invoke(QUESTION).tool_calls, sum(rest, first).tool_calls
    assert Weather(**call["args"]) == Weather(**streamed["args"])


def check_conversation(bench: Bench, client: anthropic.Anthropic) -> None:
    headers = {"x-claude-code-session-id": "task"}
    answers = [client.messages.create(messages=ASKED, extra_headers=headers, **GREEDY) for _ in range(2)]
    [row] = [row for row in report(bench, "own", "--by=tag:conversation")["lines"] if row["tag:conversation"] == "task"]
    assert row["requests"] == 2 and math.isclose(row["cost"], sum(answer.usage.cost for answer in answers)), row


def check_manual() -> None:
    manual = (Path(__file__).resolve().parent.parent / "docs/messages.md").read_text()
    fields = message_create_params.MessageCreateParamsStreaming.__annotations__
    assert not (unlisted := [field for field in fields if f"`{field}" not in manual]), unlisted


def main(program: str) -> None:
    check_manual()
    with tempfile.TemporaryDirectory() as folder:
        bench, config = Bench(program, Path(folder)), tenant("team", KEY)
        with brim(bench, "own", config, variables={"HF_HUB_OFFLINE": 0}) as server:
            client = connect(server.url)
            text = check_any_backend(client)
            check_prefill(client)
            check_errors(server.url)
            check_conversation(bench, client)
            check_langchain(server.url, text)
            show("messages", backend="brim", anthropic=anthropic.__version__)
        for dialect in ["vllm", "sglang"]:
            with (
                mock(bench, dialect, dialect, "--step-ms=1") as upstream,
                brim(bench, "front", config, f"--upstream={upstream.url}") as server,
            ):
                client = connect(server.url)
                check_any_backend(client)
                check_errors(server.url)
                thought = ask(client, thinking={"type": "adaptive"})
                assert [block.type for block in thought.content] == ["thinking", "text"], thought
                show("messages", backend=dialect)


if __name__ == "__main__":
    main(sys.argv[1])
