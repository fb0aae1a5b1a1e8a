//! Reads a job's input, with one line in memory at a time.

mod envelope;
mod order;
mod split;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::ControlFlow;

use encoding_rs_io::DecodeReaderBytes;
use sha2::{Digest, Sha256};

use crate::options::{MAX_LINE_BYTES, MAX_LINES};
use envelope::Envelope;

/// How many lines [`commonest_url`] looks at.
const SAMPLE: usize = 1000;

/// Where a line is in its file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Line {
    /// As an editor counts it, with blank lines.
    pub number: u64,
    pub start: u64,
    pub bytes: u64,
    /// The number of an earlier line with the same `custom_id`.
    pub repeats: Option<u64>,
}

pub struct Content {
    pub custom_id: Option<String>,
    /// Or what is wrong with the line.
    pub body: Result<Vec<u8>, String>,
}

impl Line {
    pub fn read(&self, mut file: &File, endpoint: &str) -> io::Result<Content> {
        // A repeated id is left out, so that no id has two results.
        let nameless = |problem| Content {
            custom_id: None,
            body: Err(problem),
        };
        if self.bytes > MAX_LINE_BYTES as u64 {
            let most = MAX_LINE_BYTES >> 20;
            return Ok(nameless(format!("it is over the limit of {most} MiB")));
        }
        let mut text = vec![0; self.bytes as usize];
        file.seek(SeekFrom::Start(self.start))?;
        file.read_exact(&mut text)?;
        let envelope = Envelope::read(&text);
        Ok(match (self.repeats, &envelope.custom_id) {
            (Some(first), Some(id)) => {
                nameless(format!("line {first} has the custom_id {id:?} too"))
            }
            _ => Content {
                body: (envelope.body_for(endpoint)).map(|body| body.as_bytes().to_vec()),
                custom_id: envelope.custom_id,
            },
        })
    }
}

/// The lines that are not blank, in the order in which to send them. It stops at one more than a job may have.
pub fn scan(file: impl BufRead) -> io::Result<Vec<Line>> {
    let (mut lines, mut first_with_id) = (Vec::new(), HashMap::new());
    split::lines(file, |mut line, text| {
        let envelope = Envelope::read(text);
        if let Some(id) = &envelope.custom_id {
            let hash: [u8; 32] = Sha256::digest(id).into();
            let first = *first_with_id.entry(hash).or_insert(line.number);
            line.repeats = (first != line.number).then_some(first);
        }
        lines.push((envelope.body.map(order::key).unwrap_or_default(), line));
        match lines.len() > MAX_LINES {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    })?;
    lines.sort_unstable_by(|(a, one), (b, other)| (a, one.number).cmp(&(b, other.number)));
    Ok(lines.iter().map(|(_, line)| *line).collect())
}

/// Windows PowerShell writes UTF-16, with a byte-order mark.
pub fn is_utf16(file: &mut impl BufRead) -> io::Result<bool> {
    let start = file.fill_buf()?;
    Ok(matches!(start, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]))
}

pub fn as_utf8(file: impl Read) -> impl BufRead {
    BufReader::new(DecodeReaderBytes::new(file))
}

/// The `url` that most of a file's first lines have.
pub fn commonest_url(file: impl Read) -> io::Result<Option<String>> {
    let (mut counts, mut left) = (BTreeMap::<String, usize>::new(), SAMPLE);
    split::lines(as_utf8(file), |_, text| {
        if let Some(url) = Envelope::read(text).url {
            *counts.entry(url).or_default() += 1;
        }
        left -= 1;
        match left {
            0 => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        }
    })?;
    let commonest = counts.into_iter().max_by_key(|(_, count)| *count);
    Ok(commonest.map(|(url, _)| url))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lines_that_begin_alike_are_sent_together_whatever_else_they_hold() {
        let line = |index: usize| {
            let (rules, document) = ("rules ".repeat(50), (index % 7).to_string().repeat(900));
            let prompt = format!("{rules}{document}{index}");
            let body = json!({"seed": index, "model": "m", "prompt": prompt});
            format!(
                "{}\n",
                json!({"custom_id": index.to_string(), "body": body})
            )
        };
        let lines = scan(String::from_iter((0..70).map(line)).as_bytes()).unwrap();
        let mut documents = Vec::from_iter(lines.iter().map(|line| line.number % 7));
        documents.dedup();
        assert_eq!((lines.len(), documents.len()), (70, 7));
    }
}
