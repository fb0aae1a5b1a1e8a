"""The HTTP server under the mocks. It keeps connections alive, and cancels a handler whose caller leaves."""

import asyncio
import json
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus

from bench import Json


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


@dataclass
class Exchange:
    method: str
    path: str
    version: str
    headers: dict[str, str]
    body: bytes
    writer: asyncio.StreamWriter

    @property
    def is_last(self) -> bool:
        """If so, a stream needs no chunks: it ends with its connection."""
        return self.version == "HTTP/1.0" or self.headers.get("connection", "").lower() == "close"

    def head(self, status: int, *headers: str) -> bytes:
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", *headers, *["connection: close"] * self.is_last]
        return "\r\n".join([*lines, "\r\n"]).encode()

    def reply(self, body: Json | str, status: int = 200) -> None:
        kind, data = ("text/plain", body.encode()) if isinstance(body, str) else ("application/json", compact(body))
        self.writer.write(self.head(status, f"content-type: {kind}", f"content-length: {len(data)}") + data)

    def begin_stream(self) -> None:
        chunked = [] if self.is_last else ["transfer-encoding: chunked"]
        self.writer.write(self.head(200, "content-type: text/event-stream; charset=utf-8", *chunked))

    def event(self, data: bytes) -> None:
        line = b"data: %b\n\n" % data
        if not self.writer.is_closing():
            self.writer.write(line if self.is_last else b"%x\r\n%b\r\n" % (len(line), line))

    def end_stream(self) -> None:
        self.event(b"[DONE]")
        if not self.is_last:
            self.writer.write(b"0\r\n\r\n")


async def read(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Exchange:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    method, target, version = first.split()
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    return Exchange(method, target.partition("?")[0], version, headers, body, writer)


async def serve(port: int, handle: Callable[[Exchange], Awaitable[None]]) -> None:
    async def answer(exchange: Exchange) -> None:
        try:
            await handle(exchange)
        except Exception:
            traceback.print_exc()
            exchange.writer.close()
        if exchange.is_last:
            exchange.writer.close()

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answering = None
        try:
            # Waiting for the next request is what notices that the caller has left.
            while True:
                answering = asyncio.create_task(answer(await read(reader, writer)))
        except (EOFError, ConnectionError):
            if answering:
                answering.cancel()
        finally:
            writer.close()

    server = await asyncio.start_server(converse, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()
