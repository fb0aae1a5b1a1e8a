"""Writes what brim's embeddings and scores are held to, from sentence-transformers in f32.

pip install torch "sentence-transformers>=6.3"
python scripts/make_poolers.py [real] [tiny]
"""

import shutil
import string
import sys
import tempfile
from pathlib import Path
from typing import Any

import sentence_transformers
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, BertTokenizer, XLMRobertaTokenizer

from make_references import ROOT, randomise, write

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LICENCE = " ".join((ROOT / "LICENSE").read_text().split())
QUERY = "May I sell copies of the work?"
SIZES = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}


def rounded(values: Any) -> list[float]:
    return [round(float(value), 6) for value in values]


def real() -> None:
    """The last text is longer than any of the models take, so it is cut."""
    texts = [
        "",
        " Hi!\n",
        "Où est la gare ? 駅はどこ? \U0001f980",
        LICENCE[4700:5000],
        LICENCE[:1200],
        LICENCE[3000:7000],
    ]
    reference = {"sentence_transformers": sentence_transformers.__version__, "texts": texts, "query": QUERY}
    reference["embeddings"] = {name: [*map(rounded, SentenceTransformer(name).encode(texts))] for name in EMBEDDERS}
    # Unlike a tokenizer that is given one pair, a batch of them keeps an empty second text.
    reference["scores"] = {RERANKER: rounded(CrossEncoder(RERANKER).predict([(QUERY, text) for text in texts]))}
    write(ROOT / "cli/tests/references/pooling.json", reference)


def tokenizer_of(model_type: str) -> Any:
    letters = string.ascii_lowercase + "?.,"
    if model_type == "bert":
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
        return BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)})
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *letters, "<mask>"]
    return XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])


@torch.no_grad()
def save_random(folder: str, auto: Any, model_type: str, **settings: Any) -> None:
    tokenizer = tokenizer_of(model_type)
    settings |= {"vocab_size": len(tokenizer), "max_position_embeddings": 130, "pad_token_id": tokenizer.pad_token_id}
    model = auto.from_config(AutoConfig.for_model(model_type, **SIZES, **settings))
    for name, weights in model.named_parameters():
        randomise(weights)
        if name.endswith("bias"):
            # Large biases would drown the differences between texts.
            weights.sub_(1).mul_(0.4)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def counted_flops(model: Any, tokens: list[int]) -> int:
    model.requires_grad_(False).set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor([tokens]))
    # An embedding has no use for BERT's own pooler, and the table of angles is no product in brim.
    spare = (f"{type(model).__name__}.pooler", f"{type(model).__name__}.rotary_emb")
    counts = counter.get_flop_counts()
    return int(counter.get_total_flops() - sum(sum(counts.get(name, {}).values()) for name in spare))


def tiny_model(source: str, model_type: str, method: str, **settings: Any) -> Any:
    if method in ("Sigmoid", "Identity"):
        save_random(source, AutoModelForSequenceClassification, model_type, num_labels=1, **settings)
        return CrossEncoder(source, max_length=120, activation_fn=getattr(torch.nn, method)())
    save_random(source, AutoModel, model_type, **settings)
    modules = [Transformer(source, max_seq_length=120), Pooling(32, method)]
    return SentenceTransformer(modules=modules + [Normalize()] * (method != "cls"))


def tiny() -> None:
    texts = ["a", "Sell the Work", LICENCE[4700:4760], LICENCE[5000:5300]]
    roberta, qwen = {"type_vocab_size": 1, "layer_norm_eps": 1e-5}, {"num_key_value_heads": 1, "head_dim": 16}
    variants: dict[str, tuple[str, str, dict[str, Any]]] = {
        "bert": ("bert", "mean", {}),
        "bert-reranker": ("bert", "Identity", {}),
        "qwen3-last": ("qwen3", "lasttoken", qwen),
        "qwen3-mean": ("qwen3", "mean", qwen),
        "xlm-roberta": ("xlm-roberta", "cls", roberta),
        "xlm-roberta-reranker": ("xlm-roberta", "Sigmoid", roberta),
    }
    for seed, (name, (model_type, method, settings)) in enumerate(variants.items()):
        torch.manual_seed(seed)
        folder = ROOT / "engine/tests/checkpoints/pooling" / name
        shutil.rmtree(folder, ignore_errors=True)
        with tempfile.TemporaryDirectory() as source:
            tiny_model(source, model_type, method, **settings).save_pretrained(str(folder), create_model_card=False)
        if name == "xlm-roberta":
            # Only older versions save this key.
            write(folder / "sentence_bert_config.json", {"max_seq_length": 120, "do_lower_case": True})
        write(folder / "reference.json", tiny_reference(folder, texts))


def tiny_reference(folder: Path, texts: list[str]) -> dict[str, Any]:
    is_reranker, cases = folder.name.endswith("reranker"), []
    model = (CrossEncoder if is_reranker else SentenceTransformer)(str(folder))
    for text in texts:
        inputs = [(QUERY, text) if is_reranker else text]
        features = model.preprocess(inputs)
        tokens, types = features["input_ids"][0].tolist(), features.get("token_type_ids", torch.zeros(1, 1))[0].tolist()
        case = {"text": text, "tokens": tokens, "second_text": types.index(1) if 1 in types else None}
        case["vector"] = rounded(model.predict(inputs) if is_reranker else model.encode(inputs)[0])
        cases.append(case | {"flops": counted_flops(model[0].model, tokens)})
    return {"query": QUERY, "cases": cases}


if __name__ == "__main__":
    jobs = {"real": real, "tiny": tiny}
    for job in sys.argv[1:] or jobs:
        jobs[job]()
