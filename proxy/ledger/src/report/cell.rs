//! Writes lines and their values, as JSON or for a spreadsheet.

use std::io::Write;

use anyhow::Result;
use brim_display::inert;
use rayon::prelude::*;
use serde::{Serialize, Serializer};

const LINES_A_PART: usize = 512;

#[derive(Clone, Copy, PartialEq)]
pub enum Cell<'a> {
    Empty,
    /// A user's.
    Text(&'a str),
    /// One of brim's own, which needs no check.
    Word(&'a str),
    Number(f64),
    /// A number that keeps its decimal point, since some tools take a column's type from its values.
    Decimal(f64),
    Count(i64),
    /// An object. It starts with a brace, and a spreadsheet must get it as it is.
    Json(&'a str),
}

impl<'a> Cell<'a> {
    pub fn text_if_any(text: &'a str) -> Self {
        if text.is_empty() {
            Self::Empty
        } else {
            Self::Text(text)
        }
    }

    /// A whole amount has no decimal point.
    pub fn amount(amount: f64) -> Self {
        match amount.abs() < 2f64.powi(53) && (amount as i64) as f64 == amount {
            true => Self::Count(amount as i64),
            false => Self::Number(amount),
        }
    }
}

impl Serialize for Cell<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Empty => serializer.serialize_none(),
            Self::Text(text) | Self::Word(text) | Self::Json(text) => {
                serializer.serialize_str(text)
            }
            Self::Number(number) | Self::Decimal(number) => serializer.serialize_f64(number),
            Self::Count(count) => serializer.serialize_i64(count),
        }
    }
}

/// Has `format` turn the lines into bytes on all cores, a few thousand at a time, and writes those in order.
/// It is told whether its lines are the first.
pub fn write_lines<T: Sync>(
    lines: &[T],
    to: &mut dyn Write,
    format: impl Fn(&[T], bool) -> Result<Vec<u8>> + Sync,
) -> Result<()> {
    for (round, lines) in lines.chunks(16 * LINES_A_PART).enumerate() {
        let parts = lines.par_chunks(LINES_A_PART).enumerate();
        let parts = parts.map(|(part, lines)| format(lines, round + part == 0));
        for bytes in parts.collect::<Result<Vec<_>>>()? {
            to.write_all(&bytes)?;
        }
    }
    Ok(to.flush()?)
}

/// Rows of CSV.
pub struct Sheet {
    writer: csv::Writer<Vec<u8>>,
    record: csv::ByteRecord,
    digits: Vec<u8>,
    /// Whether the next row's names are written before it.
    wants_header: bool,
}

impl Sheet {
    pub fn new(wants_header: bool) -> Self {
        Self {
            writer: csv::Writer::from_writer(Vec::with_capacity(LINES_A_PART << 11)),
            record: csv::ByteRecord::new(),
            digits: Vec::new(),
            wants_header,
        }
    }

    pub fn write(&mut self, row: &[(&str, Cell)]) -> Result<()> {
        if std::mem::take(&mut self.wants_header) {
            (self.writer).write_record(row.iter().map(|(name, _)| inert(name).into_owned()))?;
        }
        self.record.clear();
        let mut last = None;
        for &(_, cell) in row {
            match cell {
                Cell::Empty => self.record.push_field(b""),
                Cell::Text(text) => self.record.push_field(inert(text).as_bytes()),
                Cell::Word(word) => self.record.push_field(word.as_bytes()),
                Cell::Json(json) => self
                    .record
                    .push_field(json.replace(';', "\\u003b").as_bytes()),
                Cell::Number(number) | Cell::Decimal(number) => {
                    // FOCUS has the same amount four times running.
                    if last.replace(cell) != Some(cell) {
                        self.digits.clear();
                        // With no exponent, which not every tool reads.
                        write!(self.digits, "{number}")?;
                        if matches!(cell, Cell::Decimal(_)) && number.fract() == 0.0 {
                            self.digits.extend(b".0");
                        }
                    }
                    self.record.push_field(&self.digits);
                }
                Cell::Count(count) => self.record.push_field(count.to_string().as_bytes()),
            }
        }
        Ok(self.writer.write_byte_record(&self.record)?)
    }

    pub fn into_bytes(self) -> Result<Vec<u8>> {
        Ok(self.writer.into_inner()?)
    }
}
