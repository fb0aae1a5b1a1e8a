"""Checks that real clients get streamed answers from brim: the openai package, and grpcurl by reflection.

scripts/check_clients.py target/release/brim
"""

import json
import re
import subprocess
import sys

import openai

QUESTION = "What is the capital of France?"


def check_openai(url: str) -> str:
    client = openai.OpenAI(base_url=url, api_key="unused")
    model = client.models.list().data[0].id
    *chunks, last = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": QUESTION}],
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert len(chunks) > 3 and "Paris" in text, text
    assert last.usage and last.usage.model_dump()["receipt"]["useful_flops"] > 0, last
    try:
        client.chat.completions.create(model=model, messages=[{"role": "user", "content": "a"}], max_tokens=0)
    except openai.BadRequestError as error:
        assert error.param == "max_tokens", error
    else:
        raise AssertionError("max_tokens=0 was accepted")
    return text


def check_grpcurl(address: str) -> str:
    def call(*arguments: str) -> str:
        return subprocess.check_output(["grpcurl", "-plaintext", *arguments], text=True)

    assert "brim.v1.Inference" in call(address, "list")
    assert "SERVING" in call(address, "grpc.health.v1.Health/Check")
    request = json.dumps({"messages": [{"role": "user", "content": QUESTION}], "temperature": 0})
    printed = call("-d", request, address, "brim.v1.Inference/GenerateStream")
    messages = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    assert len(messages) > 3 and int(messages[-1]["usage"]["receipt"]["usefulFlops"]) > 0, messages
    return "".join(message.get("text", "") for message in messages)


def main(brim: str) -> None:
    command = [brim, "serve", "--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0", "--ledger", "off"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"ready at (\S+) and grpc://(\S+)", line) for line in server.stderr or [])
            ready = next(filter(None, found))
            text = check_openai(ready[1])
            assert check_grpcurl(ready[2]) == text
            print(f"openai and grpcurl both streamed: {text}")
        finally:
            server.terminate()


if __name__ == "__main__":
    main(sys.argv[1])
