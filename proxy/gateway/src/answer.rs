//! An answer in progress, which a protocol streams or collects whole.

use std::sync::Arc;

use brim_accounting::{Operation, ServiceTier};
use brim_backend::{Delta, Echo, Error, Event, FinishReason, Generation, SampledToken, Usage};
use futures::StreamExt;

/// Nine letters and digits, which is the only kind of id that Mistral's templates take as it is.
pub fn new_call_id() -> String {
    (0..9).map(|_| fastrand::alphanumeric()).collect()
}

/// How an API names a request, in its response and in its trace.
#[derive(Clone, Copy)]
pub struct Naming {
    pub id_prefix: &'static str,
    pub operation: Operation,
}

/// Dropping it cancels the request.
pub struct Answer {
    pub id: String,
    pub model: String,
    pub service_tier: ServiceTier,
    pub generation: Generation,
}

/// The sum of some or all of one choice's events.
#[derive(Default)]
pub struct Completion {
    pub echo: Option<Arc<Echo>>,
    pub tokens: Vec<SampledToken>,
    pub output: Delta,
    pub finish_reason: Option<FinishReason>,
    /// From a model that pools, one for each input.
    pub vectors: Vec<Box<[f32]>>,
    /// In place of the rest: the whole response, as an upstream wrote it.
    pub verbatim: Option<String>,
}

impl Completion {
    /// Gives the request's usage, if the event has it.
    pub fn add(&mut self, event: Event) -> Option<Usage> {
        match event {
            Event::Echo(echo) => self.echo = Some(echo),
            Event::Token(token, delta) => {
                self.tokens.push(token);
                self.output.append(delta);
            }
            Event::Finish {
                delta,
                reason,
                usage,
                ..
            } => {
                self.output.append(delta);
                self.finish_reason = Some(reason);
                return usage.map(|usage| *usage);
            }
            Event::Pooled { vectors, usage } => {
                self.vectors = vectors;
                return Some(*usage);
            }
            Event::Verbatim { json, usage } => {
                self.verbatim = Some(json);
                return usage.map(|usage| *usage);
            }
        }
        None
    }
}

impl Answer {
    pub async fn collect(self) -> Result<(Vec<Completion>, Usage), Error> {
        let Generation {
            choices,
            mut events,
            ..
        } = self.generation;
        let mut choices: Vec<_> = (0..choices).map(|_| Completion::default()).collect();
        loop {
            let (index, event) = events.next().await.ok_or_else(Error::stopping)??;
            if let Some(usage) = choices[index].add(event) {
                return Ok((choices, usage));
            }
        }
    }
}
