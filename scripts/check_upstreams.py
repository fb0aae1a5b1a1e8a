"""Checks that brim in front of another engine gives that engine's answers, and keeps true books.

    python scripts/check_upstreams.py target/release/brim [STEP...]
    python scripts/check_upstreams.py target/release/brim --real llama.cpp=http://127.0.0.1:8080

The first form uses mocks of vLLM and SGLang. It needs the openai package, and SmolLM2-135M's config in the cache.
The second compares only the answers, in front of servers that are already running.
"""

import argparse
import asyncio
import json
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import failover
from bench import Bench, Json, get, metric, post, show, tenant
from mock_upstreams import DIALECTS
from same_answers import ANY_SERVER, CHAT, MOCKS_ONLY, TEXT, Pair, ask, client, create, differences
from upstream_rig import brim, mock, report, until
from wire import connected, request

# The mocks serve under a name of their own, so brim must ask them which model that is.
NAME = "chat"
STREAM: Json = {"stream": True, "stream_options": {"include_usage": True}}
ENDLESS: Json = TEXT | {"max_tokens": 8000, "ignore_eos": True}
FLOPS = ("useful_flops", "wasted_flops", "wasted_flops_by_cause", "saved_flops")


@contextmanager
def fronted(
    bench: Bench, dialect: str, *flags: str, config: str = "", variables: Json | None = None
) -> Iterator[tuple[str, str]]:
    """Gives the URLs of a mock with those flags, and of brim in front of it."""
    with (
        mock(bench, "mock", dialect, f"--served-model-name={NAME}", "--step-ms=1", *flags) as upstream,
        brim(bench, "brim", config, f"--upstream={upstream.url}", variables=variables) as front,
    ):
        yield upstream.url, front.url


def seen(upstream: str) -> Json:
    return dict(json.loads(get(f"{upstream}/seen")))


def generations(upstream: str) -> list[Json]:
    return [each for each in seen(upstream)["requests"] if each["path"].endswith("completions")]


def compare(name: str, upstream: str, url: str, is_mock: bool) -> None:
    direct, through = client(upstream), client(url)
    listed, served = (sorted(model.id for model in api.models.list()) for api in (direct, through))
    assert listed == served, f"{name} lists {listed}, and brim lists {served}"
    pair = Pair(direct, through, min(listed, key=lambda model: "135m" not in model.lower()), is_mock)
    cases, faults, refused = ANY_SERVER | MOCKS_ONLY if is_mock else ANY_SERVER, [], Json()
    for title, case in cases.items():
        # A first answer may differ from later ones, which find the prompt in the cache.
        ask(direct, pair.model, case.body | {"temperature": 0, "max_tokens": 1})
        for streams in (False, True):
            answer, found = pair.compare(case, streams)
            if is_mock:
                arrived = generations(upstream)[-1]["body"]
                found += differences(case.body, {field: arrived.get(field) for field in case.body}, "the request")
            faults += [f"{title}, {'streamed' if streams else 'whole'}: {fault}" for fault in found]
            if "error" in answer:
                refused.setdefault(title, answer.get("status"))
    assert not faults, "\n".join([f"brim's answers differ from those of {name}:", *faults])
    assert not refused.keys() & {"chat", "text"}, f"{name} refuses even the plainest requests: {refused}"
    show("answers", upstream=name, same=2 * len(cases), refused_alike=refused)


def answers(bench: Bench, dialect: str) -> None:
    with fronted(bench, dialect) as (upstream, url):
        compare(dialect, upstream, url, is_mock=True)
        tokens = post(f"{upstream}/tokenize", {"prompt": "Hello"})["tokens"]
        assert (found := post(f"{url}/tokenize", {"prompt": "Hello"}))["tokens"] == tokens, found
        assert (found := post(f"{url}/detokenize", {"tokens": tokens}))["prompt"] == "Hello", found


def real(bench: Bench, given: str) -> None:
    name, _, upstream = given.partition("=")
    with brim(bench, "brim", "", f"--upstream={upstream}") as front:
        compare(name, upstream.rstrip("/").removesuffix("/v1"), front.url, is_mock=False)


def formula(prompt: int, cached: int, output: int) -> int:
    """The manual's count of FLOPs, for SmolLM2-135M."""
    layers, hidden, intermediate, heads, kv_heads, head_size, vocabulary = 30, 576, 1536, 9, 3, 64, 49152
    weights = layers * hidden * (2 * (heads + kv_heads) * head_size + 3 * intermediate)
    attended = range(cached + 1, prompt + output)
    return (
        2 * weights * len(attended) + 4 * layers * heads * head_size * sum(attended) + 2 * hidden * vocabulary * output
    )


def receipts(bench: Bench, dialect: str) -> None:
    usages = []
    with fronted(bench, dialect) as (_, url):
        api = client(url)
        for body in (CHAT, CHAT | STREAM, TEXT, TEXT | STREAM):
            answer = ask(api, NAME, body)
            assert "usage" in answer, answer
            usages.append(usage := answer["usage"])
            cached, receipt = usage["prompt_tokens_details"]["cached_tokens"], usage["receipt"]
            flops = formula(usage["prompt_tokens"], cached, usage["completion_tokens"])
            assert receipt.get("useful_flops") == flops, f"the formula gives {flops}: {usage}"
            assert usage["cost"] > 0 and receipt["time_source"] == "estimated" and receipt["recorded"], usage
            kept = json.loads(get(f"{url}/v1/receipts/{answer['id']}"))["usage"]
            assert abs(kept["cost"] / usage["cost"] - 1) < 1e-9, f"the ledger has {kept}, and the answer had {usage}"
            assert (kept["receipt"]["useful_flops"], kept["receipt"]["time_source"]) == (flops, "estimated"), kept
    assert usages[1]["prompt_tokens_details"]["cached_tokens"] > 0, f"a repeated prompt was not cached: {usages[1]}"
    books = report(bench, "brim")
    assert books["requests"]["useful_flops"] == sum(usage["receipt"]["useful_flops"] for usage in usages), books
    assert not any(line["line"] == "bypassed" for line in books["lines"]), f"nothing bypassed brim: {books['lines']}"
    show("receipts", upstream=dialect, cost=books["requests"]["cost"])


def shapeless(bench: Bench, dialect: str) -> None:
    with fronted(bench, dialect, f"--model={bench.out / 'weights-on-another-machine'}") as (_, url):
        answer = create(client(url), NAME, CHAT).to_dict()
        for usage in (answer["usage"], json.loads(get(f"{url}/v1/receipts/{answer['id']}"))["usage"]):
            assert usage["cost"] > 0 and not usage["receipt"].keys() & FLOPS, f"the shape is not known: {usage}"
    show("shapeless", upstream=dialect, cost=answer["usage"]["cost"])


def leaving(bench: Bench, dialect: str) -> None:
    with fronted(bench, dialect, "--step-ms=10") as (upstream, url):
        with create(client(url), NAME, ENDLESS | STREAM) as stream:
            next(stream)
        until(lambda: seen(upstream)["cancelled"] == 1, "the upstream cancels a stream that its caller left")
        with socket.create_connection(("127.0.0.1", int(url.rsplit(":", 1)[1]))) as caller:
            caller.sendall(request(ENDLESS))
            until(lambda: seen(upstream)["open"], "the upstream has the unstreamed request")
        until(lambda: seen(upstream)["cancelled"] == 2, "the upstream cancels an unstreamed request that was left")
        until(lambda: metric(url, "requests_total", 'outcome="cancelled"') == 2, "brim counts both as cancelled")
        sent = generations(upstream)
        assert len(sent) == 2, f"brim tried a cancelled request again: {sent}"
    show("leaving", upstream=dialect, cancelled=len(sent))


def bypassing(bench: Bench, dialect: str) -> None:
    with fronted(bench, dialect, "--step-ms=10") as (upstream, url), ThreadPoolExecutor() as pool:

        def scrapes() -> int:
            return sum(each["path"] == "/metrics" for each in seen(upstream)["requests"])

        def bypassed() -> float:
            return metric(url, "device_seconds_total", 'state="bypassed"')

        # An upstream counts each choice as a request, and these end at different times.
        bodies = [ENDLESS | {"max_tokens": 10 * n, "n": n} for n in (1, 2, 3)]
        enough, sent = scrapes() + 4, list[Json]()

        def has_been_watched() -> bool:
            sent.extend(pool.map(partial(post, f"{url}/v1/completions"), bodies))
            return scrapes() >= enough

        until(has_been_watched, "brim has read the upstream's metrics four times")
        assert bypassed() == 0, f"{bypassed()} s are booked as bypassed, but all traffic went through brim"
        with create(client(upstream), NAME, ENDLESS | STREAM):
            until(bypassed, "brim counts a direct request as bypassed")
        seconds = bypassed()
    books = report(bench, "brim")
    lines = [line for line in books["lines"] if line["line"] == "bypassed"]
    assert sum(line["device_seconds"] for line in lines) > 0.99 * seconds, f"{seconds} s bypassed: {books['lines']}"
    assert lines[0]["cost"] > 0 and books["requests"]["requests"] == len(sent), books["lines"]
    show("bypassing", upstream=dialect, seconds=seconds)


async def raw(url: str, data: bytes) -> str:
    """The whole reply, with its headers."""
    async with connected(url) as (reader, writer), asyncio.timeout(60):
        writer.write(data)
        return (await reader.read()).decode()


def keys(bench: Bench, dialect: str) -> None:
    secret, tenants = "sk-upstream-7f3a9c51", ["KEY_OF_SEARCH", "KEY_OF_SUPPORT"]
    config = tenant("search", tenants[0]) + tenant("support", tenants[1])
    variables, texts = {"BRIM_UPSTREAM_KEY": secret, "BRIM_LOG": "debug"}, {}

    def send(url: str, key: str, body: Json) -> str:
        headers = f"authorization: Bearer {key}\r\nx-api-key: {key}\r\ncookie: key={key}\r\n"
        return asyncio.run(raw(url, request(TEXT | body, headers=headers)))

    with fronted(bench, dialect, f"--api-key={secret}", config=config, variables=variables) as (upstream, url):
        for key in tenants:
            texts[key] = send(url, key, {"service_tier": "priority", "metadata": {"team": "a"}})
            assert texts[key].split()[1] == "200", texts[key]
        first, second = (each["body"] for each in generations(upstream))
        assert first.get("cache_salt") != second.get("cache_salt"), f"tenants share a cache: {first}, {second}"
        assert not first.keys() & {"service_tier", "metadata"}, f"brim sent its own fields on: {first}"

        faults: list[tuple[Json, str]] = [({"status": 400}, "400"), ({"status": 500}, "500"), ({"status": 401}, "502")]
        for fault, status in [({"status": 500, "after": 2}, "200"), *faults]:
            body = {"mock_fault": fault, "stream": "after" in fault}
            assert secret in send(upstream, secret, body), "the mock did not quote its key"
            reply = texts[f"the reply to {fault}"] = send(url, tenants[0], body)
            assert reply.split()[1] == status, f"{fault} should give {status}: {reply}"
            assert status == "502" or "told to fail" in reply, f"the upstream's message is lost: {reply}"
        texts |= {page: get(url + page) for page in ("/metrics", "/")}
        texts["/v1/models"] = client(url, tenants[0]).models.with_raw_response.list().text
        leaks = [each for each in seen(upstream)["requests"] if any(key in json.dumps(each) for key in tenants)]
        assert not leaks, f"a tenant's key reached the upstream: {leaks[0]}"
    files = [bench.out / "brim.log", *bench.out.glob("brim.db*")]
    texts |= {file.name: file.read_text(errors="replace") for file in files}
    assert texts["brim.log"], "brim logged nothing"
    found = {place: line[:400] for place, text in texts.items() for line in text.splitlines() if secret in line}
    assert not found, f"the upstream's key is in {found}"
    show("keys", upstream=dialect, places_searched=len(texts))


def replicas(bench: Bench) -> None:
    failover.drill(bench, lambda name, port: mock(bench, name, "vllm", "--step-ms=20", port=port))


def main() -> None:
    on_each = {step.__name__: step for step in (answers, receipts, shapeless, leaving, bypassing, keys)}
    names = ["failover", *on_each]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("brim")
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--real", action="append", default=[], metavar="NAME=URL")
    given = parser.parse_args()
    if unknown := set(given.steps) - set(names):
        parser.error(f"there is no step {', '.join(unknown)}")
    if any("=" not in each for each in given.real):
        parser.error("--real takes NAME=URL")

    jobs: dict[str, Callable[[Bench], None]] = {each: partial(real, given=each) for each in given.real}
    for step in given.steps or ([] if given.real else names):
        if step == "failover":
            jobs[step] = replicas
        else:
            jobs |= {f"{step} of {dialect}": partial(on_each[step], dialect=dialect) for dialect in DIALECTS}

    def passes(title: str) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            try:
                jobs[title](Bench(given.brim, Path(folder)))
            except (Exception, SystemExit):
                print(f"FAILED: {title}\n{traceback.format_exc()}", file=sys.stderr, flush=True)
                return False
        return True

    # With mocks, a step mostly waits.
    with ThreadPoolExecutor(1 if given.real else 3) as pool:
        failed = [title for title, passed in zip(jobs, pool.map(passes, jobs), strict=True) if not passed]
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
