"""One tenant sends deep, wide, recursive and slow schemas, patterns, grammars and chats, while another streams.

    python scripts/check_stress.py target/release/brim [--seconds 1800 --ttft-ratio 2]

It fails if the server ends, or if a request is not answered or refused in time. The other tenant's median TTFT, over
that of an undisturbed run, is only printed unless --ttft-ratio is given: on a busy machine it says little.
"""

import argparse
import asyncio
import json
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path
from random import Random

import model_folder
from bench import Bench, Json, get, show, tenant
from wire import connected, memory_mb, request, send

SENDERS = 4
# It includes the wait behind the other senders.
ANSWER_SECONDS = 60
# As real templates do, it walks each tool's schema, and looks through the messages for each message.
TEMPLATE = """
{%- macro walk(value) %}{% if value is mapping %}
{%- for key, inner in value.items() %}{{ key }}{{ walk(inner) }}{% endfor %}{% endif %}{% endmacro %}
{%- for tool in tools or [] %}{{ tool.function.name }}{{ tool | tojson }}{% endfor %}{{ walk(extra) }}
{%- set all = namespace(text="") %}
{%- for message in messages %}{% for other in messages if other.role == "system" %}{{ other.content }}{% endfor %}
{%- set all.text = all.text + message.content %}{% endfor %}{{ all.text }}
{%- for _ in range(repeats or 0) %}{{ messages | tojson }}{% endfor %}"""


def size(chance: Random, most: int) -> int:
    """Each order of magnitude is as likely as another."""
    return round(float(most ** chance.random()))


def record(fields: Json, required: bool = True) -> Json:
    needed = list(fields) if required else []
    return {"type": "object", "properties": fields, "required": needed, "additionalProperties": False}


def pattern(chance: Random) -> str:
    text = chance.choice(["a", ".", r"\w", r"\p{L}", "[ab]", r"(?i:[^\d])", "(a|ab|b)"])
    for _ in range(size(chance, 12)):
        n = size(chance, 5000)
        forms = [f"({text}){{1,{n}}}", f"({text}){{{n}}}", f"({text})*", f"{text}|{text}b", f".*{text}.{{{n}}}"]
        forms += [text * min(n, 9000 // len(text) + 1), "(" * n + text + ")" * n, f"({text})?" * 3]
        text = chance.choice(forms)[:20_000]
    return chance.choice([text, f"^({text})$"])


def leaf(chance: Random) -> Json:
    makers: list[Callable[[], Json]] = [
        lambda: {"type": "string"},
        lambda: {"type": "string", "pattern": pattern(chance), "maxLength": size(chance, 10**10)},
        lambda: {"type": "string", "format": "uri", "minLength": size(chance, 10**6)},
        lambda: {"allOf": [{"pattern": f"{n}.{{{size(chance, 40)}}}$"} for n in range(size(chance, 30))]},
        lambda: {"type": "integer", "minimum": -size(chance, 10**20), "multipleOf": size(chance, 10**6)},
        lambda: {"type": "number", "exclusiveMinimum": 10 ** -size(chance, 320), "maximum": size(chance, 10**300)},
        lambda: {"enum": [f"{n * 7919:x}" for n in range(size(chance, 50_000))]},
        lambda: {"const": "a" * size(chance, 400_000)},
        lambda: {"type": "array", "minItems": size(chance, 10**9), "maxItems": 10**9},
        lambda: {"type": "object", "patternProperties": {f"^{n}x": {} for n in range(size(chance, 500))}},
    ]
    return chance.choice(makers)()


def wrapper(chance: Random, widest: int) -> Callable[[Json], Json]:
    places = range(size(chance, widest))
    wrappers: list[Callable[[Json], Json]] = [
        lambda inner: inner,
        lambda inner: record({f"p{n}": inner for n in places}),
        lambda inner: record({f"p{n}": inner for n in places}, required=False),
        lambda inner: record({f"p{n}": inner for n in places}, required=False) | {"minProperties": 1},
        lambda inner: {"type": "array", "items": inner, "minItems": len(places)},
        lambda inner: {"type": "array", "prefixItems": [inner for _ in places]},
        lambda inner: {"type": "object", "additionalProperties": inner},
        lambda inner: {"allOf": [inner for _ in places]},
        lambda inner: {"anyOf": [{"type": "null"}, *(inner for _ in places)]},
        lambda inner: {"anyOf": [record({"a": inner, f"p{n}": {}}) for n in places]},
        lambda inner: {"oneOf": [record({"kind": {"const": n}, "a": inner}) for n in places]},
        lambda inner: inner | {"properties": {"a": inner}},
    ]
    return chance.choice(wrappers)


def schema(chance: Random) -> Json:
    """A chain of definitions, the last of which may lead back to the first."""
    depth = size(chance, chance.choice([2, 30, 3000]))
    wrappers = [wrapper(chance, chance.choice([2, 10_000 // depth])) for _ in range(chance.randint(1, 3))]
    definitions = {f"d{n}": chance.choice(wrappers)({"$ref": f"#/$defs/d{n + 1}"}) for n in range(depth)}
    first, last = {"$ref": "#/$defs/d0"}, leaf(chance)
    definitions[f"d{depth}"] = chance.choice([last, last, last, {"anyOf": [last, first]}, first])
    return record({"a": first}) | {"$defs": definitions}


def grammar(chance: Random) -> str:
    rules, n = size(chance, 3000), size(chance, 100_000)
    forms = ["NEXT NEXT", '"a" NEXT | "a" NEXT "b"', "r0 r0 | NEXT", "(NEXT?)*", f"NEXT{{1,{n}}}", '"(" r0 ")" | NEXT']
    form, (start, sign) = chance.choice(forms), chance.choice([("root", " ::="), ("start", ":")])
    lines = [f"r{number}{sign} {form.replace('NEXT', f'r{number + 1}')}" for number in range(rules)]
    return "\n".join([f"{start}{sign} r0", *lines, f'r{rules}{sign} "a" | "b"'])


def tools(chance: Random, strict: bool) -> Json:
    parameters = schema(chance)
    copies = size(chance, max(1, min(512, 2_000_000 // len(json.dumps(parameters)))))
    functions = [{"name": f"f{n}", "parameters": parameters, "strict": strict} for n in range(copies)]
    return {"tools": [{"type": "function", "function": one} for one in functions], "tool_choice": "required"}


def chat(chance: Random) -> Json:
    messages, extra = size(chance, 10_000), Json()
    text = chance.choice(["a", " ", "語", "<|im_start|>"]) * size(chance, 500_000 // messages)
    for _ in range(size(chance, 95)):
        extra = {"a": extra} | {f"k{n}": {} for n in range(size(chance, 500))}
    return {
        "messages": [{"role": chance.choice(["system", "user"]), "content": text} for _ in range(messages)],
        "chat_template_kwargs": {"extra": extra, "repeats": size(chance, 100_000) - 1},
    }


KINDS: dict[str, Callable[[Random], Json]] = {
    "schema": lambda chance: {"response_format": {"type": "json_schema", "json_schema": {"schema": schema(chance)}}},
    "strict tools": lambda chance: tools(chance, strict=True),
    "tools": lambda chance: tools(chance, strict=False),
    "pattern": lambda chance: {"guided_regex": pattern(chance)},
    "choice": lambda chance: {"guided_choice": [f"{n * 7919:x}" for n in range(size(chance, 100_000))]},
    "grammar": lambda chance: {"guided_grammar": grammar(chance)},
    "chat": chat,
}


def case(seed: int) -> tuple[str, Json]:
    """Its prompt and its answer are short, so that the work is the host's and not the engine's."""
    chance = Random(seed)
    kind = chance.choice(list(KINDS))
    short = {"messages": [{"role": "user", "content": "Hi"}], "truncate_prompt_tokens": 8, "max_tokens": 12}
    return kind, short | {"seed": seed} | KINDS[kind](chance)


async def disturb(url: str, first_seed: int, seconds: float) -> Json:
    seeds, end = count(first_seed), time.monotonic() + seconds
    outcomes, times = Counter[str](), list[tuple[float, int]]()

    async def sender() -> None:
        while time.monotonic() < end:
            kind, body = case(seed := next(seeds))
            data, started = request(body, "/v1/chat/completions", "authorization: Bearer GREEDY\r\n"), time.monotonic()
            try:
                reply = await asyncio.wait_for(send(url, data), ANSWER_SECONDS)
            except (OSError, EOFError) as error:
                raise AssertionError(f"no answer to the {kind} of seed {seed}") from error
            may_refuse = kind != "tools" or "can't be enforced" not in reply.text
            assert reply.status == 200 or (reply.status in (400, 413) and may_refuse), (kind, seed, reply)
            outcomes[f"{kind} {reply.status}"] += 1
            times.append((time.monotonic() - started, seed))

    await asyncio.gather(*(sender() for _ in range(SENDERS)))
    slowest, seed = max(times)
    return {"requests": len(times), "slowest_s": slowest, "slowest_seed": seed, **dict(sorted(outcomes.items()))}


def disturb_apart(url: str, first_seed: int, seconds: float) -> Json:
    """Making the requests is a client's work, which would be done on another machine."""
    os.nice(10)
    return asyncio.run(disturb(url, first_seed, seconds))


async def stream(url: str, seconds: float) -> list[float]:
    """Gives each stream's TTFT."""
    end, ttfts = time.monotonic() + seconds, list[float]()
    while time.monotonic() < end:
        messages = [{"role": "user", "content": f"{time.monotonic():.6f} " + "Tell me about the sea. " * 8}]
        body = {"messages": messages, "max_tokens": 8, "ignore_eos": True, "stream": True}
        async with connected(url) as (reader, writer), asyncio.timeout(ANSWER_SECONDS):
            started = time.monotonic()
            writer.write(request(body, "/v1/chat/completions", "authorization: Bearer OTHER\r\n"))
            status = await reader.readline()
            ttfts.append(time.monotonic() - started)
            rest = await reader.read()
            assert b" 200 " in status and b"[DONE]" in rest and b'"error"' not in rest, (status, rest)
        # An engine that never rests leaves work of a low priority only a tenth of a core.
        await asyncio.sleep(min(time.monotonic() - started, end - time.monotonic()))
    return ttfts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("brim")
    parser.add_argument("--seconds", type=float, default=15)
    parser.add_argument("--seed", type=int, default=0, help="of the first request; each has the next")
    parser.add_argument("--ttft-ratio", type=float, default=float("inf"), help="fail above this")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as apart:
        bench, config = Bench(arguments.brim, Path(folder)), tenant("greedy", "GREEDY") + tenant("other", "OTHER")
        with bench.server(config, model_folder.fill(bench.out, TEMPLATE, "config.json", "model.safetensors")) as url:
            quiet = asyncio.run(stream(url, arguments.seconds / 15))
            disturbing = apart.submit(disturb_apart, url, arguments.seed, arguments.seconds)
            disturbed = asyncio.run(stream(url, arguments.seconds))
            show("greedy tenant", **disturbing.result(), peak_mb=memory_mb(bench.pid, "VmHWM"))
            quiet += asyncio.run(stream(url, arguments.seconds / 15))
            get(f"{url}/health")
    usual, beside = statistics.median(quiet), statistics.median(disturbed)
    ratio, slowest = beside / usual, max(disturbed)
    show("other tenant", streams=len(disturbed), quiet_ms=1e3 * usual, ttft_ratio=ratio, slowest_ms=1e3 * slowest)
    assert ratio <= arguments.ttft_ratio


if __name__ == "__main__":
    main()
