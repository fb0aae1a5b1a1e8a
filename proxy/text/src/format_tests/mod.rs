//! Each family's markup, from its template to the parser and the grammar.

mod prompts;

use std::collections::BTreeMap;
use std::sync::Arc;

use brim_backend::{Constraint, Delta, OutputFormat, TokenId, Tool};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::template::Template;
use crate::{GrammarCompiler, Markup, OutputParser, Reasoning, Tokenizer};

// Each names what brim looks for in the family's template.
const TAGGED: &str = "<tool_call> <think>";
const BARE: &str = "ipython";
const LISTED: &str = "[TOOL_CALLS]";
const NAMED: &str = "[TOOL_CALLS] [ARGS] [THINK]";
const GRANITE: &str = "<|tool_call|> <think> <response>";
const PHI: &str = "<|/tool|>";
const XML: &str = "<tool_call> <function= <parameter= <think>";
const GEMMA: &str = "<|tool_call> <channel|>";
const HARMONY: &str = "<|channel|> <|message|>";
const FAMILIES: [&str; 9] = [
    TAGGED, BARE, LISTED, NAMED, GRANITE, PHI, XML, GEMMA, HARMONY,
];

/// Special tokens, after one token for each byte.
const SPECIAL: &str = r#"</s> <think> </think> <tool_call> </tool_call> [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|tool_call|> <|/tool_call|> <|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|start|> <|channel|> <|constrain|> <|message|> <|end|>"#;
const END: TokenId = 256;

fn markup(family: &str) -> Markup {
    Markup::of_template(family, family)
}

fn tokenizer(template: &str) -> Arc<Tokenizer> {
    let bytes = (0..256).map(|byte| (format!("<0x{byte:02X}>"), byte));
    let special = (256..).zip(SPECIAL.split(' ')).map(|(id, content)| {
        json!({"id": id, "content": content, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
    });
    let model = json!({"type": "BPE", "vocab": bytes.collect::<BTreeMap<_, _>>(), "merges": [], "byte_fallback": true});
    let file = json!({"model": model, "added_tokens": special.collect::<Value>(), "decoder": {"type": "ByteFallback"}});
    let template = Template::probed(template, None, &BTreeMap::new()).unwrap();
    Arc::new(Tokenizer::new(file.to_string().parse().unwrap(), Some(template)).unwrap())
}

fn offering(parameters: Value, strict: bool) -> OutputFormat {
    let tool = |name: &str, mut parameters: Value| {
        parameters["type"] = "object".into();
        Tool {
            name: name.into(),
            parameters: serde_json::from_value(parameters).unwrap(),
            strict,
        }
    };
    let none = json!({"additionalProperties": false});
    OutputFormat {
        tools: vec![tool("f", parameters), tool("g", none)],
        ..OutputFormat::default()
    }
}

fn tools(strict: bool) -> OutputFormat {
    let properties = json!({
        "s": {"type": "string"},
        "n": {"$ref": "#/$defs/n"},
        "o": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "b": {"type": "boolean"},
        "a": {},
    });
    let parameters = json!({"properties": properties, "$defs": {"n": {"type": "integer"}}, "additionalProperties": false});
    offering(parameters, strict)
}

fn parse(family: &str, output: &OutputFormat, pieces: &[impl AsRef<str>]) -> (Delta, bool) {
    let mut parser = OutputParser::new(Reasoning::Maybe, markup(family), output).unwrap();
    let mut delta = Delta::default();
    for piece in pieces {
        delta.append(parser.push(piece.as_ref()));
    }
    let has_called = parser.flush(&mut delta);
    (delta, has_called)
}

fn letters(text: &str) -> Vec<String> {
    text.chars().map(String::from).collect()
}

/// Reasoning, content and calls, with bars between.
fn sorted(family: &str, output: &OutputFormat, text: &str) -> String {
    let (delta, _) = parse(family, output, &letters(text));
    let calls = delta.calls.iter();
    let calls = calls.map(|call| call.name.clone().unwrap() + &call.arguments);
    [delta.reasoning, delta.content, calls.collect()].join("|")
}

struct Model {
    tokenizer: Arc<Tokenizer>,
    compiler: GrammarCompiler,
    reasoning: Reasoning,
}

impl Model {
    const VOCABULARY: TokenId = 288;

    fn new(family: &str) -> Self {
        let tokenizer = tokenizer(family);
        Self {
            compiler: GrammarCompiler::new(tokenizer.clone(), Self::VOCABULARY as usize, vec![END]),
            reasoning: tokenizer.markup().reasoning_after("", None),
            tokenizer,
        }
    }

    /// The text that the parser gets, if `pick` finds an allowed token each time.
    fn write(
        &self,
        output: &OutputFormat,
        mut pick: impl FnMut(Vec<TokenId>) -> Option<TokenId>,
    ) -> Option<String> {
        let (mut matcher, mut mask) = self.compiler.compile(output, self.reasoning).unwrap();
        let mut text = Vec::new();
        loop {
            let is_allowed = |token: &TokenId| mask[*token as usize / 32] >> (token % 32) & 1 == 1;
            match pick((0..Self::VOCABULARY).filter(is_allowed).collect())? {
                END => return Some(String::from_utf8(text).unwrap()),
                token => {
                    text.extend(self.tokenizer.shown_bytes(token));
                    mask = matcher.advance(token).unwrap();
                }
            }
        }
    }

    fn say(&self, output: &OutputFormat, text: &str) -> Option<String> {
        let tokens = self.tokenizer.tokens_of(text).unwrap();
        let mut tokens = tokens.into_iter().chain([END]);
        self.write(output, |allowed| {
            tokens.next().filter(|token| allowed.contains(token))
        })
    }
}

/// Answers in each family's proper form, with reasoning where it has any.
const PROPER: [(&str, &str, &str); 11] = [
    (
        TAGGED,
        "<think>\nHm\n</think>\n\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 5}}\n</tool_call>",
        r#"Hm||f{"n": 5}"#,
    ),
    (
        BARE,
        r#"{"name": "f", "parameters": {"n": 5}}"#,
        r#"||f{"n": 5}"#,
    ),
    (
        LISTED,
        r#"[TOOL_CALLS][{"name": "f", "arguments": {"n": 5}}]"#,
        r#"||f{"n": 5}"#,
    ),
    (
        NAMED,
        r#"[THINK]Hm[/THINK][TOOL_CALLS]f[ARGS]{"n": 5}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{}"#,
        r#"Hm||f{"n": 5}g{}"#,
    ),
    (
        GRANITE,
        r#"<|tool_call|>[{"name": "f", "arguments": {"n": 5}}, {"name": "g", "arguments": {}}]"#,
        r#"||f{"n": 5}g{}"#,
    ),
    (
        GRANITE,
        r#"<think>Hm</think><tool_call>[{"name": "f", "arguments": {"n": 5}}]"#,
        r#"Hm||f{"n": 5}"#,
    ),
    (
        PHI,
        r#"<|tool_call|>[{"name": "f", "arguments": {"n": 5}}]<|/tool_call|>"#,
        r#"||f{"n": 5}"#,
    ),
    (
        XML,
        "<think>\nHm\n</think>\n\n<tool_call>\n<function=f>\n<parameter=s>\n7\n</parameter>\n<parameter=n>\n5\n</parameter>\n<parameter=o>\nNone\n</parameter>\n<parameter=a>\n{\"k\": [1]}\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
        r#"Hm||f{"s":"7","n":5,"o":null,"a":{"k": [1]}}g{}"#,
    ),
    (
        GEMMA,
        "<|channel>thought\nHm\n<channel|><|tool_call>call:f{a:{k:[1,<|\"|>},\"\n<|\"|>,{}],l:null},b:true,n:5}<tool_call|><|tool_call>call:g{}<tool_call|>",
        r#"Hm||f{"a":{"k":[1,"},\"\n",{}],"l":null},"b":true,"n":5}g{}"#,
    ),
    (
        HARMONY,
        r#"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 5}"#,
        r#"Hm||f{"n": 5}"#,
    ),
    (
        HARMONY,
        r#" to=functions.f<|channel|>commentary json<|message|>{"n": 5}"#,
        r#"||f{"n": 5}"#,
    ),
];

#[test]
fn a_proper_call_is_allowed_and_read_and_a_wrong_type_is_not_allowed() {
    for (family, text, expected) in PROPER {
        let model = Model::new(family);
        for (strict, must_call) in [(true, true), (true, false), (false, true)] {
            let output = OutputFormat {
                must_call,
                ..tools(strict)
            };
            let said = model.say(&output, text).expect(text);
            assert_eq!(sorted(family, &output, &said), expected);
            let wrong = text.replacen('5', "true", 1);
            assert_eq!(model.say(&output, &wrong), None, "{wrong}");
        }
    }
}

#[test]
fn content_is_allowed_unless_a_call_is_required() {
    for family in FAMILIES {
        let (model, mut output) = (Model::new(family), tools(true));
        let framed = |text: &str| match family {
            HARMONY => format!("<|channel|>final<|message|>{text}"),
            _ => text.to_owned(),
        };
        let said = model.say(&output, &framed("No <b> [.")).expect(family);
        assert_eq!(sorted(family, &output, &said), "|No <b> [.|");
        output.constraint = Some(Constraint::Regex(r"1<\|end\|>".into()));
        assert_eq!(model.say(&output, &framed("No")), None);
        let said = model.say(&output, &framed("1<|end|>"));
        // Elsewhere that token is hidden, so it can't spell the pattern.
        let expected = (family == HARMONY).then(|| "|1<|end|>|".to_owned());
        assert_eq!(said.map(|said| sorted(family, &output, &said)), expected);
        output.must_call = true;
        assert_eq!(model.say(&output, &framed("No")), None);
    }
}

#[test]
fn a_list_after_content_is_held_to_its_schema() {
    let (model, output) = (Model::new(GRANITE), tools(true));
    let call = r#"So.<|tool_call|>[{"name": "f", "arguments": {"n": 5}}]"#;
    assert!(model.say(&output, call).is_some());
    assert_eq!(model.say(&output, &call.replace('5', "[]")), None);
}

#[test]
fn answers_are_sorted_as_models_write_them() {
    for (family, text, expected) in [
        (
            TAGGED,
            "\n<think>\nHm é\n</think>\n\nYes <b> ",
            "Hm é|Yes <b> |",
        ),
        (TAGGED, "<think>cut </th", "cut </th||"),
        (TAGGED, " No <think>x</think>", "| No <think>x</think>|"),
        (
            TAGGED,
            "So:\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"}\\\"<\"}}\n</tool_call>\n<tool_call>{\"arguments\": {\"b\": 1}, \"name\": \"g\"}</tool_call>",
            r#"|So:|f{"a": "}\"<"}g{"b":1}"#,
        ),
        (
            TAGGED,
            r#"<tool_call>{"name": "f", "arguments": {}</tool_call> Done"#,
            "|Done|f{}",
        ),
        (
            TAGGED,
            r#"a <tool_call>{"name": "h"}</tool_call>"#,
            r#"|a <tool_call>{"name": "h"}</tool_call>|"#,
        ),
        (
            TAGGED,
            r#"<tool_call>{"name": "f"#,
            r#"|<tool_call>{"name": "f|"#,
        ),
        (
            BARE,
            r#"{"type": "function", "name": "f", "parameters": {"a": {}}}; {"name": "g"}"#,
            r#"||f{"a": {}}g{}"#,
        ),
        (
            LISTED,
            r#" [{"name": "f", "arguments": {}, "id": "x"}]"#,
            "||f{}",
        ),
        (BARE, r#"[{"name": "Ann"}, 2]"#, r#"|[{"name": "Ann"}, 2]|"#),
        (BARE, r#"Use {"name": "f"}"#, r#"|Use {"name": "f"}|"#),
        (
            NAMED,
            "f{} [TOOL_CALLS]h[ARGS]{}",
            "|f{} [TOOL_CALLS]h[ARGS]{}|",
        ),
        (
            GRANITE,
            "<think>Hm</think><response>Yes</response>",
            "Hm|Yes|",
        ),
        (
            "Here is my response:",
            "Here is my thought process:\nHm\nHere is my response:\nYes",
            "Hm|Yes|",
        ),
        (
            GRANITE,
            r#"<tool_call>[{"arguments": {"s": "Oslo"}, "name": "f"}]"#,
            r#"||f{"s":"Oslo"}"#,
        ),
        (PHI, r#"[{"name": "g", "arguments": {}}]"#, "||g{}"),
        (
            XML,
            "So.\n\n<tool_call><function=f><parameter=s>\n\n \"<b>\"\n\n</parameter><parameter=b>True</parameter><parameter=n>\nfive\n</parameter><parameter=o>\nnullify\n</parameter><parameter=a>\n007\n</parameter></tool_call>",
            r#"|So.|f{"s":"\n \"<b>\"\n","b":true,"n":"five","o":"nullify","a":"007"}"#,
        ),
        (
            XML,
            "<think>Use <tool_call> now.\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
            "Use <tool_call> now.||g{}",
        ),
        (
            XML,
            "<tool_call>\n<function=h>\n</function>",
            "|<tool_call>\n<function=h>\n</function>|",
        ),
        (
            GEMMA,
            r#"So.<|tool_call>call:f{s:12, "n": <|"|>5<|"|>,<|"|>x:y<|"|>:word,a:[[1<tool_call|>"#,
            r#"|So.|f{"s":"12","n":5,"x:y":"word","a":[[1]]}"#,
        ),
        (GEMMA, "<|channel>thought\n<channel|>Yes", "|Yes|"),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>final<|message|>Yes<|end|><|start|>user",
            "Hm|Wait.\nYes|",
        ),
        (
            HARMONY,
            "<|channel|>analysis to=python<|message|>1+1<|end|><|start|>assist",
            "1+1||",
        ),
        (HARMONY, "No header", "|No header|"),
    ] {
        assert_eq!(sorted(family, &tools(false), text), expected);
    }
}

#[test]
fn a_string_is_streamed_before_it_ends() {
    for (family, text) in [
        (XML, "<tool_call><function=f><parameter=s>\nA long"),
        (GEMMA, r#"<|tool_call>call:f{s:<|"|>A long"#),
    ] {
        let (delta, has_called) = parse(family, &tools(false), &[text]);
        assert_eq!(delta.calls[0].arguments, r#"{"s":"A long"#);
        assert!(!has_called);
    }
}

/// With work by the square of the length, this would take many minutes.
#[test]
fn long_runs_are_not_read_again_and_again() {
    for (family, start, _) in PROPER {
        for (cut, run) in [(0, " "), (0, "<tool_call>"), (start.len() / 2, " ")] {
            let mut pieces = vec![run; 200_000];
            pieces[0] = &start[..cut];
            let whole = parse(family, &tools(false), &[pieces.concat()]);
            assert!(parse(family, &tools(false), &pieces) == whole);
        }
    }
}

/// One required argument `a`, in a syntax that is not JSON.
fn with_value(family: &str, value: &str) -> String {
    match family {
        XML => format!(
            "<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"
        ),
        _ => format!("<|tool_call>call:f{{a:{value}}}<tool_call|>").replace('\'', r#"<|"|>"#),
    }
}

fn requiring(schema: Value, strict: bool) -> OutputFormat {
    let node = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}, "additionalProperties": false});
    let parameters = json!({"properties": {"a": schema}, "required": ["a"], "additionalProperties": false, "$defs": {"node": node}});
    OutputFormat {
        must_call: true,
        ..offering(parameters, strict)
    }
}

#[test]
fn a_strict_schema_is_enforced_in_the_familys_own_syntax() {
    let string = |keyword: &str, value: Value| json!({"type": "string", keyword: value});
    let format = |name: &str| string("format", name.into());
    let pair = json!({"type": "array", "prefixItems": [{"const": 1}], "items": {"type": "null"}, "minItems": 2, "maxItems": 3});
    let map = json!({"type": "object", "properties": {"k k": {"const": 1}}, "required": ["k k"], "additionalProperties": {"type": "boolean"}});
    let either = json!({"type": ["string", "integer"], "minimum": 5});
    for (family, schema, right, wrong) in [
        (XML, string("enum", json!(["a", "ab"])), "ab", "abc"),
        (XML, string("maxLength", 3.into()), "é\né", "abcd"),
        (XML, string("minLength", 30.into()), &*"a".repeat(30), "a"),
        (XML, string("pattern", "^a+$".into()), "aa", "aab"),
        (XML, string("pattern", "a/[^c]".into()), "xa/bx", "a/c"),
        (XML, json!({"type": "string"}), "</p>", "</parameter>"),
        (
            XML,
            string("maxLength", 99_999.into()),
            "<</parameter",
            "<</parameter>",
        ),
        (XML, json!({"enum": ["a", null]}), "null", "b"),
        (XML, either.clone(), "\"3\"", "3"),
        (
            XML,
            json!({"$ref": "#/$defs/node"}),
            r#"{"next": {}}"#,
            "[]",
        ),
        (XML, format("date-time"), "2024-02-29T23:59:59Z", "2024"),
        (XML, format("date"), "2024-12-31", "2024-04-31"),
        (XML, format("duration"), "P1DT2H", "PT"),
        (XML, format("email"), "a.b@c.de", "a@"),
        (XML, format("ipv4"), "10.0.0.255", "10.0.0.256"),
        (XML, format("ipv6"), "fe80::1", "1::2::3"),
        (XML, format("uri"), "https://a.b/c?d#e", "a b"),
        (GEMMA, string("enum", json!(["a", "ab"])), "'a'", "'b'"),
        (GEMMA, string("pattern", "^[0-9]".into()), "'1a'", "'a1'"),
        (GEMMA, either.clone(), "'3'", "3"),
        (GEMMA, either, "7", "null"),
        (GEMMA, pair.clone(), "[1,null]", "[1]"),
        (GEMMA, pair, "[1,null,null]", "[1,null,null,null]"),
        (GEMMA, map.clone(), "{x:true,'k k':1}", "{x:true}"),
        (GEMMA, map, "{'k k':1,é:false}", "{'k k':1,k k:true}"),
        (
            GEMMA,
            json!({"$ref": "#/$defs/node"}),
            "{next:{next:{}}}",
            "{next:{a:1}}",
        ),
    ] {
        let (model, output) = (Model::new(family), requiring(schema, true));
        let allows = |value| model.say(&output, &with_value(family, value)).is_some();
        assert!(allows(right) && !allows(wrong), "{right} and {wrong}");
    }
}

#[test]
fn what_a_syntax_cannot_enforce_is_refused_only_if_it_is_strict() {
    let model = Model::new(GEMMA);
    for (schema, value, cause) in [
        (json!({"minProperties": 1}), "{}", "minProperties"),
        (
            json!({"allOf": [{"minimum": 1}, {"minimum": 2}]}),
            "3",
            "combine",
        ),
        (json!({"oneOf": [{"const": 1}, {}]}), "1", "anyOf"),
        (json!({"minLength": 5, "maxLength": 2}), "'a'", "maxLength"),
        (json!({"$ref": "#/properties/a"}), "1", "in f"),
    ] {
        let strict = requiring(schema.clone(), true);
        let refused = model.compiler.compile(&strict, Reasoning::Never).err();
        let message = refused.unwrap().to_string();
        assert!(message.contains(cause), "{message}");
        let said = model.say(&requiring(schema, false), &with_value(GEMMA, value));
        assert!(said.is_some(), "{cause}");
    }
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        cases,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(seeded(20_000))]

    #[test]
    fn where_the_tokens_break_changes_nothing(
        (family, proper, _) in prop::sample::select(&PROPER[..]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..12_usize, prop::sample::select(
            SPECIAL.split(' ').chain([
                "", "{", "}", "[", "]", "\"", "\\", " ", "\n", "é", "<", ",", ":", r#"{"name": "g"}"#, "</parameter>", "<response>", "</response>",
            ]).collect::<Vec<_>>()
        )), 0..5),
        (kept, size) in (1..400_usize, 1..9_usize),
    ) {
        let mut text = letters(proper);
        for (at, removed, added) in edits {
            let at = at.index(text.len() + 1);
            text.splice(at..text.len().min(at + removed), letters(added));
        }
        text.truncate(kept);
        let pieces: Vec<_> = text.chunks(size).map(<[_]>::concat).collect();
        let whole = parse(family, &tools(false), &[text.concat()]);
        prop_assert_eq!(&parse(family, &tools(false), &pieces), &whole);
        // brim writes these arguments itself, so they are JSON whatever the model wrote.
        for call in whole.0.calls.iter().filter(|_| whole.1 && [XML, GEMMA].contains(&family)) {
            prop_assert!(call.arguments.parse::<Value>().is_ok(), "{}", call.arguments);
        }
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn random_tokens_under_the_grammar_make_a_valid_call(
        family in prop::sample::select(&FAMILIES[..]),
        picks in prop::collection::vec(any::<prop::sample::Index>(), 1000).no_shrink(),
    ) {
        let item = json!({"type": "object", "properties": {"k": {"enum": [1, "1"]}}, "required": ["k"], "additionalProperties": false});
        let properties = json!({"s": {"type": "string", "maxLength": 3}, "l": {"type": "array", "items": item, "maxItems": 2}});
        let mut output = offering(json!({"properties": properties, "required": ["s", "l"], "additionalProperties": false}), true);
        output.tools.truncate(1);
        (output.must_call, output.at_most_one_call) = (true, true);
        let mut picks = picks.iter();
        // It gives up on an answer that is lost in its reasoning.
        let said = Model::new(family).write(&output, |allowed| Some(*picks.next()?.get(&allowed)));
        prop_assume!(said.is_some());
        let (delta, has_called) = parse(family, &output, &[said.unwrap()]);
        prop_assert!(has_called && delta.content.is_empty() && delta.calls.len() == 1);
        let arguments: Value = delta.calls[0].arguments.parse().unwrap();
        let items = arguments["l"].as_array().unwrap();
        prop_assert!(arguments["s"].as_str().unwrap().chars().count() <= 3 && items.len() <= 2);
        let valid = [json!({"k": 1}), json!({"k": "1"})];
        prop_assert!(items.iter().all(|item| valid.contains(item)));
    }
}
