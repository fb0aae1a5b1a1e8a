"""A bare HTTP client for the checks that must misbehave: it can stop sending, stop reading or hang up."""

import asyncio
import json
import re
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from bench import Json

PIECE_BYTES = 1 << 18
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Reply(NamedTuple):
    status: int
    request_id: str
    text: str

    @property
    def usage(self) -> Json | None:
        """Of a whole answer or of a stream, if it got that far."""
        for line in reversed(self.text.splitlines()):
            if '"receipt"' in line:
                return dict(json.loads(line.removeprefix("data: "))["usage"])
        return None


@asynccontextmanager
async def connected(url: str, receive_buffer: int = 0) -> AsyncIterator[Connection]:
    with socket.socket() as own:
        if receive_buffer:
            own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        own.setblocking(False)
        await asyncio.get_running_loop().sock_connect(own, ("127.0.0.1", int(url.rsplit(":", 1)[1])))
        reader, writer = await asyncio.open_connection(sock=own, limit=receive_buffer or 1 << 16)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()


def request(body: Json | bytes, route: str = "/v1/completions", headers: str = "") -> bytes:
    """HTTP/1.0, so that a reply has no chunks and ends with its connection."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {route} HTTP/1.0\r\ncontent-type: application/json\r\n{headers}content-length: {len(data)}\r\n\r\n"
    return head.encode() + data


async def reply(reader: asyncio.StreamReader) -> Reply:
    head = (await reader.readuntil(b"\r\n\r\n")).decode()
    length, request_id = (re.search(rf"{name}: (\S+)", head, re.I) for name in ("content-length", "x-request-id"))
    body = await (reader.readexactly(int(length[1])) if length else reader.read())
    return Reply(int(head.split()[1]), request_id[1] if request_id else "", body.decode())


async def send(url: str, data: bytes) -> Reply:
    """It reads while it writes, so that an early refusal is heard at once."""

    async def write() -> None:
        with suppress(ConnectionError):
            for start in range(0, len(data), PIECE_BYTES):
                writer.write(data[start : start + PIECE_BYTES])
                await writer.drain()
                await asyncio.sleep(0)

    async with connected(url) as (reader, writer):
        writing = asyncio.create_task(write())
        try:
            return await reply(reader)
        finally:
            writing.cancel()


def memory_mb(pid: int, field: str = "VmRSS") -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024
