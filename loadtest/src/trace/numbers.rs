//! Columns of numbers, in the spellings that spreadsheets give them.

use anyhow::{Context, Result, bail};
use regex::Regex;

use super::MAX_TOKENS;
use super::table::Cell;

/// A whole column has one decimal mark. Where both would do, commas between cells settle it.
pub fn seconds(cells: &[Cell], column: &str, delimiter: u8) -> Result<Vec<f64>> {
    let read = |mark: char, group: char| {
        let number = Regex::new(&format!(
            r"^\+?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}'’\s][0-9]{{3}})+)(?:[{mark}][0-9]+)?(?:[eE][+-]?[0-9]{{1,2}})?$"
        ))?;
        let value = |(_, cell): &Cell| {
            let is_grouping = |c: char| c.is_whitespace() || [group, '\'', '’'].contains(&c);
            let digits = cell.replace(is_grouping, "").replace(mark, ".");
            digits.parse::<f64>().ok().filter(|_| number.is_match(cell))
        };
        anyhow::Ok(Vec::from_iter(cells.iter().map_while(value)))
    };
    let point = read('.', ',')?;
    if point.len() == cells.len() && delimiter == b',' {
        return Ok(point);
    }
    let comma = read(',', '.')?;
    if let Some((line, cell)) = cells.get(point.len().max(comma.len())) {
        bail!(
            "line {line}: {column} is \"{cell:.40}\", not a number of seconds, or is spelled unlike the rows above"
        );
    }
    if point.len() == comma.len()
        && let Some(row) = point.iter().zip(&comma).position(|(a, b)| a != b)
    {
        let (line, cell) = &cells[row];
        bail!(
            "line {line}: {column} is {cell}, which could be thousands or decimals; save it with no thousands separator, and commas between cells"
        );
    }
    Ok(if point.len() == cells.len() {
        point
    } else {
        comma
    })
}

/// Token counts are whole, so a separator before three digits can only group thousands.
pub fn counts(cells: &[Cell], column: &str) -> Result<Vec<usize>> {
    let number = Regex::new(r"^\+?([0-9]+|[0-9]{1,3}(?:[,.'’\s][0-9]{3})+)(?:[.,]0{1,2})?$")?;
    if let Some((line, cell)) = cells.first()
        && cells
            .iter()
            .all(|(_, cell)| cell.ends_with(".000") || cell.ends_with(",000"))
    {
        bail!(
            "line {line}: {column} is {cell}, which could be thousands or decimals; save it as a plain whole number"
        );
    }
    let count = |(line, cell): &Cell| {
        let digits = || Some(number.captures(cell)?[1].replace(|c: char| !c.is_ascii_digit(), ""));
        let scientific = || {
            let number = cell
                .replace(',', ".")
                .parse::<f64>()
                .ok()
                .filter(|_| cell.contains(['e', 'E']))?;
            (number >= 0.0 && number.fract() == 0.0).then_some(number as usize)
        };
        let count = cell
            .parse::<usize>()
            .ok()
            .or_else(|| digits()?.parse().ok())
            .or_else(scientific);
        (count
            .filter(|&count| count <= MAX_TOKENS)
            .map(|count| count.max(1)))
        .with_context(|| {
            format!(
                "line {line}: {column} is \"{cell:.40}\", not a whole number from 0 to {MAX_TOKENS}"
            )
        })
    };
    cells.iter().map(count).collect()
}
