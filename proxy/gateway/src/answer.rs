//! What comes back from a request, as it is generated or whole.

use std::sync::Arc;

use brim_batcher::Class;
use brim_meter::Bill;
use brim_step::{Sampled, Scored, TokenId};
use futures::{Stream, StreamExt, stream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::error::Error;
use crate::text::Said;

/// A [`Sampled`] with no unused room, since every open stream has queues of them.
pub struct Token {
    pub chosen: Scored,
    pub top: Box<[Scored]>,
}

impl From<Sampled> for Token {
    fn from(sampled: Sampled) -> Self {
        Self {
            chosen: sampled.chosen,
            top: sampled.top[..sampled.top_len].into(),
        }
    }
}

pub struct Echo {
    pub text: String,
    pub tokens: Vec<TokenId>,
    /// For each token but the first, if log-probabilities were asked for.
    pub scores: Vec<Token>,
}

pub enum Output {
    Echo(Arc<Echo>),
    /// With what became final at this token, which may be nothing.
    Token(Token, Said),
    End {
        /// What was still held back.
        said: Said,
        reason: &'static str,
        /// For the whole request, with the last choice to end.
        bill: Option<Box<Bill>>,
    },
}

/// An output with the index of its choice.
pub type Delivery = Result<(usize, Output), Error>;

#[derive(Default)]
pub struct Whole {
    pub echo: Option<Arc<Echo>>,
    pub tokens: Vec<Token>,
    pub said: Said,
    pub reason: &'static str,
}

/// An answer in progress. Dropping it, or its stream, cancels the request and books it.
pub struct Generation {
    pub id: String,
    pub class: Class,
    pub choices: usize,
    pub prompt_tokens: usize,
    pub first: (usize, Output),
    pub rest: mpsc::Receiver<Delivery>,
}

impl Generation {
    /// It ends with the bill or with one error.
    pub fn stream(self) -> impl Stream<Item = Delivery> + Send + use<> {
        stream::iter([Ok(self.first)]).chain(ReceiverStream::new(self.rest))
    }

    pub async fn collect(self) -> Result<(Vec<Whole>, Bill), Error> {
        let mut choices: Vec<_> = (0..self.choices).map(|_| Whole::default()).collect();
        let mut outputs = self.stream();
        loop {
            let (index, output) = outputs.next().await.ok_or_else(Error::stopping)??;
            let whole = &mut choices[index];
            match output {
                Output::Echo(echo) => whole.echo = Some(echo),
                Output::Token(sampled, said) => {
                    whole.tokens.push(sampled);
                    whole.said.append(said);
                }
                Output::End { said, reason, bill } => {
                    whole.said.append(said);
                    whole.reason = reason;
                    if let Some(bill) = bill {
                        return Ok((choices, *bill));
                    }
                }
            }
        }
    }
}
