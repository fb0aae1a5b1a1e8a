//! Azure's and BurstGPT's CSV, as published or as a spreadsheet saves them.

use anyhow::{Result, bail, ensure};

use super::{Asked, Entry, dates, numbers};

/// The columns of a request's time, its prompt's tokens and its answer's.
type Layout = [&'static str; 3];
const AZURE: Layout = ["TIMESTAMP", "ContextTokens", "GeneratedTokens"];
const BURST_GPT: Layout = ["Timestamp", "Request tokens", "Response tokens"];
/// Lines that may come before the header.
const MOST_PREAMBLE: usize = 50;

/// A line's number and its cell.
pub type Cell = (u64, String);

pub fn parse(text: &str) -> Result<Vec<Entry>> {
    let (layout, delimiter, [times, prompts, outputs]) = columns(text)?;
    let times = match layout {
        BURST_GPT => numbers::seconds(&times, layout[0], delimiter)?,
        _ => dates::seconds(&times)?,
    };
    let prompts = numbers::counts(&prompts, layout[1])?;
    let outputs = numbers::counts(&outputs, layout[2])?;
    let entry = |(at, (prompt, output))| Entry {
        at,
        output_tokens: Some(output),
        asked: Asked::Tokens(prompt, Vec::new()),
    };
    Ok(times
        .into_iter()
        .zip(prompts.into_iter().zip(outputs))
        .map(entry)
        .collect())
}

fn columns(text: &str) -> Result<(Layout, u8, [Vec<Cell>; 3])> {
    let plain = |name: &str| {
        name.to_lowercase()
            .replace(|c: char| !c.is_alphanumeric(), "")
    };
    let places = |record: &csv::StringRecord| {
        let names = Vec::from_iter(record.iter().map(plain));
        [AZURE, BURST_GPT].into_iter().find_map(|layout| {
            let [a, b, c] = layout
                .map(plain)
                .map(|name| names.iter().position(|own| *own == name));
            Some((layout, [a?, b?, c?]))
        })
    };
    for delimiter in *b",;\t|" {
        let mut reader = csv::ReaderBuilder::new();
        let reader = reader
            .delimiter(delimiter)
            .has_headers(false)
            .flexible(true)
            .trim(csv::Trim::All);
        let mut records = reader.from_reader(text.as_bytes()).into_records();
        let header = records
            .by_ref()
            .take(MOST_PREAMBLE)
            .flatten()
            .find_map(|record| Some((places(&record)?, record.len())));
        let Some(((layout, wanted), width)) = header else {
            continue;
        };

        let mut columns = [const { Vec::new() }; 3];
        // The reader's own count of lines is off by one after a Windows line end or an empty line.
        let (mut line, mut counted) = (1, 0);
        for record in records {
            let record = record?;
            let start = record
                .position()
                .map_or(0, |position| position.byte() as usize);
            let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
            line += text[counted..start].matches('\n').count() as u64;
            counted = start;
            // Files that were joined repeat their header.
            let time = record.get(wanted[0]).unwrap_or_default();
            if record.iter().all(str::is_empty) || plain(time) == "timestamp" {
                continue;
            }
            ensure!(
                record.iter().skip(width).all(str::is_empty),
                "line {line} has more cells than the header; a number or date may hold an unquoted separator"
            );
            for (column, place) in columns.iter_mut().zip(wanted) {
                column.push((line, record.get(place).unwrap_or_default().into()));
            }
        }
        return Ok((layout, delimiter, columns));
    }
    bail!(
        "none of its first {MOST_PREAMBLE} lines is a JSON object, or a header with Azure's columns ({}) or BurstGPT's ({})",
        AZURE.join(", "),
        BURST_GPT.join(", ")
    )
}
