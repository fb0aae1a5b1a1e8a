//! Guesses how many tokens a prompt has and its answer will have. An upstream says only at the end.

/// A prompt, before any tokenizer has seen it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PromptSize {
    pub text_bytes: usize,
    /// Those that came as ids, and a guess for images.
    pub tokens: usize,
}

/// About how many recent requests each mean is over.
const MEMORY: f64 = 50.0;

pub struct Lengths {
    /// Decayed sums, which begin as four bytes to a token.
    text_bytes: f64,
    text_tokens: f64,
    mean_output: f64,
    /// The share of answers with a limit that ran to it.
    reaches_limit: f64,
    answers: f64,
}

impl Default for Lengths {
    fn default() -> Self {
        Self {
            text_bytes: 40.0,
            text_tokens: 10.0,
            mean_output: 64.0,
            reaches_limit: 0.5,
            answers: 1.0,
        }
    }
}

impl Lengths {
    pub fn prompt(&self, size: PromptSize) -> usize {
        let of_text = size.text_bytes as f64 * self.text_tokens / self.text_bytes;
        (size.tokens + of_text.round() as usize).max(1)
    }

    pub fn output(&self, max_tokens: Option<usize>) -> f64 {
        max_tokens.map_or(self.mean_output, |most| {
            let usual = self.mean_output.min(most as f64);
            // A limit far above what answers have been is only a safeguard.
            usual + self.reaches_limit * ((most as f64).min(8.0 * usual) - usual)
        })
    }

    pub fn observe_prompt(&mut self, size: PromptSize, tokens: usize) {
        if size.tokens == 0 {
            let kept = 1.0 - 1.0 / MEMORY;
            self.text_bytes = kept * self.text_bytes + size.text_bytes as f64;
            self.text_tokens = kept * self.text_tokens + tokens as f64;
        }
    }

    pub fn observe_answer(&mut self, max_tokens: Option<usize>, tokens: usize) {
        self.answers = (self.answers + 1.0).min(MEMORY);
        self.mean_output += (tokens as f64 - self.mean_output) / self.answers;
        if let Some(most) = max_tokens {
            self.reaches_limit += (f64::from(tokens >= most) - self.reaches_limit) / self.answers;
        }
    }
}
