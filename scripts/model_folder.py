"""A model's folder for a check: some of SmolLM2's files, with a chat template of the check's own."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download


def fill(folder: Path, template: str, *files: str) -> str:
    """Gives the flag that names it. The tokenizer is always there."""
    for file in ("tokenizer.json", "tokenizer_config.json", *files):
        (folder / file).symlink_to(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file))
    (folder / "chat_template.jinja").write_text(template)
    return f"--model={folder}"


def keep_first_tokens(folder: Path, count: int) -> dict[str, int]:
    """Cuts the tokenizer down, and gives its vocabulary."""
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    kept = {token: number for token, number in tokenizer["model"]["vocab"].items() if number < count}
    merges = [merge for merge in tokenizer["model"]["merges"] if merge.replace(" ", "") in kept]
    tokenizer["model"] |= {"vocab": kept, "merges": merges}
    # It is a link into the hub's cache.
    path.unlink()
    path.write_text(json.dumps(tokenizer))
    return kept
