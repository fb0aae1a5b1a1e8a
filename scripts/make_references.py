"""Writes the values that brim's tests are held to, from transformers in f32.

pip install torch "transformers>=5.27"
python scripts/make_references.py [real] [tiny] [templates]
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
TOP = 5
PROMPT_LENGTHS = [1, 2, 15, 16, 17, 63, 128, 257, 600, 1025, 2000]
OUTPUT_TOKENS = 12


def write(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n")


@torch.inference_mode()
def greedy_case(model: Any, prompt: list[int]) -> dict[str, Any]:
    """The likeliest tokens at each step of a greedy continuation, best first."""
    tokens, cache, steps = prompt, None, []
    for _ in range(OUTPUT_TOKENS):
        output = model(torch.tensor([tokens]), cache=cache, use_cache=True, logits_to_keep=1)
        logprobs, ids = output.logits[0, -1].log_softmax(-1).topk(TOP)
        steps.append([[i, round(p, 5)] for i, p in zip(ids.tolist(), logprobs.tolist(), strict=True)])
        tokens, cache = [steps[-1][0][0]], output.cache
    return {"prompt": prompt, "steps": steps}


@torch.inference_mode()
def error(model: Any, case: dict[str, Any]) -> float:
    """The largest difference between a model's log-probabilities and a case's."""
    tokens = case["prompt"] + [top[0][0] for top in case["steps"][:-1]]
    logprobs = model(torch.tensor([tokens])).logits[0, -OUTPUT_TOKENS:].float().log_softmax(-1).tolist()
    return float(max(abs(row[i] - p) for row, top in zip(logprobs, case["steps"], strict=True) for i, p in top))


def real() -> None:
    """Prompts are stretches of this repository's licence and source, and a chat."""
    sources = ["LICENSE", "proxy/batcher/src/batcher/mod.rs", "scripts/make_references.py"]
    for size in ["135M", "360M"]:
        name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        texts = [tokenizer((ROOT / source).read_text()).input_ids for source in sources]
        prompts = [texts[i % 2][40 + i :][:length] for i, length in enumerate(PROMPT_LENGTHS)]
        assert [len(prompt) for prompt in prompts] == PROMPT_LENGTHS
        chat = [{"role": "user", "content": "Why is the sky blue? Answer in French, with an emoji."}]
        rendered = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        prompts += [texts[2][:300], tokenizer(rendered, add_special_tokens=False).input_ids]
        reference = {"model": name, "transformers": transformers.__version__, "chat": chat}
        reference["cases"] = [greedy_case(model, prompt) for prompt in prompts]
        write(ROOT / f"cli/tests/references/SmolLM2-{size}.json", reference)


def random_model(seed: int, **settings: Any) -> Any:
    """Weights are large enough that attention is peaked and no norm is 1 and no bias 0, so mistakes show."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**{"model_type": "llama"} | settings))
    with torch.no_grad():
        for weights in model.parameters():
            randomise(weights)
    return model


def randomise(weights: torch.Tensor) -> None:
    if weights.dim() == 1:
        weights.uniform_(0.5, 1.5)
    else:
        weights.normal_(std=1.5 / weights.shape[-1] ** 0.5)


@torch.no_grad()
def counted_flops(model: Any, tokens: int) -> int:
    """For one prompt and its first token. Plain attention multiplies every pair, masked or not."""
    model.requires_grad_(False).set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, tokens, dtype=torch.long), logits_to_keep=torch.tensor([tokens - 1]))
    counts = counter.get_flop_counts()
    # The table of angles is made by a matrix product too.
    angles = sum(sum(count.values()) for name, count in counts.items() if name.endswith("rotary_emb"))
    return int(counter.get_total_flops() - angles)


def tiny_cases(model: Any, narrow: Any, lengths: list[int]) -> dict[str, Any]:
    """On random prompts, with how far the same model in bf16 is from them."""
    vocabulary = model.config.get_text_config().vocab_size
    cases = [greedy_case(model, torch.randint(vocabulary, (length,)).tolist()) for length in lengths]
    return {"bf16_error": max(error(narrow, case) for case in cases), "cases": cases}


def tiny() -> None:
    shape = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "vocab_size": 101}
    shape |= {"num_attention_heads": 2, "max_position_embeddings": 256}
    llama3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
    llama3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    linear = {"rope_type": "linear", "rope_theta": 2000.0, "factor": 3.0}
    variants: dict[str, tuple[torch.dtype, str, dict[str, Any]]] = {
        "bf16-tied": (torch.bfloat16, "1GB", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
        "f16-wide-heads": (torch.float16, "1GB", {"head_dim": 64, "num_key_value_heads": 1, "rope_parameters": llama3}),
        "f32-sharded": (torch.float32, "40KB", {"rope_parameters": linear, "rms_norm_eps": 0.01}),
    }
    families: dict[str, dict[str, Any]] = {
        "mistral": {"sliding_window": 37},
        "qwen2": {"tie_word_embeddings": True},
        "qwen3": {"head_dim": 32},
        "smollm3": {"no_rope_layer_interval": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    }
    for family, more in families.items():
        variants[family] = (torch.bfloat16, "1GB", {"model_type": family, "num_key_value_heads": 1, **more})
    for seed, (name, (dtype, shard_size, settings)) in enumerate(variants.items()):
        folder = ROOT / "engine/tests/checkpoints" / name
        shutil.rmtree(folder, ignore_errors=True)
        random_model(seed, **shape, **settings).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
        model, narrow = (AutoModelForCausalLM.from_pretrained(folder, dtype=d) for d in (torch.float32, torch.bfloat16))
        reference = tiny_cases(model, narrow, [1, 16, 45, 150])
        write(folder / "reference.json", reference | {"flops_of_150_tokens": counted_flops(model, 150)})


TEMPLATES = {
    "string methods": (
        "{% for m in messages %}{{ m.role.upper() }}|{{ m['content'].strip().split(' ')[-1] }}|"
        "{{ m.content.lstrip().startswith(('Hi', 'Be')) }}|{{ m.content.replace('e', 'E').rstrip('!? ') }}|"
        "{{ m.role.title() }}|{{ m.get('name', 'nobody') }}|{{ '-'.join(m.keys()) }}|{{ m.content[::-1] }}\n"
        "{% endfor %}"
    ),
    "whitespace control": (
        "{{- bos_token }}\n{% for m in messages %}\n    {% if m.role == 'system' %}\n  {{ m.content | trim }}\n"
        "    {%- else %} [{{ loop.index }}]\n{% endif +%}\n{% endfor %}\n"
        "{% if add_generation_prompt %}{{ eos_token + '\\n' }}{% endif %}\n"
    ),
    "windows line ends": "{% for m in messages %}\r\n{{ m.role }}\r\n{% endfor %}\r\n",
    "generation blocks": (
        "{% for m in messages %}{% if m.role == 'assistant' %}\n{% generation %}\n{{ m.content }}\n"
        "  {%- endgeneration -%}  {% else %}generation {{ m.role }}{% endif %}{% endfor %}"
    ),
    "tojson": (
        "{{ messages | tojson }}\n{{ messages[1] | tojson(indent=2) }}\n"
        "{{ messages | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}\n"
        "{{ {'z': [], 'a': {}, 'n': [1, 2.0, 0.00001, 1e20, none, true], 3: '<&>'} | tojson(indent=1) }}"
    ),
    "python spellings": "{{ none }} {{ true }} {{ messages }} {{ [1.0, none] | string }} {{ missing }} {{ 7 / 2 }}",
    "loops and namespaces": (
        "{% set state = namespace(last=-1) %}{% for m in messages[::-1] %}{% if m.role != 'user' %}{% continue %}"
        "{% endif %}{% set state.last = loop.index0 %}{% break %}{% endfor %}{{ state.last }}"
        "{{ messages | selectattr('role', 'equalto', 'user') | list | length }}"
        "{{ tools is none }}{{ pad_token is defined }}{% for k, v in messages[0].items() %}{{ k }}{% endfor %}"
    ),
}


def templates() -> None:
    messages = [
        {"role": "system", "content": "  Be brief. "},
        {"role": "user", "content": 'Hi <b>"caf\u00e9"</b> & \u8a9e \U0001f980?\n\tIt\'s me!', "name": "a"},
        {"role": "assistant", "content": "It's {{ not }} a template"},
    ]
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    cases = {}
    for name, template in TEMPLATES.items():
        rendered = tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False
        )
        cases[name] = {"template": template, "rendered": rendered}
    fixture = {"special_tokens": tokenizer.special_tokens_map, "messages": messages, "cases": cases}
    write(ROOT / "proxy/text/tests/fixtures/templates.json", fixture)


if __name__ == "__main__":
    jobs = {"real": real, "tiny": tiny, "templates": templates}
    for job in sys.argv[1:] or jobs:
        jobs[job]()
