"""Times OpenVINO GenAI's continuous batching for peer_benchmark.py, and prints output tokens a second."""

import json
import random
import sys
import time
from typing import Any

import numpy
import openvino
import openvino_genai as genai


def run(pipeline: genai.ContinuousBatchingPipeline, prompt: int, output: int, clients: int, requests: int) -> float:
    generation = genai.GenerationConfig(max_new_tokens=output, ignore_eos=True)
    started, running, left = time.perf_counter(), list[Any](), requests
    while running or left:
        while left and len(running) < clients:
            tokens = numpy.array([[random.randrange(300, 1000) for _ in range(prompt)]], dtype=numpy.int64)
            running.append(pipeline.add_request(random.getrandbits(48), openvino.Tensor(tokens), generation))
            left -= 1
        pipeline.step()
        running = [handle for handle in running if handle.get_status() == genai.GenerationStatus.RUNNING]
    return requests * output / (time.perf_counter() - started)


def main(gguf: str, job_text: str) -> None:
    job, scheduler = json.loads(job_text), genai.SchedulerConfig()
    random.seed(job["seed"])
    scheduler.max_num_batched_tokens, scheduler.cache_size = 512, 2
    pipeline = genai.ContinuousBatchingPipeline(gguf, scheduler, "CPU", {"INFERENCE_NUM_THREADS": job["threads"]})
    run(pipeline, 32, 8, 2, 2)
    print(json.dumps([run(pipeline, *case) for case in job["cases"]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
