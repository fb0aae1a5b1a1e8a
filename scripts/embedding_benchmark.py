"""Times embeddings beside sentence-transformers and llama.cpp: same cores, weights and texts, one at a time.

    python scripts/embedding_benchmark.py target/release/brim --llama-server PATH --gguf F32.gguf --gguf F16.gguf

It needs the sentence-transformers package. That peer runs in this process, with no HTTP, and gets all the texts at
once, so it sorts them by length and pads little. It is tried with two sizes of batch, and llama.cpp with each file.
"""

import argparse
import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from random import Random
from typing import Any

from sentence_transformers import SentenceTransformer

from bench import CONFIGS, post, serving, show

CLIENTS, TEXTS_IN_A_REQUEST = 4, 16
Embed = Callable[[list[str]], object]


def mixed_texts(count: int) -> list[str]:
    """From a short query to a passage: 4 to 170 words of the licence, even on a log scale."""
    words, random = (CONFIGS.parent / "LICENSE").read_text().split(), Random(1)
    lengths = [round(math.exp(random.uniform(math.log(4), math.log(170)))) for _ in range(count)]
    return [" ".join(words[random.randrange(len(words) - length) :][:length]) for length in lengths]


@contextmanager
def server(command: list[str]) -> Iterator[Embed]:
    with serving(command) as (url, _), ThreadPoolExecutor(CLIENTS) as pool:

        def embed(texts: list[str]) -> object:
            parts = [texts[at : at + TEXTS_IN_A_REQUEST] for at in range(0, len(texts), TEXTS_IN_A_REQUEST)]
            bodies = [{"input": part, "encoding_format": "base64"} for part in parts]
            return list(pool.map(partial(post, f"{url}/v1/embeddings"), bodies))

        yield embed


@contextmanager
def library(model: Any, batch_size: int) -> Iterator[Embed]:
    yield partial(model.encode, batch_size=batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("brim")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--precision", action="append")
    parser.add_argument("--llama-server")
    parser.add_argument("--gguf", action="append", default=[])
    parser.add_argument("--texts", type=int, default=384)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    model, texts = SentenceTransformer(given.model, device="cpu"), mixed_texts(given.texts)
    tokens = sum(map(len, model.tokenizer(texts).input_ids))

    contenders: dict[str, Callable[[], AbstractContextManager[Embed]]] = {}
    for precision in given.precision or ["exact"]:
        flags = [f"--model={given.model}", f"--precision={precision}", "--http=127.0.0.1:{port}", "--grpc=127.0.0.1:0"]
        contenders[f"brim, {precision}"] = partial(server, [given.brim, "serve", *flags])
    for size in (16, 32):
        contenders[f"sentence-transformers, batches of {size}"] = partial(library, model, size)
    for file in given.gguf:
        flags = f"--embeddings --port {{port}} -t {os.cpu_count()} -np 4 -b 512 -ub 512 -c 2048".split()
        contenders[f"llama.cpp, {os.path.basename(file)}"] = partial(server, [given.llama_server, "-m", file, *flags])

    rates = defaultdict(list)
    for _ in range(given.rounds):
        for name, start in contenders.items():
            with start() as embed:
                embed(texts[:32])
                began = time.monotonic()
                embed(texts)
                rates[name].append(round(tokens / (time.monotonic() - began)))
    for name, each in rates.items():
        show("embeddings", contender=name, tokens=tokens, tokens_a_second=statistics.median(each), rounds=each)


if __name__ == "__main__":
    main()
