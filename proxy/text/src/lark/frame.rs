//! The rules around `answer` and each tool's `arguments`: reasoning, and the markup of calls.
//!
//! The lexer takes the longest match and can't backtrack, so texts that start alike are cut into
//! the same lexemes.

use brim_backend::{OutputFormat, TokenId};

use super::{literal, quoted};
use crate::markup::{Markup, Reasoning, ReasoningTags, Syntax, gemma, harmony, mistral, xml};

/// How the model frames its answer.
#[derive(Clone, Copy)]
pub struct Framing {
    pub reasoning: Reasoning,
    pub markup: Markup,
    /// The hidden token that may come before a tool call.
    pub marker: Option<TokenId>,
}

pub fn rules(output: &OutputFormat, framing: Framing) -> String {
    let syntax = framing.markup.calls.syntax;
    let start = match syntax {
        Syntax::Harmony => messages(output, framing.reasoning),
        _ => inline(output, framing),
    };
    let tools = output.tools.iter().enumerate();
    let each: Vec<_> = (tools.map(|(number, tool)| named(syntax, &tool.name, number))).collect();
    let each = each.join(" | ");
    let call = match syntax {
        Syntax::Json(_) => format!(r#""{{" "\"name\"" /: ?/ ({each}) "}}""#),
        _ => each,
    };
    format!("{start}\nTEXT: /(.|\\n)*/\ncall: {call}\n")
}

/// A tool's name and its arguments.
fn named(syntax: Syntax, name: &str, number: usize) -> String {
    let head = match syntax {
        Syntax::Json(key) => format!("{} /, ?/ {} /: ?/", quoted(name), quoted(key)),
        Syntax::Named => {
            let (name, id, arguments) = (literal(name), mistral::CALL_ID, mistral::ARGUMENTS);
            format!(r#"{name} ("{id}" /[a-zA-Z0-9]{{9}}/)? "{arguments}""#)
        }
        Syntax::Xml => literal(&format!("{}{name}>\n", xml::FUNCTION[0])),
        Syntax::Gemma => literal(&format!("{}{name}", gemma::NAME)),
        Syntax::Harmony => {
            let to = literal(&format!(" {}{name}", harmony::RECIPIENT));
            let channel = format!(r#""{}" "commentary""#, harmony::CHANNEL);
            format!("({channel} {to} | {to} {channel}) json_body")
        }
    };
    format!("{head} arguments{number}")
}

fn inline(output: &OutputFormat, framing: Framing) -> String {
    let format = framing.markup.calls;
    let tags = framing.markup.reasoning.unwrap_or(ReasoningTags::THINK);
    let (think, thought) = (literal(tags.open), literal(tags.close));
    let opening = match framing.reasoning {
        Reasoning::Never => String::new(),
        Reasoning::Maybe => format!("({think} thought GAP?)?"),
        Reasoning::Begun => "thought GAP?".into(),
    };
    let more = |rule: &str| match output.at_most_one_call {
        true => String::new(),
        false => format!("({rule})*"),
    };
    // A tag, with the gap before it.
    let spaced = |tag: Option<&str>| match tag {
        Some(tag) => literal(&format!("{}{tag}", format.gap)),
        None => String::new(),
    };
    let close = spaced(format.close);
    let opened = match (format.is_list, format.gap) {
        (true, _) if close.is_empty() => format!(r#"" "? "[" call {} "]""#, more(r#"", " call"#)),
        (true, _) => format!(r#"" "? "[" call {} "]" {close}?"#, more(r#"", " call"#)),
        (false, "") => format!("call {close}"),
        (false, gap) => format!("{} call {close}", literal(gap)),
    };
    let open: Vec<_> = format.open.iter().map(|tag| literal(tag)).collect();
    let open = (!open.is_empty()).then(|| format!("({})", open.join(" | ")));
    let calls = match (&open, framing.marker) {
        (Some(open), _) if format.may_be_bare => format!("{open}? opened"),
        (Some(open), _) => {
            let next = spaced(format.open.first().copied());
            format!("{open} opened {}", more(&format!("{next} opened")))
        }
        (None, Some(marker)) => format!("<[{marker}]>? opened"),
        (None, None) => "opened".into(),
    };
    // Content that doesn't start like a bare call, or like reasoning.
    let mut prose = r"/ ?[^{\[\s](.|\n)*/".to_owned();
    if framing.reasoning == Reasoning::Maybe {
        prose += &format!(r#" & ~(" "? {think} TEXT)"#);
    }
    let start = match (&output.constraint, &open) {
        _ if output.must_call => format!("{opening} {calls}"),
        (Some(_), _) if output.tools.is_empty() => format!("{opening} answer"),
        (Some(_), _) => format!("{opening} (answer | {calls})"),
        (None, None) => format!("{opening} (PROSE | {calls})\nPROSE: {prose}"),
        (None, Some(open)) if format.may_be_bare => format!(
            "{opening} (PROSE | LEAD opened | {calls})\nPROSE: {prose} & ~(TEXT {open} TEXT)\nLEAD: PROSE {open}"
        ),
        (None, Some(open)) => format!("(lead opened)* TEXT\nlead[lazy]: TEXT {open}"),
    };
    format!("start: {start}\nGAP: /\\n{{1,2}}/\nthought[lazy]: TEXT {thought}\nopened: {opened}")
}

fn messages(output: &OutputFormat, reasoning: Reasoning) -> String {
    use harmony::{CHANNEL, CONSTRAIN, END, MESSAGE, START};
    let next = format!(r#""{START}assistant""#);
    let said = |channel| format!(r#""{CHANNEL}" "{channel}" "{MESSAGE}" text_to_end {next}"#);
    let (analysis, commentary) = (said("analysis"), said("commentary"));
    let answer = format!(r#""{CHANNEL}" "final" json_body answer"#);
    let (turn, continued) = match &output.constraint {
        _ if output.must_call => (
            format!("({analysis})? call"),
            format!(r#""{END}" {next} turn"#),
        ),
        Some(_) if output.tools.is_empty() => (format!("({analysis})? {answer}"), "answer".into()),
        Some(_) => (format!("({analysis})? ({answer} | call)"), "answer".into()),
        None => (
            format!(
                r#"({analysis} | {commentary})* ("{CHANNEL}" "final" "{MESSAGE}" TEXT | call)"#
            ),
            format!("TEXT | text_to_end {next} turn"),
        ),
    };
    let start = match reasoning {
        Reasoning::Maybe => format!("{next}? turn"),
        _ => continued,
    };
    format!(
        r#"start: {start}
turn: {turn}
text_to_end[lazy]: TEXT "{END}"
json_body: (" json" | " {CONSTRAIN}json" | "{CONSTRAIN}json")? "{MESSAGE}""#
    )
}
