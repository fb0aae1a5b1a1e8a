"""Checks embeddings and reranking on real models, beside a chat model, through openai, LangChain and cohere.

    python scripts/check_pooling.py target/release/brim

The values are sentence-transformers', as `make_poolers.py` wrote them.
"""

import json
import math
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cohere
import jsonschema
import openai
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from openai.types.chat import ChatCompletionUserMessageParam

from bench import CONFIGS, Bench, get, post, show

REFERENCE = json.loads((CONFIGS.parent / "cli/tests/references/pooling.json").read_text())
TEXTS, QUERY = REFERENCE["texts"], REFERENCE["query"]
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER, RERANKER = next(iter(REFERENCE["embeddings"])), next(iter(REFERENCE["scores"]))
CUT = {"truncate_prompt_tokens": -1}


def cosine(a: list[float], b: list[float]) -> float:
    return sum(x * y for x, y in zip(a, b, strict=True)) / math.hypot(*a) / math.hypot(*b)


def embed(client: openai.OpenAI, model: str) -> list[list[float]]:
    """The client asks for base64."""
    return [item.embedding for item in client.embeddings.create(model=model, input=TEXTS, extra_body=CUT).data]


def check_vectors(client: openai.OpenAI) -> None:
    for model, expected in REFERENCE["embeddings"].items():
        pairs = list(zip(embed(client, model), expected, strict=True))
        worst = min(cosine(ours, theirs) for ours, theirs in pairs)
        show("embeddings", model=model, lowest_cosine=worst)
        assert worst > 0.9999 and all(math.isclose(math.hypot(*a), math.hypot(*b), rel_tol=1e-3) for a, b in pairs)
    try:
        client.embeddings.create(model=EMBEDDER, input=TEXTS[-1])
        raise AssertionError("a text that is too long was taken")
    except openai.BadRequestError as error:
        assert error.code == "context_length_exceeded", error


def check_scores(url: str) -> None:
    for client in [cohere.Client(api_key="none", base_url=url), cohere.ClientV2(api_key="none", base_url=url)]:
        results = client.rerank(model=RERANKER, query=QUERY, documents=TEXTS).results
        worst = max(abs(one.relevance_score - REFERENCE["scores"][RERANKER][one.index]) for one in results)
        show("scores", client=type(client).__name__, largest_error=worst)
        assert len(results) == len(TEXTS) and worst < 0.01


def check_langchain(url: str) -> None:
    embeddings = OpenAIEmbeddings(
        model=EMBEDDER, base_url=f"{url}/v1", api_key="none", check_embedding_ctx_length=False
    )
    store = InMemoryVectorStore.from_texts(["Bread needs flour.", "Trains leave from the station."], embeddings)
    assert store.similarity_search("How do I bake?", k=1)[0].page_content == "Bread needs flour."


def check_document(url: str) -> None:
    """The fuzzer's server has only a chat model, so it never sees these answers."""
    document = json.loads(get(f"{url}/openapi.json"))
    for route, model in [("/v1/embeddings", EMBEDDER), ("/v1/rerank", RERANKER)]:
        operation = document["paths"][route]["post"]
        example = operation["requestBody"]["content"]["application/json"]["example"]
        schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.validate(post(url + route, example | {"model": model}), document | schema)


def check_beside_chat(client: openai.OpenAI) -> None:
    def chat() -> str | None:
        question: ChatCompletionUserMessageParam = {"role": "user", "content": "Tell a story."}
        answer = client.chat.completions.create(model=CHAT, messages=[question], max_tokens=40, temperature=0)
        return answer.choices[0].message.content

    alone = chat(), embed(client, EMBEDDER)
    with ThreadPoolExecutor(5) as pool:
        text, vectors = pool.submit(chat), [pool.submit(embed, client, EMBEDDER) for _ in range(4)]
        assert all((text.result(), one.result()) == alone for one in vectors)


def main(brim: str) -> None:
    config = "".join(f'[[models]]\nmodel = "{name}"\n' for name in [CHAT, *REFERENCE["embeddings"], RERANKER])
    for precision in ["exact", "int16"]:
        show("precision", precision=precision)
        with (
            tempfile.TemporaryDirectory() as folder,
            Bench(brim, Path(folder)).server(config, f"--precision={precision}") as url,
        ):
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
            check_vectors(client)
            check_scores(url)
            check_langchain(url)
            check_document(url)
            check_beside_chat(client)


if __name__ == "__main__":
    main(*sys.argv[1:])
