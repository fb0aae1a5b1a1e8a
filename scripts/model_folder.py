"""A model's folder for a check: some of SmolLM2's files, with a chat template of the check's own."""

from pathlib import Path

from huggingface_hub import hf_hub_download


def fill(folder: Path, template: str, *files: str) -> str:
    """Gives the flag that names it. The tokenizer is always there."""
    for file in ("tokenizer.json", "tokenizer_config.json", *files):
        (folder / file).symlink_to(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", file))
    (folder / "chat_template.jinja").write_text(template)
    return f"--model={folder}"
