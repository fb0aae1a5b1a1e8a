//! Turns tokens' bytes into text that is safe to send: whole characters, and nothing that may turn
//! out to be the start of a stop string.

/// Hidden tokens stand in the held text as private-use characters, from this one on.
const FIRST_MARK: char = '\u{100000}';

pub struct Detokenizer {
    drop_space: bool,
    /// The stop strings, and then the same with marks for hidden tokens.
    stop: Vec<String>,
    include_stop: bool,
    /// Each hidden token that is part of a stop string, with its mark.
    marks: Vec<(char, String)>,
    /// The start of a character whose last byte hasn't come.
    partial: Vec<u8>,
    held: String,
    stopped_at: Option<String>,
}

impl Detokenizer {
    /// With `drop_space`, a space at the very start is left out.
    pub fn new(drop_space: bool, mut stop: Vec<String>) -> Self {
        stop.retain(|string| !string.is_empty());
        Self {
            drop_space,
            stop,
            include_stop: false,
            marks: Vec::new(),
            partial: Vec::new(),
            held: String::new(),
            stopped_at: None,
        }
    }

    /// Has the text keep the stop string that ends it.
    pub fn including_stop(self, include_stop: bool) -> Self {
        Self {
            include_stop,
            ..self
        }
    }

    /// The stop string that the text has reached.
    pub fn stopped_at(&self) -> Option<String> {
        self.stopped_at.clone()
    }

    /// Gives the text that is now final, and whether it has reached a stop string.
    pub fn push(&mut self, mut bytes: &[u8], may_stop: bool) -> (String, bool) {
        if !bytes.is_empty() && std::mem::take(&mut self.drop_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.take_characters(bytes);
        self.release(may_stop)
    }

    /// For a special token. It adds no text, but it counts in a stop string that spells it out.
    pub fn push_hidden(&mut self, spelling: &[u8], may_stop: bool) -> (String, bool) {
        let spelling = &*String::from_utf8_lossy(spelling);
        let known = self.marks.iter().find(|(_, known)| known == spelling);
        let mark = known.map(|&(mark, _)| mark).or_else(|| self.mark(spelling));
        self.held.extend(mark);
        self.release(may_stop)
    }

    /// Gives a hidden token a mark, if a stop string has it.
    fn mark(&mut self, spelling: &str) -> Option<char> {
        if spelling.is_empty() || !self.stop.iter().any(|stop| stop.contains(spelling)) {
            return None;
        }
        let mark = (FIRST_MARK..=char::MAX).nth(self.marks.len())?;
        if self.marks.is_empty() {
            self.stop.extend_from_within(..);
        }
        let count = self.stop.len() / 2;
        for stop in &mut self.stop[count..] {
            *stop = stop.replace(spelling, &mark.to_string());
        }
        self.marks.push((mark, spelling.into()));
        Some(mark)
    }

    fn without_marks(&self, mut text: String) -> String {
        (self.marks.iter()).for_each(|(mark, _)| text.retain(|c| c != *mark));
        text
    }

    fn release(&mut self, may_stop: bool) -> (String, bool) {
        let place = |stop: &String| Some((self.held.find(stop)?, stop.len()));
        let found = self.stop.iter().filter_map(place).min();
        if let Some((start, length)) = found.filter(|_| may_stop) {
            let held = std::mem::take(&mut self.held);
            self.partial.clear();
            let stop = &held[start..][..length];
            let spell =
                |stop: String, (mark, spelling): &(char, String)| stop.replace(*mark, spelling);
            let stop = self.marks.iter().fold(stop.into(), spell);
            let text = self.without_marks(held[..start].into())
                + if self.include_stop { &stop } else { "" };
            self.stopped_at = Some(stop);
            return (text, true);
        }
        let may_begin_stop = |&start: &usize| {
            let tail = &self.held[start..];
            self.stop
                .iter()
                .any(|stop| stop.len() > tail.len() && stop.starts_with(tail))
        };
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let kept = self
            .held
            .split_off(starts.find(may_begin_stop).unwrap_or(self.held.len()));
        let text = std::mem::replace(&mut self.held, kept);
        (self.without_marks(text), false)
    }

    /// Whatever was held back when the output ended.
    pub fn flush(&mut self) -> String {
        let partial = std::mem::take(&mut self.partial);
        let held = std::mem::take(&mut self.held);
        self.without_marks(held) + &String::from_utf8_lossy(&partial)
    }

    fn take_characters(&mut self, bytes: &[u8]) {
        self.partial.extend_from_slice(bytes);
        let last = self
            .partial
            .utf8_chunks()
            .last()
            .map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if unfinished { last.len() } else { 0 };
        self.held += &String::from_utf8_lossy(&self.partial[..whole]);
        self.partial.drain(..whole);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            cases: 3000,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_split_of_any_bytes_joins_to_the_same_text(
            tokens in prop::collection::vec(prop::collection::vec(prop::sample::select("a é語🦀".as_bytes()), 0..4), 0..12),
        ) {
            let mut detokenizer = Detokenizer::new(false, Vec::new());
            let text: String = tokens.iter().map(|bytes| detokenizer.push(bytes, true).0).collect();
            let bytes = tokens.concat();
            prop_assert_eq!(text + &detokenizer.flush(), String::from_utf8_lossy(&bytes));
        }

        #[test]
        fn text_ends_just_before_the_first_stop_string(
            tokens in prop::collection::vec("[abé]{0,3}", 0..10),
            stop in prop::collection::vec("[abé]{1,4}", 0..3),
        ) {
            let mut detokenizer = Detokenizer::new(false, stop.clone());
            let (mut whole, mut sent) = (String::new(), String::new());
            for token in &tokens {
                whole += token;
                let (text, stopped) = detokenizer.push(token.as_bytes(), true);
                sent += &text;
                let start = stop.iter().filter_map(|stop| whole.find(stop)).min();
                prop_assert_eq!(stopped, start.is_some());
                if let Some(start) = start {
                    whole.truncate(start);
                    break;
                }
            }
            prop_assert_eq!(sent + &detokenizer.flush(), whole);
        }
    }
}
