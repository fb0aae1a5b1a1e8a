"""Checks that Claude Code finishes a turn with a tool call through brim, and that the report says what it cost.

    npm install --prefix target/claude-code @anthropic-ai/claude-code
    python scripts/check_claude_code.py target/release/brim target/claude-code/node_modules/.bin/claude

The model is a scripted upstream: it reads a file with the Read tool, and then repeats the result. Claude Code gets an
empty home and environment, a made-up key, and no address but brim's.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from bench import Bench, Json, free_port, show, tenant
from mock_http import Exchange, compact, serve
from upstream_rig import brim, report

MODEL = "scripted"
KEY = "CLAUDE_CODE_KEY"
NOTE = "The tide turns at noon."


class Reader:
    def __init__(self, file: Path) -> None:
        self.file, self.chats = file, list[Json]()

    def deltas(self, chat: Json) -> list[Json]:
        if results := [message["content"] for message in chat["messages"] if message["role"] == "tool"]:
            return [{"content": "It says: "}, {"content": results[-1]}]
        if not chat.get("tools"):
            return [{"content": "A title"}]
        arguments = json.dumps({"file_path": str(self.file)})
        pieces = [{"name": "Read"}, {"arguments": arguments[:9]}, {"arguments": arguments[9:]}]
        calls = [{"tool_calls": [{"index": 0, "function": piece}]} for piece in pieces]
        return [{"reasoning": "I should look."}, {"content": "Reading it."}, *calls]

    async def handle(self, exchange: Exchange) -> None:
        if exchange.path != "/v1/chat/completions":
            exchange.reply({"data": [{"id": MODEL}]})
            return
        self.chats.append(json.loads(exchange.body))
        deltas = self.deltas(self.chats[-1])
        reason = "tool_calls" if "tool_calls" in deltas[-1] else "stop"
        exchange.begin_stream()
        for delta in deltas:
            exchange.event(compact({"choices": [{"delta": delta}]}))
        usage = {"prompt_tokens": len(exchange.body) // 4, "completion_tokens": len(deltas)}
        exchange.event(compact({"choices": [{"delta": {}, "finish_reason": reason}], "usage": usage}))
        exchange.end_stream()


def run_turn(claude: Path, url: str, home: Path) -> Json:
    switches = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY"]
    variables = {
        **dict.fromkeys([*switches, "DISABLE_ERROR_REPORTING"], "1"),
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "TMPDIR": str(home),
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_MODEL": MODEL,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL,
    }
    command = [str(claude), "--print", "What does note.txt say?", "--output-format=json", "--allowedTools=Read"]
    done = subprocess.run(command, cwd=home, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    assert done.returncode == 0, done
    return dict(json.loads(done.stdout))


def main(program: str, claude: str) -> None:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
        bench, model, port = Bench(program, Path(folder)), Reader(Path(home, "note.txt")), free_port()
        model.file.write_text(NOTE)
        threading.Thread(target=asyncio.run, args=[serve(port, model.handle)], daemon=True).start()
        with brim(bench, "front", tenant("team", KEY), f"--upstream=http://127.0.0.1:{port}") as server:
            turn = run_turn(Path(claude).absolute(), server.url, Path(home))
        assert NOTE in turn["result"] and turn["num_turns"] == 2, turn
        first, second = (chat["messages"] for chat in model.chats if chat.get("tools"))
        assert first[0] == second[0] and "billing-header" not in first[0]["content"], "the prefix cache would miss"
        assert any(message.get("reasoning_content") == "I should look." for message in second), second
        [row] = [row for row in report(bench, "front", "--by=tag:conversation")["lines"] if row["requests"]]
        assert (
            row["tag:conversation"] == turn["session_id"] and row["requests"] == len(model.chats) and row["cost"] > 0
        ), row
        show("claude_code", requests=row["requests"], cost=row["cost"])


if __name__ == "__main__":
    main(*sys.argv[1:])
