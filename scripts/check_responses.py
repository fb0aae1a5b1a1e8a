"""Checks the Responses API with real clients, on brim's own engine and in front of a mock upstream.

    python scripts/check_responses.py target/release/brim

It needs the Python packages openai, openai-agents and langchain-openai.
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

import agents
import openai
from langchain_openai import ChatOpenAI
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent, response_create_params
from pydantic import BaseModel, TypeAdapter

from bench import Bench, get, show
from mock_upstreams import MODEL
from upstream_rig import HERE, brim, mock

QUESTION = "What is the capital of France?"
GREEDY: Any = {"model": MODEL, "temperature": 0, "max_output_tokens": 100}
# The client builds its objects without checking them, so these hold the JSON to its types.
EVENT: TypeAdapter[Any] = TypeAdapter(ResponseStreamEvent)
ITEM: TypeAdapter[Any] = TypeAdapter(ResponseItem)


class Weather(BaseModel):
    """Gives a city's weather."""

    city: Literal["Paris", "Oslo"]
    unit: Literal["celsius", "fahrenheit"]


def checked_stream(client: openai.OpenAI, **asked: Any) -> Any:
    """The response, once each event has been found to be of one of openai's types."""
    with client.responses.with_streaming_response.create(stream=True, **GREEDY | asked) as raw:
        lines = [line.removeprefix("data: ") for line in raw.text().split("\n") if line.startswith("data: ")]
    return [EVENT.validate_json(line) for line in lines][-1].response


def check_openai(url: str) -> str:
    client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)
    responses: Any = client.responses
    whole = Response.model_validate_json(responses.with_raw_response.create(input=QUESTION, **GREEDY).text)
    with responses.stream(input=QUESTION, **GREEDY) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        usage = stream.get_final_response().usage
    assert len(deltas) > 3 and "".join(deltas) == whole.output_text, deltas
    assert usage.cost > 0 and usage.receipt["device_seconds"] > 0, usage
    assert responses.input_tokens.count(input=QUESTION).input_tokens == usage.input_tokens
    scored = checked_stream(client, input=QUESTION, include=["message.output_text.logprobs"], top_logprobs=2)
    assert "".join(entry.token for entry in scored.output[0].content[0].logprobs) == whole.output_text, scored
    assert isinstance(responses.parse(input=QUESTION, text_format=Weather, **GREEDY).output_parsed, Weather)

    tools = [{"type": "function", "name": "Weather", "parameters": Weather.model_json_schema(), "strict": True}]
    called = checked_stream(client, input=QUESTION, tools=tools, tool_choice={"type": "function", "name": "Weather"})
    [call] = called.output
    Weather.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "12 degrees"}
    chained = responses.create(input=[result], previous_response_id=called.id, **GREEDY)
    resent = responses.create(input=[{"role": "user", "content": QUESTION}, call, result], store=False, **GREEDY)
    assert chained.output_text == resent.output_text and chained.usage.input_tokens == resent.usage.input_tokens

    assert responses.retrieve(chained.id) == chained
    items = [ITEM.validate_python(item.to_dict()) for item in responses.input_items.list(chained.id, limit=1)]
    assert [item.type for item in items] == ["function_call_output", "function_call", "message"], items
    responses.delete(chained.id)
    try:
        responses.retrieve(chained.id)
    except openai.NotFoundError:
        show("openai", version=openai.__version__, cost=usage.cost)
        return whole.output_text
    raise AssertionError("a deleted response was still there")


def check_langchain(url: str, text: str) -> None:
    options = {"base_url": url, "api_key": "unused", "model": MODEL, "temperature": 0, "max_tokens": 100}
    model = ChatOpenAI(use_responses_api=True, **options)
    whole, (first, *rest) = model.invoke(QUESTION), model.stream(QUESTION)
    assert whole.text == sum(rest, first).text == text
    assert sum(rest, first).usage_metadata["output_tokens"] == whole.usage_metadata["output_tokens"]
    for method in ["json_schema", "function_calling"]:
        assert isinstance(model.with_structured_output(Weather, method=method).invoke(QUESTION), Weather)
    first, *rest = model.bind_tools([Weather], tool_choice="Weather").stream(QUESTION)
    called = sum(rest, first)
    [call] = called.tool_calls
    Weather(**call["args"])
    history = [("user", QUESTION), called, {"role": "tool", "tool_call_id": call["id"], "content": "12 degrees"}]
    resent, chained = model.invoke(history), ChatOpenAI(use_previous_response_id=True, **options).invoke(history)
    assert resent.text == chained.text and resent.id != chained.id
    assert resent.usage_metadata["input_tokens"] == chained.usage_metadata["input_tokens"]
    show("langchain", text=resent.text)


async def check_agents(url: str) -> None:
    agents.set_tracing_disabled(True)
    asked_about: list[str] = []

    # Only until it is called, since a model this small would go on calling it.
    @agents.function_tool(is_enabled=lambda *_: not asked_about)
    def weather(city: Literal["Paris", "Oslo"]) -> str:
        """Gives a city's weather."""
        asked_about.append(city)
        return "12 degrees"

    async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        agent = agents.Agent(
            name="Forecaster",
            instructions="Be brief.",
            model=agents.OpenAIResponsesModel(MODEL, client),
            model_settings=agents.ModelSettings(temperature=0, max_tokens=100, tool_choice="weather"),
            tools=[weather],
            output_type=Weather,
        )
        whole = await agents.Runner.run(agent, QUESTION)
        city = asked_about.pop()
        streamed = agents.Runner.run_streamed(agent, QUESTION, auto_previous_response_id=True)
        names = [event.name async for event in streamed.stream_events() if event.type == "run_item_stream_event"]
    assert names == ["tool_called", "tool_output", "message_output_created"], names
    assert isinstance(whole.final_output, Weather) and whole.final_output == streamed.final_output
    assert asked_about == [city], asked_about
    show("agents", version=agents.__version__)


def check_clients(url: str) -> None:
    check_langchain(f"{url}/v1", check_openai(f"{url}/v1"))
    asyncio.run(check_agents(f"{url}/v1"))


def check_upstream(url: str, upstream: str) -> None:
    """The mock reasons when it is asked to, and calls every tool that it is offered."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    inner = [{"type": "function", "name": "now"}, {"type": "custom", "name": "note"}]
    tools = [{"type": "namespace", "name": "clock", "description": "Tells the time.", "tools": inner}]
    called = checked_stream(client, input=QUESTION, tools=tools, reasoning={"effort": "low"})
    thought, function, custom = called.output
    assert (function.namespace, function.name, custom.type) == ("clock", "now", "custom_tool_call"), called
    assert called.usage.output_tokens_details.reasoning_tokens == len(thought.content[0].text)
    results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in (function, custom)]
    assert checked_stream(client, input=results, previous_response_id=called.id).output_text
    seen = [each["body"] for each in json.loads(get(f"{upstream}/seen"))["requests"] if "messages" in each["body"]]
    _, turn, *answers = seen[-1]["messages"]
    assert turn["reasoning_content"] == thought.content[0].text
    assert [call["function"]["name"] for call in turn["tool_calls"]] == ["clock__now", "clock__note"]
    assert json.loads(turn["tool_calls"][1]["function"]["arguments"]) == {"input": custom.input}
    assert [answer["tool_call_id"] for answer in answers] == [call["id"] for call in turn["tool_calls"]]
    show("upstream", time_source=called.usage.receipt["time_source"])


def check_manual() -> None:
    manual = (HERE.parent / "docs/responses.md").read_text()
    fields = response_create_params.ResponseCreateParamsStreaming.__annotations__
    assert not (unlisted := [name for name in fields if f"`{name}`" not in manual and f"`{name}." not in manual]), (
        unlisted
    )
    show("manual", openai_fields=len(fields))


def main(program: str) -> None:
    check_manual()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(program, Path(folder))
        with (
            mock(bench, "mock", "vllm", "--step-ms=1") as upstream,
            brim(bench, "front", "", f"--upstream={upstream.url}") as front,
        ):
            check_clients(front.url)
            check_upstream(front.url, upstream.url)
        with bench.server() as url:
            check_clients(url)


if __name__ == "__main__":
    main(sys.argv[1])
