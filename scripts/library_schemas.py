"""JSON schemas as Pydantic, Zod and real MCP servers write them. It needs `npm install --prefix scripts/node`."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import IPv4Address, IPv4Network, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
from pydantic import BaseModel, Field

from bench import Json

NODE = Path(__file__).resolve().parent / "node"
MCP_SERVERS = ["mcp-server-everything", "mcp-server-filesystem", "mcp-server-github", "mcp-server-memory"]
MCP_SERVERS += ["playwright-mcp"]


class Colour(Enum):
    RED = "red"
    BLUE = "bleu céleste"


class Level(IntEnum):
    LOW = 1
    HIGH = 10


class Point(NamedTuple):
    x: float
    y: float


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: int = Field(9, ge=0, le=9)


class Dog(BaseModel, extra="allow"):
    kind: Literal["dog"]
    tricks: list[str] = []


class Folder(BaseModel):
    name: str
    parent: "Folder | None" = Field(None, description="Where it is")


class Negation(BaseModel):
    of: "Negation | Cat"


TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (str, int, float, bool, bytes, dict, list, Decimal, UUID, Path)},
    **{kind.__name__: kind for kind in (date, datetime, time, timedelta, IPv4Address, IPv6Address, IPv4Network)},
    **{kind.__name__: kind for kind in (Colour, Level, Point, Cat, Dog, Folder, Negation)},
    **{name: getattr(pydantic, name) for name in ["HttpUrl", "SecretStr", "UUID4", "PositiveInt", "NegativeFloat"]},
    **{name: getattr(pydantic, name) for name in ["Base64Str", "ByteSize", "JsonValue", "IPvAnyAddress"]},
    "any": Any,
    "optional": int | None,
    "union": int | str | list[str],
    "literals": Literal["a", 1, None],
    "tagged": Annotated[Cat | Dog, Field(discriminator="kind")],
    "untagged": list[Cat | Dog],
    "described": Annotated[Colour, Field(description="Of the wall", examples=["red"], deprecated=True)],
    "set": set[int],
    "pair": tuple[str, int],
    "empty": tuple[()],
    "matrix": Annotated[list[list[float]], Field(min_length=1, max_length=2)],
    "map": dict[str, Cat],
    "map by enum": dict[Colour, int],
    "map by pattern": dict[Annotated[str, Field(pattern="^k[0-9]$")], int],
    "small map": Annotated[dict[str, bool], Field(min_length=1, max_length=3)],
    "money": Annotated[Decimal, Field(max_digits=6, decimal_places=2, ge=0)],
    "step": Annotated[float, Field(multiple_of=0.25, gt=-2, lt=2)],
    "64 bits": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "phone": Annotated[str, Field(pattern=r"^\+?[\d -]{7,15}$")],
    "unanchored": Annotated[str, Field(pattern=r"\w@\w", max_length=40)],
    "essay": Annotated[str, Field(min_length=1, max_length=100_000)],
}


def from_pydantic() -> dict[str, Json]:
    models = {name: pydantic.create_model("Call", value=kind, note=(str, "")) for name, kind in TYPES.items()}
    models |= {f"{model.__name__} alone": model for model in (Dog, Folder, Negation)}
    return {f"pydantic: {name}": model.model_json_schema() for name, model in models.items()}


def from_zod() -> dict[str, Json]:
    return dict(json.loads(subprocess.check_output(["node", NODE / "schemas.mjs"])))


def from_mcp(server: str) -> dict[str, Json]:
    """It only asks for the list of tools, and calls none."""
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "brim", "version": "1"}}
    command, pipe = [NODE / "node_modules/.bin" / server], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True) as process:

        def send(method: str, **more: object) -> Json:
            assert process.stdin and process.stdout
            print(json.dumps({"jsonrpc": "2.0", "method": method, **more}), file=process.stdin, flush=True)
            replies = (reply for reply in map(json.loads, process.stdout) if reply.get("id") == more["id"])
            return dict(next(replies)["result"]) if more else {}

        try:
            send("initialize", id=1, params=hello)
            send("notifications/initialized")
            return {f"{server}: {tool['name']}": tool["inputSchema"] for tool in send("tools/list", id=2)["tools"]}
        finally:
            process.terminate()


def schemas() -> dict[str, Json]:
    """No two are the same."""
    with ThreadPoolExecutor() as pool:
        sources = [from_pydantic(), from_zod(), *pool.map(from_mcp, MCP_SERVERS)]
    return dict({json.dumps(pair[1]): pair for source in sources for pair in source.items()}.values())
