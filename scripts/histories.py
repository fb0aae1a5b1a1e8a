"""One conversation with two parallel tool calls, as each of several agent frameworks writes it for OpenAI's API."""

import json
from functools import cache
from typing import Any

from bench import Json

# What a prompt must hold: the question, both calls, both results and the last turn.
WORDS = ["Compare", "Bergen", "Oslo", "12.5", "7.25", "Thanks"]
CALLS = [("call_Zx81", "Bergen", "12.5"), ("toolu_01A09q90qw90lq917835lq9", "Oslo", "7.25")]


def langchain() -> list[Json]:
    from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    thinking = {"type": "thinking", "thinking": "Two cities.", "signature": "x"}
    calls = [{"id": id, "name": "weather", "args": {"city": city}} for id, city, _ in CALLS]
    messages = [
        SystemMessage("Be brief."),
        SystemMessage([{"type": "text", "text": "Use tools.", "cache_control": {"type": "ephemeral"}}]),
        AIMessage("How can I help?"),
        HumanMessage(["Compare", {"type": "text", "text": "two cities."}]),
        AIMessage([thinking, {"type": "text", "text": "Looking."}], tool_calls=calls),
        *(ToolMessage([{"type": "text", "text": result}], tool_call_id=id) for id, _, result in reversed(CALLS)),
        HumanMessage("Thanks"),
    ]
    return list(ChatOpenAI(api_key="unused")._get_request_payload(messages)["messages"])


def openai_agents() -> list[Json]:
    from agents.models.chatcmpl_converter import Converter

    def answer(part: Json) -> Json:
        return {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": [part]}

    items: Any = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Something bad"},
        answer({"type": "refusal", "refusal": "I can't."}),
        {"role": "user", "content": [{"type": "input_text", "text": "Compare two cities."}]},
        *(
            {"type": "function_call", "call_id": id, "name": "weather", "arguments": json.dumps({"city": city})}
            for id, city, _ in CALLS
        ),
        *({"type": "function_call_output", "call_id": id, "output": result} for id, _, result in CALLS),
        answer({"type": "output_text", "text": "Mild.", "annotations": []}),
        {"role": "system", "content": "The user is leaving."},
        {"role": "user", "content": "Thanks"},
    ]
    return [dict(message) for message in Converter.items_to_messages(items)]


def openai_client() -> list[Json]:
    """A loop written by hand, which sends each response's message back with all its nulls."""
    from openai.types.chat import ChatCompletionMessage

    calls = [
        {"id": id, "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for id, city, _ in CALLS
    ]
    return [
        {"role": "user", "content": "Compare two cities."},
        ChatCompletionMessage.model_validate({"role": "assistant", "tool_calls": calls}).model_dump(),
        *({"role": "tool", "tool_call_id": id, "content": result} for id, _, result in CALLS),
        {"role": "user", "content": "Thanks"},
    ]


@cache
def written() -> list[tuple[str, list[Json]]]:
    return [(write.__name__, write()) for write in (langchain, openai_agents, openai_client)]
