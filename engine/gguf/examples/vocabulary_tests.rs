//! Runs llama.cpp's vocabulary tests on brim's tokenizer, given llama.cpp's `models` folder:
//!
//!     cargo run --release -p brim-gguf --example vocabulary_tests -- llama.cpp/models

use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use brim_text::Tokenizer;

const VOCABULARIES: [&str; 10] = [
    "llama-spm",
    "phi-3",
    "gemma-4",
    "llama-bpe",
    "qwen2",
    "qwen35",
    "gpt-2",
    "starcoder",
    "refact",
    "deepseek-coder",
];
const SEPARATOR: &str = "\n__ggml_vocab_test__\n";

fn main() -> Result<()> {
    let folder = std::env::args_os().nth(1).map(PathBuf::from);
    let folder = folder.context("give the path of llama.cpp's models folder")?;
    let mut failures = 0;
    for name in VOCABULARIES {
        failures += run(&folder.join(format!("ggml-vocab-{name}.gguf")))?;
    }
    ensure!(failures == 0, "{failures} cases failed");
    Ok(())
}

/// Counts the cases whose text makes other tokens, or whose tokens make other text.
fn run(file: &Path) -> Result<usize> {
    let started = Instant::now();
    let tokenizer = Tokenizer::load(file)?;
    let load_ms = started.elapsed().as_millis();
    let read = |extension| {
        let path = file.with_extension(extension);
        read_to_string(&path).with_context(|| format!("can't read {}", path.display()))
    };
    let (inputs, outputs) = (read("gguf.inp")?, read("gguf.out")?);
    let texts: Vec<_> = inputs.split_terminator(SEPARATOR).collect();
    let (name, cases) = (file.display(), texts.len());
    ensure!(
        cases > 0 && cases == outputs.lines().count(),
        "{name} needs one line of tokens for each of its {cases} texts"
    );
    let mut failures = 0;
    for (text, line) in texts.into_iter().zip(outputs.lines()) {
        let expected = line.split_whitespace().map(str::parse);
        let expected: Vec<u32> = expected.collect::<Result<_, _>>()?;
        let (tokens, decoded) = (tokenizer.tokens_of(text)?, tokenizer.decode(&expected));
        if tokens != expected || decoded != text {
            println!("{text:?} makes {tokens:?}; {expected:?} makes {decoded:?}");
            failures += 1;
        }
    }
    println!("{name}: {failures} of {cases} failed; loaded in {load_ms} ms");
    Ok(failures)
}
