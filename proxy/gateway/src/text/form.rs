//! The form that an answer must take, and its grammar.

use std::fmt::Write;

use brim_step::TokenId;
use serde_json::{Map, Value, json};

use super::chat::{CALL, CallFormat, THINK, Thinking, bytes};

pub type Schema = Map<String, Value>;

#[derive(Clone, Default)]
pub struct Form {
    /// For an answer that is no call.
    pub schema: Option<Schema>,
    /// Those that may be called.
    pub tools: Vec<Tool>,
    pub must_call: bool,
    pub at_most_one_call: bool,
}

#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub parameters: Schema,
    pub strict: bool,
}

impl Form {
    pub fn is_enforced(&self) -> bool {
        self.schema.is_some() || self.must_call || self.tools.iter().any(|tool| tool.strict)
    }

    pub fn bytes(&self) -> usize {
        let schemas = self
            .tools
            .iter()
            .map(|tool| &tool.parameters)
            .chain(&self.schema);
        schemas.flat_map(Map::values).map(bytes).sum()
    }

    /// In llguidance's dialect of Lark.
    pub fn grammar(
        &self,
        thinking: Thinking,
        format: CallFormat,
        marker: Option<TokenId>,
    ) -> String {
        let marker = marker
            .map(|token| format!("<[{token}]>?"))
            .unwrap_or_default();
        let ([think, thought], [open, close]) = (THINK, CALL);
        let (key, calls) = match format {
            CallFormat::Tagged if self.at_most_one_call => {
                ("arguments", format!(r#""{open}" tagged"#))
            }
            CallFormat::Tagged => (
                "arguments",
                format!(r#""{open}" tagged ("\n{open}" tagged)*"#),
            ),
            CallFormat::Bare => ("parameters", format!("{marker} call")),
            CallFormat::Listed => {
                let more = if self.at_most_one_call {
                    ""
                } else {
                    r#"(", " call)*"#
                };
                ("arguments", format!(r#"{marker} " "? "[" call {more} "]""#))
            }
        };
        let opening = match thinking {
            Thinking::Never => String::new(),
            Thinking::Maybe => format!(r#"("{think}" thought GAP?)?"#),
            Thinking::Begun => "thought GAP?".into(),
        };
        let start = match (&self.schema, format) {
            _ if self.must_call => format!("{opening} {calls}"),
            (Some(_), _) if self.tools.is_empty() => format!("{opening} answer"),
            (Some(_), _) => format!("{opening} (answer | {calls})"),
            (None, CallFormat::Tagged) => "(until_call tagged)* TEXT".into(),
            (None, _) => format!(r"{opening} (/ ?[^{{\[\s](.|\n)*/ | {calls})"),
        };
        let mut grammar = format!(
            "start: {start}\nTEXT: /(.|\\n)*/\nGAP: /\\n{{1,2}}/\nthought[lazy]: TEXT \"{thought}\"\n"
        );
        if let Some(schema) = &self.schema {
            let _ = writeln!(grammar, "answer: {}", json_rule(schema, true));
        }
        if !self.tools.is_empty() {
            let named = |tool: &Tool| {
                let (name, arguments) = (
                    Value::from(Value::from(&*tool.name).to_string()),
                    json_rule(&tool.parameters, tool.strict),
                );
                format!(r#"{name} /, ?/ "\"{key}\"" /: ?/ {arguments}"#)
            };
            let tools = self.tools.iter().map(named).collect::<Vec<_>>().join(" | ");
            // In the lexemes of JSON, as the lexer can't go back once a call and an answer part ways.
            let _ = writeln!(grammar, r#"call: "{{" "\"name\"" /: ?/ ({tools}) "}}""#);
            let _ = writeln!(
                grammar,
                "tagged: \"\\n\" call \"\\n{close}\"\nuntil_call[lazy]: TEXT \"{open}\""
            );
        }
        grammar
    }
}

/// With no free white space, in which a model can run on for ever. Unless `strict`, keywords that
/// can't be enforced are skipped.
fn json_rule(schema: &Schema, strict: bool) -> String {
    let mut schema = schema.clone();
    let options = json!({"whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?", "lenient": !strict, "coerce_one_of": !strict});
    schema.insert("x-guidance".into(), options);
    format!("%json {}", Value::Object(schema))
}
