//! Text that can't be sorted until more arrives. A method gives `None` when it needs more.

/// No call's name, with the markup around it, is longer.
const HEAD_BYTES: usize = 512;

#[derive(Clone, Default)]
pub struct Held {
    buffer: String,
    /// What comes before this has been cut.
    start: usize,
}

impl Held {
    pub fn push(&mut self, text: &str) {
        if self.start > self.buffer.len() / 2 {
            self.buffer.drain(..std::mem::take(&mut self.start));
        }
        self.buffer += text;
    }

    pub fn text(&self) -> &str {
        &self.buffer[self.start..]
    }

    /// As much as may be searched again for each new piece, and whether it can still grow.
    pub fn head(&self) -> (&str, bool) {
        let text = self.text();
        let end = text.floor_char_boundary(HEAD_BYTES);
        (&text[..end], end == text.len())
    }

    pub fn cut(&mut self, bytes: usize) -> &str {
        self.start += bytes;
        &self.buffer[self.start - bytes..self.start]
    }

    pub fn cut_all(&mut self) -> &str {
        self.cut(self.text().len())
    }

    pub fn cut_while(&mut self, matches: impl Fn(char) -> bool) -> &str {
        self.cut(self.text().len() - self.text().trim_start_matches(matches).len())
    }

    pub fn starts_with(&self, marker: &str) -> Option<bool> {
        match self.text().starts_with(marker) {
            true => Some(true),
            false => (!marker.starts_with(self.text())).then_some(false),
        }
    }

    /// Cuts the marker, if the text starts with it.
    pub fn eat(&mut self, marker: &str) -> Option<bool> {
        let is_there = self.starts_with(marker)?;
        self.cut(if is_there { marker.len() } else { 0 });
        Some(is_there)
    }

    /// Cuts the text up to where a marker starts or may start. Also gives that marker, if it is whole.
    pub fn before<'m>(&mut self, markers: &[&'m str]) -> (&str, Option<&'m str>) {
        let text = self.text();
        let found = text.char_indices().find_map(|(at, _)| {
            let rest = &text[at..];
            let whole = markers.iter().copied().find(|one| rest.starts_with(one));
            let may_be = whole.is_some() || markers.iter().any(|one| one.starts_with(rest));
            may_be.then_some((at, whole))
        });
        let (at, marker) = found.unwrap_or((text.len(), None));
        (self.cut(at), marker)
    }

    /// The same, but it cuts a whole marker too.
    pub fn through<'m>(&mut self, markers: &[&'m str]) -> (&str, Option<&'m str>) {
        let start = self.start;
        let (text, marker) = self.before(markers);
        let end = start + text.len();
        self.cut(marker.map_or(0, str::len));
        (&self.buffer[start..end], marker)
    }
}
