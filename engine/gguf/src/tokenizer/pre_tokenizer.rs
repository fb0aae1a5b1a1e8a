//! How byte-level BPE cuts text into words before it merges.
//!
//! A file gives only a name for this. A wrong pattern would make wrong tokens with no error, so an
//! unknown name is refused.

use anyhow::{Context, Result};

#[derive(Clone, Copy, Debug)]
pub struct PreTokenizer {
    names: &'static [&'static str],
    /// Each cuts the pieces that the one before it left.
    pub patterns: &'static [&'static str],
    /// A word that is in the vocabulary is one token, whatever the merges would make of it.
    pub ignore_merges: bool,
    /// This and `nfc` are for a file that doesn't say.
    pub(super) adds_bos: bool,
    pub(super) nfc: bool,
}

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const DEEPSEEK_CODER: &[&str] = &[
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}]+",
    DIGIT,
];

const KNOWN: [PreTokenizer; 9] = [
    PreTokenizer {
        ignore_merges: true,
        adds_bos: true,
        ..PreTokenizer::new(&["llama-bpe", "llama3", "llama-v3", "falcon3"], &[LLAMA3])
    },
    PreTokenizer {
        ignore_merges: true,
        adds_bos: true,
        ..PreTokenizer::new(&["tekken", "pixtral"], &[TEKKEN])
    },
    PreTokenizer {
        ignore_merges: true,
        ..PreTokenizer::new(&["gpt-4o"], &[GPT4O])
    },
    // SmolLM3's files say smaug-bpe.
    PreTokenizer::new(&["smaug-bpe", "dbrx"], &[LLAMA3]),
    PreTokenizer {
        nfc: true,
        ..PreTokenizer::new(&["qwen2", "deepseek-r1-qwen"], &[QWEN2])
    },
    PreTokenizer::new(&["qwen35"], &[QWEN35]),
    PreTokenizer::new(&["smollm", "starcoder", "refact"], &[DIGIT, GPT2]),
    PreTokenizer::new(&["gpt-2"], &[GPT2]),
    PreTokenizer::new(&["deepseek-coder"], DEEPSEEK_CODER),
];

impl PreTokenizer {
    const fn new(names: &'static [&'static str], patterns: &'static [&'static str]) -> Self {
        Self {
            names,
            patterns,
            ignore_merges: false,
            adds_bos: false,
            nfc: false,
        }
    }

    pub(super) fn named(name: &str) -> Result<Self> {
        let found = KNOWN.into_iter().find(|known| known.names.contains(&name));
        found.with_context(|| {
            let supported = KNOWN.map(|known| known.names.join(", ")).join(", ");
            format!("its pre-tokenizer is {name:.100}; brim supports {supported}")
        })
    }
}
