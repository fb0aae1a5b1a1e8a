//! Splits a file into lines, whichever way they end.

use std::io::{self, BufRead};
use std::ops::ControlFlow;

use super::Line;
use crate::options::MAX_LINE_BYTES;

/// Without blanks, or a byte-order mark. Files that were joined have one in the middle.
pub fn trimmed(text: &[u8]) -> &[u8] {
    (text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)).trim_ascii()
}

/// Visits each line that is not blank. One that is over the limit comes with no text.
pub fn lines(
    mut file: impl BufRead,
    mut visit: impl FnMut(Line, &[u8]) -> ControlFlow<()>,
) -> io::Result<()> {
    let mut line = Line {
        number: 1,
        start: 0,
        bytes: 0,
        repeats: None,
    };
    let (mut text, mut follows_return) = (Vec::new(), false);
    loop {
        let buffer = file.fill_buf()?;
        let end = memchr::memchr2(b'\n', b'\r', buffer);
        let (piece, ending) = (
            &buffer[..end.unwrap_or(buffer.len())],
            end.map(|at| buffer[at]),
        );
        line.bytes += piece.len() as u64;
        let is_too_long = line.bytes > MAX_LINE_BYTES as u64;
        match is_too_long {
            true => text.clear(),
            false => text.extend_from_slice(piece),
        }
        let (used, is_last) = (piece.len() + usize::from(end.is_some()), buffer.is_empty());
        file.consume(used);
        if ending.is_none() && !is_last {
            continue;
        }
        let has_text = is_too_long || !trimmed(&text).is_empty();
        if (has_text && visit(line, &text).is_break()) || is_last {
            return Ok(());
        }
        let ends_crlf = follows_return && line.bytes == 0 && ending == Some(b'\n');
        line.number += u64::from(!ends_crlf);
        (line.start, line.bytes) = (line.start + line.bytes + 1, 0);
        follows_return = ending == Some(b'\r');
        text.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_have_an_editors_numbers_wherever_the_reads_end() {
        let file = "\u{feff}\r\none\r\n\r\n  \ntwo\rthree\n\nfour";
        for capacity in 1..10 {
            let mut found = Vec::new();
            let reader = io::BufReader::with_capacity(capacity, file.as_bytes());
            let visit = |line: Line, text: &[u8]| {
                let place = &file[line.start as usize..][..line.bytes as usize];
                assert_eq!(place.as_bytes(), text);
                found.push((line.number, place));
                ControlFlow::Continue(())
            };
            lines(reader, visit).unwrap();
            assert_eq!(found, [(2, "one"), (5, "two"), (6, "three"), (8, "four")]);
        }
    }
}
