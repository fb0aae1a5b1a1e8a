//! An object's members in any order. In a fixed one, a model that passes over an optional member
//! could never give it.

use std::fmt::Write;

use anyhow::Result;

/// A rule's parameter has one bit for each.
pub const MAX_MEMBERS: usize = 63;

/// Each text is an expression of the grammar.
pub struct Members<'a> {
    /// Each may come once. Required ones are first.
    pub listed: Vec<String>,
    pub required: usize,
    /// It may come any number of times.
    pub other: Option<String>,
    pub separator: &'a str,
    pub close: &'a str,
}

impl Members<'_> {
    /// Adds rules to `text`, and gives what follows the object's opening.
    pub fn write(&self, name: &str, text: &mut String) -> Result<String> {
        let (separator, close, count) = (self.separator, self.close, self.listed.len());
        match (&self.other, count) {
            (None, 0) => return Ok(close.into()),
            (Some(other), 0) => return Ok(format!("({other} ({separator} {other})*)? {close}")),
            _ => {}
        }
        // The parameter has a bit set for each member that was given.
        let (next, after) = (format!("next{name}"), format!("after{name}"));
        let once = |(bit, one)| format!("{one} {after}::set_bit({bit}) %if bit_clear({bit})");
        let mut each: Vec<_> = self.listed.iter().enumerate().map(once).collect();
        each.extend(self.other.iter().map(|one| format!("{one} {after}::_")));
        let (if_whole, or_none) = match self.required {
            0 => (String::new(), format!("| {close}")),
            required => (format!("%if is_ones([0:{required}])"), String::new()),
        };
        let if_more = match self.other {
            None => format!("%if not(is_ones([0:{count}]))"),
            Some(_) => String::new(),
        };
        writeln!(text, "{next}::_ : {}", each.join("\n | "))?;
        writeln!(
            text,
            "{after}::_ : {close} {if_whole} | {separator} {next}::_ {if_more}"
        )?;
        Ok(format!("({next}::0x0 {or_none})"))
    }
}
