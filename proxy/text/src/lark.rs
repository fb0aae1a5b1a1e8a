//! Writes an [`OutputFormat`] as a grammar, in llguidance's dialect of Lark.

use std::fmt::Write;

use brim_backend::{OutputFormat, Schema, TokenId, Tool};
use serde_json::{Value, json};

use crate::markup::{CALL, Reasoning, THINK, ToolCallFormat};

/// `marker` is the special token that may come before a tool call.
pub fn grammar(
    output: &OutputFormat,
    reasoning: Reasoning,
    format: ToolCallFormat,
    marker: Option<TokenId>,
) -> String {
    let marker = marker
        .map(|token| format!("<[{token}]>?"))
        .unwrap_or_default();
    let ([think, thought], [open, close]) = (THINK, CALL);
    let (key, calls) = match format {
        ToolCallFormat::Tagged if output.at_most_one_call => {
            ("arguments", format!(r#""{open}" tagged"#))
        }
        ToolCallFormat::Tagged => (
            "arguments",
            format!(r#""{open}" tagged ("\n{open}" tagged)*"#),
        ),
        ToolCallFormat::Bare => ("parameters", format!("{marker} call")),
        ToolCallFormat::Listed => {
            let more = if output.at_most_one_call {
                ""
            } else {
                r#"(", " call)*"#
            };
            ("arguments", format!(r#"{marker} " "? "[" call {more} "]""#))
        }
    };
    let opening = match reasoning {
        Reasoning::Never => String::new(),
        Reasoning::Maybe => format!(r#"("{think}" thought GAP?)?"#),
        Reasoning::Begun => "thought GAP?".into(),
    };
    let start = match (&output.schema, format) {
        _ if output.must_call => format!("{opening} {calls}"),
        (Some(_), _) if output.tools.is_empty() => format!("{opening} answer"),
        (Some(_), _) => format!("{opening} (answer | {calls})"),
        (None, ToolCallFormat::Tagged) => "(until_call tagged)* TEXT".into(),
        (None, _) => format!(r"{opening} (/ ?[^{{\[\s](.|\n)*/ | {calls})"),
    };
    let mut grammar = format!(
        "start: {start}\nTEXT: /(.|\\n)*/\nGAP: /\\n{{1,2}}/\nthought[lazy]: TEXT \"{thought}\"\n"
    );
    if let Some(schema) = &output.schema {
        let _ = writeln!(grammar, "answer: {}", json_rule(schema, true));
    }
    if !output.tools.is_empty() {
        let named = |tool: &Tool| {
            let (name, arguments) = (
                Value::from(Value::from(&*tool.name).to_string()),
                json_rule(&tool.parameters, tool.strict),
            );
            format!(r#"{name} /, ?/ "\"{key}\"" /: ?/ {arguments}"#)
        };
        let tools = output
            .tools
            .iter()
            .map(named)
            .collect::<Vec<_>>()
            .join(" | ");
        // Split into JSON's own lexemes: a call and an answer can start alike, and the lexer can't backtrack.
        let _ = writeln!(grammar, r#"call: "{{" "\"name\"" /: ?/ ({tools}) "}}""#);
        let _ = writeln!(
            grammar,
            "tagged: \"\\n\" call \"\\n{close}\"\nuntil_call[lazy]: TEXT \"{open}\""
        );
    }
    grammar
}

/// Allows no free white space, since a model can write that for ever. Unless `strict`, keywords that
/// can't be enforced are skipped.
fn json_rule(schema: &Schema, strict: bool) -> String {
    let mut schema = schema.clone();
    let options = json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?", "lenient": !strict, "coerce_one_of": !strict});
    schema.insert("x-guidance".into(), options);
    format!("%json {}", Value::Object(schema))
}
