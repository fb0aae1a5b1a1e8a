//! The texts that fit a string's schema, where a string has no escapes and a tag ends it.

use anyhow::{Result, ensure};

use super::alternatives::Alternative;
use super::literal;
use crate::pattern;
use crate::schema::Level;

const ANY: &str = "/(?s:.*)/";
const DATE: &str =
    "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
const TIME: &str =
    r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const LABEL: &str = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const HEX: &str = "[0-9a-fA-F]";

/// A lexeme's expression. No text in it holds `end`.
pub fn texts(schema: &Alternative, end: &str, level: Level) -> Result<String> {
    let mut all = vec![match schema.values() {
        None => any_without(end),
        Some(values) => {
            let texts = values.iter().filter_map(|value| value.as_str());
            let each: Vec<_> = (texts.filter(|text| !text.contains(end)).map(literal)).collect();
            ensure!(!each.is_empty(), "a string can't hold {end}");
            format!("({})", each.join(" | "))
        }
    }];
    let (least, most) = (schema.count("minLength"), schema.count("maxLength"));
    if least.or(most).is_some() {
        ensure!(
            most.is_none() || least <= most,
            "minLength is over maxLength"
        );
        let most = most.map(|most| most.to_string()).unwrap_or_default();
        all.push(format!("/(?s:.{{{},{most}}})/", least.unwrap_or(0)));
    }
    if let Some(pattern) = schema.get("pattern").and_then(|value| value.as_str()) {
        // What may be an anchor is taken for one. That can only allow fewer texts.
        let unless = |anchors: [&str; 2]| {
            let outside_classes = pattern.replace("[^", "");
            let is_anchored = anchors.iter().any(|one| outside_classes.contains(one));
            if is_anchored { "" } else { ANY }
        };
        let (before, after) = (unless(["^", r"\A"]), unless(["$", r"\z"]));
        all.push(format!("({before} {} {after})", pattern::as_lark(pattern)));
    }
    if let Some(name) = schema.get("format").and_then(|value| value.as_str()) {
        let known = format(name);
        ensure!(
            known.is_some() || level != Level::Strict,
            "the format {name} is unknown"
        );
        all.extend(known.as_deref().map(pattern::as_lark));
    }
    Ok(format!("({})", all.join(" & ")))
}

/// Any text without `tag`, whose only `<` is its first character. As a complement this would be
/// shorter, but beside a `maxLength` the lexer would search every length to rule the tag out.
pub fn any_without(tag: &str) -> String {
    // What may follow a `<`, built from the tag's end: a part of the tag, and then something else.
    let rest = tag.bytes().skip(1).rev().fold(String::new(), |rest, byte| {
        let other = format!(r"[^<\x{byte:02x}][^<]*");
        match rest.is_empty() {
            true => format!("({other})?"),
            false => format!(r"({other}|\x{byte:02x}{rest})?"),
        }
    });
    format!("/[^<]*(<{rest})*/")
}

/// llguidance keeps its own patterns for JSON strings. These leave out some rare spellings.
fn format(name: &str) -> Option<String> {
    let host = format!(r"{LABEL}(\.{LABEL})*");
    Some(match name {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => {
            let date = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)";
            let time = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)";
            format!("P({date}({time})?|{time}|[0-9]+W)")
        }
        "email" => format!(r"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{host}"),
        "hostname" => host,
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => {
            let group = format!("{HEX}{{1,4}}");
            let up_to = |most| match most {
                0 => String::new(),
                _ => format!("({group}(:{group}){{0,{}}})?", most - 1),
            };
            let short = (0..8).map(|left| format!("|{}::{}", up_to(left), up_to(7 - left)));
            format!("{group}(:{group}){{7}}{}", short.collect::<String>())
        }
        "uri" => {
            let part = format!("([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{HEX}{{2}})*");
            format!("[a-zA-Z][a-zA-Z0-9+.-]*:{part}(#{part})?")
        }
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        _ => return None,
    })
}
