"""Runs guidellm, aiperf and lm-evaluation-harness against brim.

    python scripts/check_harnesses.py --out results guidellm aiperf lm_eval

Each must be on PATH; lm_eval with its `api` and `hf` extras.
"""

import json
import subprocess

from bench import CONFIGS, Bench, Json, metric, run_steps, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS = 12
TASK = """
task: next_word
dataset_path: json
dataset_kwargs: {{data_files: {{test: "{data}"}}}}
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: answer
metric_list: [{{metric: acc}}, {{metric: acc_norm}}]
"""


def run_load(bench: Bench, name: str, *command: str) -> None:
    """In the command, "{url}" stands for the server."""
    with bench.server() as url:
        subprocess.run([part.replace("{url}", url) for part in command], check=True, cwd=bench.out)
        answered = metric(url, "requests_total", '"stop"') + metric(url, "requests_total", '"length"')
        assert REQUESTS <= answered == metric(url, "requests_total")
    show(name, answered=answered)


def guidellm(bench: Bench) -> None:
    command = ["guidellm", "run", "--backend=kind=openai_http,target={url}", "--profile=kind=concurrent,streams=4"]
    command += [f"--constraint=kind=max_requests,count={REQUESTS}", "--output=kind=json,path=guidellm.json"]
    run_load(bench, "guidellm", *command, "--data=kind=synthetic_text,prompt_tokens=64,output_tokens=16")
    totals = json.loads((bench.out / "guidellm.json").read_text())["benchmarks"][0]["metrics"]["request_totals"]
    assert totals["errored"] == 0 and totals["successful"] >= REQUESTS, totals


def aiperf(bench: Bench) -> None:
    command = ["aiperf", "profile", f"--model={MODEL}", "--url={url}", "--endpoint-type=chat", "--streaming"]
    command += [f"--request-count={REQUESTS}", "--concurrency=4", "--isl=64", "--osl=16", "--ui-type=none"]
    run_load(bench, "aiperf", *command, "--artifact-dir=aiperf", "--no-gpu-telemetry")
    assert not json.loads((bench.out / "aiperf/profile_export_aiperf.json").read_text())["error_summary"]


def lm_eval(bench: Bench) -> None:
    """The task is to pick the next two words of a passage of the licence."""
    words = (CONFIGS.parent / "LICENSE").read_text().split()
    questions = []
    for number, at in enumerate(range(30, len(words) - 30, 35)):
        choices = [" ".join(words[start : start + 2]) for start in (at + 7, at + 14, at + 21)]
        choices.insert(number % 4, " ".join(words[at : at + 2]))
        questions.append({"text": " ".join(words[at - 12 : at]), "choices": choices, "answer": number % 4})
    data = bench.write("questions.jsonl", "\n".join(map(json.dumps, questions)))
    bench.write("next_word.yaml", TASK.format(data=data.resolve()))

    def score(kind: str, arguments: str) -> tuple[Json, list[float]]:
        command = ["lm_eval", f"--model={kind}", f"--model_args={arguments}", "--tasks=next_word", "--batch_size=8"]
        command += ["--device=cpu", "--include_path=.", f"--output_path={kind}", "--log_samples"]
        subprocess.run(command, check=True, cwd=bench.out)
        results, samples = (max((bench.out / kind).rglob(name)).read_text() for name in ["results_*", "samples_*"])
        rows = sorted(map(json.loads, samples.splitlines()), key=lambda row: row["doc_id"])
        scores = {key: json.loads(results)["results"]["next_word"][f"{key},none"] for key in ["acc", "acc_norm"]}
        return scores, [float(answer[0]) for row in rows for answer in row["filtered_resps"]]

    with bench.server() as url:
        ours, our_sums = score("local-completions", f"model={MODEL},base_url={url}/v1/completions")
    theirs, their_sums = score("hf", f"pretrained={MODEL},dtype=float32")
    furthest = max(abs(a - b) for a, b in zip(our_sums, their_sums, strict=True))
    show("lm_eval", questions=len(questions), brim=ours, transformers=theirs, largest_difference=furthest)
    assert ours == theirs and furthest < 0.1


if __name__ == "__main__":
    run_steps(__doc__, [guidellm, aiperf, lm_eval])
