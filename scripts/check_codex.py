"""Checks that Codex finishes a turn with a tool call through brim, in front of a scripted upstream.

    npm install --prefix target/codex @openai/codex
    python scripts/check_codex.py target/release/brim target/codex/node_modules/.bin/codex

Codex gets an empty home and environment, and no address but brim's. CI leaves this out, since the download is large.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from bench import Bench, Json, free_port, metric, show, tenant
from mock_http import Exchange, compact, serve
from upstream_rig import brim

MODEL = "scripted"
KEY = "CODEX_CHECK_KEY"
# The shell works it out, so it can be in the answer only if the command ran.
COMMAND, PRINTED = "echo $((6 * 7))-from-the-shell", "42-from-the-shell"
THOUGHT = "The shell can tell."
CONFIG = """
model = "{model}"
model_provider = "brim"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
features = {{ plugins = false, apps = false }}

[model_providers.brim]
name = "brim"
base_url = "{url}/v1"
env_key = "{key}"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
"""

chats: list[Json] = []


async def upstream(exchange: Exchange) -> None:
    """It asks for the command to be run, and then repeats what the command printed."""
    if exchange.path == "/v1/models":
        return exchange.reply({"data": [{"id": MODEL}]})
    if exchange.path != "/v1/chat/completions":
        return exchange.reply({}, 404)
    chats.append(json.loads(exchange.body))
    last = chats[-1]["messages"][-1]
    deltas: list[Json]
    if last["role"] == "tool":
        deltas, reason = [{"content": "It said: "}, {"content": last["content"]}], "stop"
    else:
        function = {"name": "exec_command", "arguments": json.dumps({"cmd": COMMAND, "login": False})}
        deltas = [{"reasoning_content": THOUGHT}, {"tool_calls": [{"index": 0, "id": "a", "function": function}]}]
        reason = "tool_calls"
    exchange.begin_stream()
    for delta in deltas:
        exchange.event(compact({"choices": [{"index": 0, "delta": delta}]}))
    usage = {"prompt_tokens": 100, "completion_tokens": len(deltas)}
    exchange.event(compact({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}], "usage": usage}))
    exchange.end_stream()


def run_codex(codex: Path, home: Path, url: str) -> list[Json]:
    (home / ".codex").mkdir(parents=True)
    (home / ".codex/config.toml").write_text(CONFIG.format(model=MODEL, url=url, key=KEY))
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), KEY: KEY}
    command = [str(codex), "exec", "--json", "--skip-git-repo-check", "What is six times seven?"]
    printed = subprocess.run(
        command, cwd=home, env=variables, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, timeout=120, check=False
    )
    assert printed.returncode == 0, printed.stdout
    return [json.loads(line) for line in printed.stdout.splitlines()]


def main(program: str, codex: str) -> None:
    port = free_port()
    threading.Thread(target=asyncio.run, args=[serve(port, upstream)], daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(program, Path(folder))
        with brim(bench, "brim", tenant("codex", KEY), f"--upstream=http://127.0.0.1:{port}") as front:
            events = run_codex(Path(codex).absolute(), bench.out / "home", front.url)
            assert metric(front.url, "requests_total") == len(chats) == 2, chats
    said = [event["item"]["text"] for event in events if event.get("item", {}).get("type") == "agent_message"]
    assert events[-1]["type"] == "turn.completed" and PRINTED in said[-1], events
    *_, turn, result = chats[-1]["messages"]
    assert turn["reasoning_content"] == THOUGHT and turn["tool_calls"][0]["id"] == result["tool_call_id"], turn
    show("codex", tools=[tool["function"]["name"] for tool in chats[-1]["tools"]], usage=events[-1]["usage"])


if __name__ == "__main__":
    main(*sys.argv[1:])
