//! Reads a caller's grammar, in GBNF or in Lark, and writes it for llguidance.
//!
//! Only plain rules get through. llguidance's own extensions could loop for ever, or hold a schema
//! that was never measured.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::{Captures, Regex};

use crate::budget::Budget;
use crate::pattern::{self, MAX_PATTERN_BYTES, Span};

const MAX_GRAMMAR_BYTES: usize = 64 << 10;
const MAX_RULES: usize = 2000;
/// For each character of a count such as `{1,999}`, whose digits each become many rules.
const COUNT_WORK: usize = 200;

const SHARED: &str = r#"(?<name>[\w-]+) | (?<string>"(?:\\.|[^"\\])*") | (?<mark>[()|])
    | (?<repeat>[*+?]|\{\s*\d*\s*(?:,\s*\d*\s*)?\}) | (?<space>\n|[\ \t\r]+|\#.*) | (?<other>.)"#;
const GBNF: &str = r"(?<head>[\w-]+)\s*::= | (?<class>\[(?:\\.|[^\]\\])*\]) | (?<any>\.)";
const LARK: &str = r#"(?m:^)[\ \t]*[?!]?(?<head>[\w-]+)(?:\.-?\d+)?[\ \t]*: | (?<ignore>%ignore)
    | %import[\ \t]+common[\ \t.(]+(?<import>[\w\ ,]+?)\)?(?:\ *->\ *(?<alias>\w+))?[\ \t\r]*(?m:$)
    | (?<from>"(?:\\.|[^"\\])+")\ *\.\.\ *(?<to>"(?:\\.|[^"\\])+") | (?<folded>"(?:\\.|[^"\\])*")i\b
    | (?<quoted>'(?:\\.|[^'\\])*') | /(?<regex>(?:\\.|[^/\\\n])+)/(?<flags>[imsux]*)
    | (?<bracket>[\[\]]) | ~\ *(?<least>\d+)(?:\ *\.\.\ *(?<most>\d+))? | (?<unused>//.*|->\ *\w+)"#;

/// Finds a GBNF rule, and splits GBNF and Lark into their tokens.
static LEXERS: LazyLock<Result<[Regex; 3], regex::Error>> = LazyLock::new(|| {
    let lexer = |own| Regex::new(&format!("(?x){own} | {SHARED}"));
    Ok([
        Regex::new(r"(?m)^\s*[\w-]+\s*::=")?,
        lexer(GBNF)?,
        lexer(LARK)?,
    ])
});

enum Piece {
    Name(String),
    Literal(String),
    Pattern(String),
    Open,
    Or,
    Close,
    /// As a regular expression writes it.
    Repeat(String),
}

#[derive(Default)]
struct Rule {
    /// Empty for what Lark is to ignore.
    name: String,
    body: Vec<Piece>,
    /// One of Lark's common terminals.
    import: Option<String>,
}

struct Grammar {
    rules: Vec<Rule>,
    numbers: HashMap<String, usize>,
    is_gbnf: bool,
}

/// Gives the right side of a Lark rule.
pub fn as_lark(text: &str, budget: &mut Budget) -> Result<String> {
    ensure!(
        text.len() <= MAX_GRAMMAR_BYTES,
        "it has {} bytes; the limit is {MAX_GRAMMAR_BYTES}",
        text.len()
    );
    let grammar = Grammar::read(text)?;
    let named = grammar
        .numbers
        .get(if grammar.is_gbnf { "root" } else { "start" });
    let first = grammar
        .rules
        .iter()
        .position(|rule| rule.import.is_none() && !rule.name.is_empty());
    let start = named.copied().or(first).context("it has no rules")?;
    let ends = grammar.settle(budget, |rule, ends| {
        grammar.can_end(rule, ends).then_some(())
    })?;
    if let Some((rule, _)) = grammar
        .rules
        .iter()
        .zip(ends)
        .find(|(_, ends)| ends.is_none())
    {
        bail!("the rule {:.100} can never end", rule.name);
    }
    let patterns = grammar.settle(budget, |rule, known| grammar.as_pattern(rule, known))?;
    // With no recursion it is one pattern, whose masks are far quicker.
    if let Some(whole) = patterns[start].as_ref().filter(|_| grammar.is_gbnf)
        && let Ok(whole) = budget.with_half(|half| pattern::check(whole, Span::Whole, half))
    {
        return Ok(pattern::as_lark(&whole));
    }
    let mut lark = format!("%lark {{\nstart: {}\n", grammar.symbol(start));
    for (number, (rule, whole)) in grammar.rules.iter().zip(patterns).enumerate() {
        if grammar.is_terminal(rule) {
            let whole = whole.with_context(|| {
                format!(
                    "the terminal {:.100} is recursive, or over the limit of {MAX_PATTERN_BYTES} bytes",
                    rule.name
                )
            })?;
            pattern::check(&whole, Span::Whole, budget)?;
        }
        grammar.write(number, &mut lark, budget)?;
    }
    Ok(lark + "}")
}

impl Grammar {
    fn read(text: &str) -> Result<Self> {
        let [head, gbnf, lark] = LEXERS.as_ref().map_err(Clone::clone)?;
        let (is_gbnf, mut rules) = (head.is_match(text), Vec::<Rule>::new());
        for token in if is_gbnf { gbnf } else { lark }.captures_iter(text) {
            let part = |name| token.name(name).map(|part| part.as_str());
            if let Some(name) = part("head").or(part("ignore").map(|_| "")) {
                rules.push(Rule {
                    name: name.into(),
                    ..Rule::default()
                });
            } else if let Some(imports) = part("import") {
                rules.extend(imports.split(',').map(str::trim).map(|import| Rule {
                    name: part("alias").unwrap_or(import).into(),
                    // A stand-in, for measuring the terminals that use it.
                    body: vec![Piece::Literal("0".into())],
                    import: Some(import.into()),
                }));
            } else if part("space").or(part("unused")).is_none() {
                let rule = rules.last_mut().filter(|rule| rule.import.is_none());
                let Some((rule, pieces)) = rule.zip(pieces(&token)) else {
                    let (before, rest) = text.split_at(token.get_match().start());
                    let line = before.matches('\n').count() + 1;
                    let rest = rest.lines().next().unwrap_or_default();
                    bail!("line {line} is not plain GBNF or Lark, at {rest:.40}");
                };
                rule.body.extend(pieces);
            }
        }
        ensure!(
            rules.len() <= MAX_RULES,
            "it has {} rules; the limit is {MAX_RULES}",
            rules.len()
        );
        let mut numbers = HashMap::new();
        for (number, rule) in rules
            .iter()
            .enumerate()
            .filter(|(_, rule)| !rule.name.is_empty())
        {
            let is_new = numbers.insert(rule.name.clone(), number).is_none();
            ensure!(is_new, "it has the rule {:.100} twice", rule.name);
        }
        for piece in rules.iter().flat_map(|rule| &rule.body) {
            if let Piece::Name(name) = piece {
                ensure!(numbers.contains_key(name), "it has no rule {name:.100}");
            }
        }
        Ok(Self {
            rules,
            numbers,
            is_gbnf,
        })
    }

    /// Finds a fact about each rule from those of the rules that it names, until no more follow.
    fn settle<T>(
        &self,
        budget: &mut Budget,
        find: impl Fn(&Rule, &[Option<T>]) -> Option<T>,
    ) -> Result<Vec<Option<T>>> {
        let mut known: Vec<_> = self.rules.iter().map(|_| None).collect();
        loop {
            let (mut has_grown, mut pieces) = (false, 0);
            for (number, rule) in self.rules.iter().enumerate().rev() {
                if known[number].is_none() {
                    known[number] = find(rule, &known);
                    has_grown |= known[number].is_some();
                    pieces += 10 + rule.body.len();
                }
            }
            budget.spend(pieces / 100)?;
            if !has_grown {
                return Ok(known);
            }
        }
    }

    fn can_end(&self, rule: &Rule, ends: &[Option<()>]) -> bool {
        // Whether an earlier alternative ends, this one so far, and its last item.
        let (mut outer, mut earlier, mut so_far, mut last) = (Vec::new(), false, true, true);
        for piece in &rule.body {
            if let Piece::Repeat(counts) = piece {
                last |= ["*", "?", "{0"].iter().any(|none| counts.starts_with(none));
                continue;
            }
            so_far &= std::mem::replace(&mut last, true);
            match piece {
                Piece::Name(name) => last = ends[self.numbers[name]].is_some(),
                Piece::Or => (earlier, so_far) = (earlier || so_far, true),
                Piece::Open => {
                    outer.push((earlier, so_far));
                    (earlier, so_far) = (false, true);
                }
                Piece::Close => {
                    last = earlier || so_far;
                    (earlier, so_far) = outer.pop().unwrap_or((false, true));
                }
                _ => {}
            }
        }
        earlier || so_far && last
    }

    /// `None` if it is too long, or names a rule that is not known as a pattern.
    fn as_pattern(&self, rule: &Rule, known: &[Option<String>]) -> Option<String> {
        let mut whole = String::new();
        for piece in &rule.body {
            let _ = match piece {
                Piece::Name(name) => write!(whole, "(?:{})", known[self.numbers[name]].as_ref()?),
                Piece::Literal(text) => write!(whole, "(?:{})", regex::escape(text)),
                Piece::Pattern(text) => write!(whole, "(?:{text})"),
                Piece::Open => whole.write_str("(?:"),
                Piece::Or => whole.write_str("|"),
                Piece::Close => whole.write_str(")"),
                Piece::Repeat(counts) => whole.write_str(counts),
            };
            if whole.len() > MAX_PATTERN_BYTES {
                return None;
            }
        }
        Some(whole)
    }

    fn is_terminal(&self, rule: &Rule) -> bool {
        !self.is_gbnf && (rule.import.is_some() || !rule.name.contains(char::is_lowercase))
    }

    fn symbol(&self, number: usize) -> String {
        let is_terminal = self.is_terminal(&self.rules[number]);
        format!("{}{number}", if is_terminal { 'T' } else { 'r' })
    }

    fn write(&self, number: usize, lark: &mut String, budget: &mut Budget) -> Result<()> {
        let (rule, symbol) = (&self.rules[number], self.symbol(number));
        match &rule.import {
            Some(import) => return Ok(writeln!(lark, "%import common.{import} -> {symbol}")?),
            None if rule.name.is_empty() => *lark += "%ignore",
            None => write!(lark, "{symbol}:")?,
        }
        let literal = |text: &str| pattern::as_lark(&regex::escape(text));
        for piece in &rule.body {
            budget.spend(1)?;
            let text = match piece {
                Piece::Name(name) => self.symbol(self.numbers[name]),
                // GBNF has no lexer, and llguidance's would take the longest literal and not go back.
                Piece::Literal(text) if self.is_gbnf => {
                    let each = text.chars().map(|one| literal(&one.to_string()));
                    format!("({})", each.collect::<Vec<_>>().join(" "))
                }
                Piece::Literal(text) => literal(text),
                Piece::Pattern(text) => {
                    pattern::as_lark(&pattern::check(text, Span::Whole, budget)?)
                }
                Piece::Open => "(".into(),
                Piece::Or => "|".into(),
                Piece::Close => ")".into(),
                Piece::Repeat(counts) => {
                    budget.spend(COUNT_WORK * (counts.len() - 1))?;
                    counts.clone()
                }
            };
            write!(lark, " {text}")?;
        }
        Ok(writeln!(lark)?)
    }
}

/// `None` for a token that has no place in a rule.
fn pieces(token: &Captures) -> Option<Vec<Piece>> {
    let part = |name| token.name(name).map(|part| part.as_str());
    let text = |name| {
        Some(
            characters(part(name)?)?
                .into_iter()
                .map(|(one, _)| one)
                .collect::<String>(),
        )
    };
    let piece = if let Some(name) = part("name") {
        Piece::Name(name.into())
    } else if part("string").or(part("quoted")).is_some() {
        Piece::Literal(text("string").or(text("quoted"))?)
    } else if let Some(literal) = text("folded") {
        Piece::Pattern(format!("(?i){}", regex::escape(&literal)))
    } else if let Some((from, to)) = text("from").zip(text("to")) {
        Piece::Pattern(format!("[{}-{}]", regex::escape(&from), regex::escape(&to)))
    } else if let Some((pattern, flags)) = part("regex").zip(part("flags")) {
        Piece::Pattern(format!("(?u{}){pattern}", flags.replace('u', "")))
    } else if let Some(class) = part("class") {
        Piece::Pattern(as_class(&characters(class)?))
    } else if let Some(least) = part("least") {
        Piece::Repeat(format!("{{{least},{}}}", part("most").unwrap_or(least)))
    } else if let Some(counts) = part("repeat") {
        Piece::Repeat(counts.replace(char::is_whitespace, "").replace("{,", "{0,"))
    } else {
        match part("mark").or(part("bracket")).or(part("any"))? {
            "(" | "[" => Piece::Open,
            "|" => Piece::Or,
            ")" => Piece::Close,
            "]" => return Some(vec![Piece::Close, Piece::Repeat("?".into())]),
            _ => Piece::Pattern("(?s:.)".into()),
        }
    };
    Some(vec![piece])
}

/// What is between its quotes or brackets, and whether each character was escaped.
fn characters(quoted: &str) -> Option<Vec<(char, bool)>> {
    let (mut rest, mut all) = (quoted[1..quoted.len() - 1].chars(), Vec::new());
    while let Some(first) = rest.next() {
        let escaped = if first == '\\' { rest.next() } else { None };
        let mut hex = |digits| {
            let digits: String = rest.by_ref().take(digits).collect();
            char::from_u32(u32::from_str_radix(&digits, 16).ok()?)
        };
        let one = match escaped {
            None => first,
            Some('x') => hex(2)?,
            Some('u') => hex(4)?,
            Some('U') => hex(8)?,
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('b') => '\u{8}',
            Some('f') => '\u{c}',
            Some(other) if other.is_alphanumeric() => return None,
            Some(other) => other,
        };
        all.push((one, escaped.is_some()));
    }
    Some(all)
}

fn as_class(characters: &[(char, bool)]) -> String {
    let spell = |(place, &(one, is_escaped)): (usize, &(char, bool))| match one {
        '^' if place == 0 && !is_escaped => "^".into(),
        '-' if !is_escaped => "-".into(),
        _ if one.is_ascii_alphanumeric() => one.to_string(),
        _ => format!(r"\x{{{:x}}}", u32::from(one)),
    };
    format!(
        "[{}]",
        characters.iter().enumerate().map(spell).collect::<String>()
    )
}
