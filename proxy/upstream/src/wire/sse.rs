//! Splits server-sent events. It runs for every token, so an event that comes whole is not copied.

use brim_backend::Error;

use super::client::{MAX_BYTES, broken};

#[derive(Default)]
pub struct SseReader {
    /// The start of a line whose end has not come.
    line: Vec<u8>,
    /// The data of an event whose end has not come.
    data: Vec<u8>,
}

impl SseReader {
    /// Calls `take` with the data of each event that `bytes` completes.
    pub fn read(
        &mut self,
        mut bytes: &[u8],
        take: &mut impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            let (line, rest) = (&bytes[..end], &bytes[end + 1..]);
            bytes = rest;
            if self.line.is_empty() && self.data.is_empty() && rest.starts_with(b"\n") {
                data_of(line).map(&mut *take).transpose()?;
                continue;
            }
            self.line.extend_from_slice(line);
            if let Some(data) = data_of(&self.line) {
                self.data.extend(data.iter().chain(b"\n"));
            } else if self.line.trim_ascii().is_empty() && !self.data.is_empty() {
                take(std::mem::take(&mut self.data).trim_ascii())?;
            }
            self.line.clear();
        }
        self.line.extend_from_slice(bytes);
        match self.line.len() + self.data.len() > MAX_BYTES {
            true => Err(broken(format!(
                "sent a chunk over the limit of {} MiB",
                MAX_BYTES >> 20
            ))),
            false => Ok(()),
        }
    }
}

fn data_of(line: &[u8]) -> Option<&[u8]> {
    line.strip_prefix(b"data:")
        .map(<[u8]>::trim_ascii)
        .filter(|data| !data.is_empty())
}

#[test]
fn events_are_the_same_wherever_the_bytes_are_cut() {
    let text = b": ping\n\ndata: {\"a\": 1}\n\nevent: x\r\ndata:b\r\ndata: c\r\n\r\ndata:\n\ndata: [DONE]\n\n";
    for size in 1..=text.len() {
        let (mut reader, mut events) = (SseReader::default(), Vec::new());
        for piece in text.chunks(size) {
            let mut take = |data: &[u8]| {
                events.push(String::from_utf8_lossy(data).into_owned());
                Ok(())
            };
            reader.read(piece, &mut take).unwrap();
        }
        assert_eq!(events, ["{\"a\": 1}", "b\nc", "[DONE]"], "{size}");
    }
}
