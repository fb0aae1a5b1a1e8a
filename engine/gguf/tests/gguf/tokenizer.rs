use std::sync::Arc;

use brim_backend::{Chat, Constraint, Message, OutputFormat};
use brim_text::{GrammarCompiler, Reasoning, Tokenizer, ToolCallFormat};

use crate::file::*;

/// The text of each token, with bars between.
fn split(file: &File, prompt: &str) -> String {
    let tokenizer = file.tokenizer().unwrap();
    let tokens = tokenizer.tokens_of(prompt).unwrap();
    let pieces: Vec<_> = tokens.iter().map(|&id| tokenizer.bytes(id)).collect();
    String::from_utf8(pieces.join(&b'|')).unwrap_or_else(|_| format!("{tokens:?}"))
}

fn prompt(file: &File, prompt: &str) -> Vec<u32> {
    let tokenizer = file.tokenizer().unwrap();
    tokenizer.encode(prompt, true, 100, "prompt").unwrap()
}

#[test]
fn each_pre_tokenizer_cuts_in_its_own_places() {
    for (name, expected) in [
        ("gpt-2", "aB| |1111| ab"),
        ("llama-bpe", "aB| |11|1|1| ab"),
        ("smaug-bpe", "aB| |11|1|1| ab"),
        ("qwen2", "aB| |1|1|1|1| ab"),
        ("qwen35", "aB| |1|1|1|1| ab"),
        ("smollm", "aB| |1|1|1|1| ab"),
        ("deepseek-coder", "aB| |1|1|1|1| ab"),
        ("gpt-4o", "a|B| |11|1|1| ab"),
        ("tekken", "a|B| |1|1|1|1| ab"),
    ] {
        assert_eq!(split(&byte_level(name), "aB 1111 ab"), expected, "{name}");
    }
}

#[test]
fn llama_3_takes_a_known_word_whole() {
    assert_eq!(split(&byte_level("llama-bpe"), "ba"), "ba");
    assert_eq!(split(&byte_level("qwen2"), "ba"), "b|a");
}

#[test]
fn an_accent_is_composed_kept_with_its_letter_or_cut_from_it() {
    let accented = |file| prompt(&file, "e\u{301}");
    let uncomposed = byte_level("qwen2").ggml("normalizer.nfc", flag(false));
    assert_eq!(accented(byte_level("qwen2")), [9, 10]);
    assert_eq!(accented(byte_level("qwen35")), [21, 20]);
    assert_eq!(accented(uncomposed), [18, 19, 20]);
}

#[test]
fn added_tokens_keep_their_ids_and_only_special_ones_are_hidden() {
    let file = byte_level("qwen2");
    assert_eq!(prompt(&file, "<s>a<a b><think></s>"), [0, 4, 3, 23, 1]);
    let tokenizer = file.tokenizer().unwrap();
    let shown = [0, 1, 3, 23].map(|id| str::from_utf8(tokenizer.shown_bytes(id)).unwrap());
    assert_eq!(shown, ["", "", "<a b>", "<think>"]);
    // Padding has no text, and a part of a character keeps its byte.
    assert_eq!(tokenizer.decode(&[0, 2, 22, 9, 10]), "<s>é");
    assert_eq!(tokenizer.bytes(9), [0xc3]);
}

#[test]
fn bos_and_eos_follow_the_flags_or_else_the_family() {
    let (llama, qwen) = (byte_level("llama-bpe"), byte_level("qwen2"));
    assert_eq!(prompt(&llama, "a"), [0, 4]);
    assert_eq!(prompt(&llama, "<s>a"), [0, 4]);
    assert_eq!(prompt(&qwen, "a"), [4]);
    assert_eq!(prompt(&sentence_piece(), "b"), [1, 9]);
    assert_eq!(prompt(&llama.ggml("add_bos_token", flag(false)), "a"), [4]);
    assert_eq!(prompt(&qwen.ggml("add_eos_token", flag(true)), "a"), [4, 1]);
}

#[test]
fn sentence_piece_merges_by_score_and_falls_back_to_bytes() {
    let file = sentence_piece();
    assert_eq!(split(&file, "abc"), " |a|bc");
    assert_eq!(split(&file, "a    b"), " |a|   | b");
    assert_eq!(split(&file, "a     c"), " |a|   |  |c");
    assert_eq!(prompt(&file, "bé語"), [1, 9, 3, 4, 0]);
    assert_eq!(file.tokenizer().unwrap().decode(&[9, 3, 4, 9]), "bé b");
    let unscored = file.ggml("scores", list([-1000.0; 14].map(float)));
    assert_eq!(split(&unscored, "abc  b"), " |ab|c| | b");
}

#[test]
fn sentence_piece_adds_a_space_where_the_file_says() {
    let first = sentence_piece().ggml("metaspace.prepend_scheme", text("first"));
    let never = sentence_piece().ggml("add_space_prefix", flag(false));
    assert_eq!(split(&sentence_piece(), "b</s>b"), " b|</s>| b");
    assert_eq!(split(&first, "b</s>b"), " b|</s>|b");
    assert_eq!(split(&never, "b</s>b"), "b|</s>|b");
    assert_eq!(first.tokenizer().unwrap().decode(&[9]), "b");
    assert_eq!(never.tokenizer().unwrap().decode(&[9]), " b");
}

#[test]
fn gemma_4_merges_in_the_listed_order_and_adds_no_space() {
    let file = (sentence_piece().ggml("model", text("gemma4")))
        .ggml("merges", list(["a b", "b c"].map(text)));
    assert_eq!(split(&file, "abc a"), "ab|c| |a");
}

#[test]
fn phi_3s_tags_take_the_space_after_them() {
    let file = sentence_piece().with("general.architecture", text("phi3"));
    assert_eq!(prompt(&file, "</s>  a"), prompt(&file, "</s>a"));
    assert_ne!(prompt(&file, "<s>  a"), prompt(&file, "<s>a"));
}

#[test]
fn chat_templates_come_from_the_metadata() {
    let plain = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}";
    let for_tools = "[TOOL_CALLS]{{ tools | tojson }}";
    let file = sentence_piece()
        .with("tokenizer.chat_template", text(plain))
        .with("tokenizer.chat_template.tool_use", text(for_tools));
    let tokenizer = file.tokenizer().unwrap();
    let mut chat = Chat {
        messages: vec![Message::new(0, "user", "ab".into()).unwrap()],
        ..Chat::default()
    };
    assert_eq!(tokenizer.render(&chat).unwrap().0, "<s>ab</s>");
    assert!(sentence_piece().tokenizer().unwrap().render(&chat).is_err());
    chat.tools = Some(vec!["tool".into()]);
    assert_eq!(tokenizer.render(&chat).unwrap().0, "[TOOL_CALLS][\"tool\"]");
    assert_eq!(tokenizer.markup().calls, ToolCallFormat::LISTED);
}

#[test]
fn a_grammar_masks_the_files_tokens() {
    let tokenizer = Arc::new(byte_level("qwen2").tokenizer().unwrap());
    let output = OutputFormat {
        constraint: Some(Constraint::Regex("ab|1".into())),
        ..OutputFormat::default()
    };
    let compiler = GrammarCompiler::new(tokenizer, 24, vec![1]);
    let (_, mask) = compiler.compile(&output, Reasoning::Never).unwrap();
    // "a", "1" and "ab".
    assert_eq!(*mask, [(1 << 4) | (1 << 7) | (1 << 11)]);
}

#[test]
fn only_a_readable_file_can_lack_a_tokenizer() {
    let is_in = |bytes: &[u8]| Tokenizer::is_in(saved(bytes).path());
    assert!(is_in(&sentence_piece().bytes()));
    assert!(is_in(b"GGUF"));
    assert!(!is_in(&File::default().bytes()));
    assert!(!is_in(&File::default().ggml("model", text("none")).bytes()));
}

#[test]
fn a_tokenizer_that_brim_cannot_follow_is_refused_by_name() {
    let with = |key: &str, value| byte_level("llama-bpe").ggml(key, value);
    let merge = |line: &str| with("merges", list([text(line)]));
    let template = sentence_piece().with("tokenizer.chat_template", text("{% if"));
    for (file, cause) in [
        (byte_level("viking"), "pre-tokenizer is viking"),
        (byte_level("default"), "does not name its pre-tokenizer"),
        (with("model", text("bert")), "its tokenizer is bert"),
        (with("model", text("llama")), "no tokenizer.ggml.scores"),
        (with("tokens", number(1)), "tokens is not valid"),
        (with("token_type", list([number(1)])), "1 items, for 24"),
        (with("bos_token_id", number(99)), "adds a bos_token"),
        (merge("ab"), "\"ab\" does not make a token"),
        (merge("<think> <think>"), "does not make a token"),
        (merge("b b"), "`bb` out of vocabulary"),
        (vocabulary("llama", &[("a", 1), ("a", 1)]), "\"a\" twice"),
        (vocabulary("llama", &[("a", 9)]), "unknown type 9"),
        (vocabulary("llama", &[]), "vocabulary is empty"),
        (template, "chat template is not valid"),
    ] {
        assert_refused(file.tokenizer(), cause);
    }
}
