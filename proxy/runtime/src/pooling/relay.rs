//! One task for each request. It submits the inputs, gathers their vectors and books the request, however that ends.

use std::sync::Arc;
use std::time::Duration;

use brim_accounting::{ChoiceUsage, Outcome, RequestTracker};
use brim_backend::{ChoiceEvent, Error, Event};
use brim_batcher::{Class, Ending, Request, RequestId};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::handle::{Command, Output, StepLoopHandle};
use crate::outcome::{self, Failure};

pub struct Relay {
    step_loop: Arc<StepLoopHandle>,
    class: Class,
    /// A vector is cut to this many numbers.
    dimensions: Option<usize>,
    inputs: Vec<Sequence>,
}

struct Sequence {
    id: RequestId,
    /// Until it has ended.
    outputs: Option<mpsc::Receiver<Output>>,
    vector: Option<(Box<[f32]>, Duration)>,
    usage: ChoiceUsage,
}

impl Relay {
    /// There must be at least one prompt. The first is admitted for them all.
    pub fn submit(
        step_loop: Arc<StepLoopHandle>,
        prompts: Vec<Request>,
        dimensions: Option<usize>,
        tracker: &RequestTracker,
    ) -> Self {
        let (class, mut inputs, mut submitted) = (prompts[0].class, Vec::new(), Vec::new());
        for mut request in prompts {
            // For its vector, and its ending.
            let ((sender, outputs), mut usage) = (mpsc::channel(2), tracker.unserved());
            (request.id, request.extras.is_admitted) = (step_loop.new_id(), !inputs.is_empty());
            usage.tokens.prompt = request.prompt.len();
            inputs.push(Sequence {
                id: request.id,
                outputs: Some(outputs),
                vector: None,
                usage,
            });
            submitted.push((request, sender));
        }
        step_loop.send(Command::Submit(submitted));
        Self {
            step_loop,
            class,
            dimensions,
            inputs,
        }
    }

    pub async fn run(mut self, mut tracker: RequestTracker, events: mpsc::Sender<ChoiceEvent>) {
        // A step that never ends must not keep the server from stopping.
        let gathered = tokio::select! {
            biased;
            gathered = self.gather(&events) => gathered,
            () = tracker.abandoned() => Err((Outcome::Failed, Error::stopping())),
        };
        let (outcome, vectors) = match gathered {
            Ok(()) => (Outcome::Stop, Ok(self.deliver())),
            Err((outcome, error)) => {
                tracker.refuse(outcome, &error);
                (outcome, Err(error))
            }
        };
        let used = Vec::from_iter(self.inputs.into_iter().map(|input| input.usage));
        let usage = tracker.finish(outcome, &used).await.into();
        let _ = events.try_send(vectors.map(|vectors| (0, Event::Pooled { vectors, usage })));
    }

    /// After a failure it cancels the other inputs, and waits to learn what they used.
    async fn gather(&mut self, events: &mpsc::Sender<ChoiceEvent>) -> Result<(), Failure> {
        let Self {
            step_loop, inputs, ..
        } = self;
        let pause = outcome::longest_pause(self.class, step_loop);
        let in_order = async {
            for input in inputs.iter_mut() {
                let ended = timeout(pause, input.end(step_loop)).await;
                ended.map_err(|_| outcome::starved(pause))??;
            }
            Ok(())
        };
        let gathered = tokio::select! {
            biased;
            () = events.closed() => Err(outcome::client_left()),
            gathered = in_order => gathered,
        };
        let open = inputs.iter().filter(|input| input.outputs.is_some());
        open.for_each(|input| step_loop.send(Command::Cancel(input.id)));
        for input in inputs {
            let _ = input.end(step_loop).await;
        }
        gathered
    }

    fn deliver(&mut self) -> Vec<Box<[f32]>> {
        let done = self
            .inputs
            .iter_mut()
            .filter_map(|input| input.vector.take());
        let (mut vectors, times): (Vec<_>, Vec<_>) = done.unzip();
        // The client gets them all at once.
        let last = times.into_iter().max().unwrap_or_default();
        for Sequence { usage, .. } in &mut self.inputs {
            usage.tokens.output = 1;
            usage.pace.token(last);
        }
        for vector in &mut vectors {
            if let Some(kept) = self.dimensions.filter(|&kept| kept < vector.len()) {
                *vector = vector[..kept].into();
                brim_step::normalise(vector);
            }
        }
        vectors
    }
}

impl Sequence {
    async fn end(&mut self, step_loop: &StepLoopHandle) -> Result<Outcome, Failure> {
        let mut ended = Ok(Ending::Cancelled);
        while let Some(outputs) = &mut self.outputs {
            match outputs.recv().await {
                Some(Output::Pooled { vector, at }) => self.vector = Some((vector, at)),
                last => {
                    self.outputs = None;
                    match last {
                        Some(Output::Ended { ending, priced }) => {
                            (ended, self.usage.priced) = (Ok(ending), *priced)
                        }
                        Some(Output::Refused(refusal)) => ended = Err(refusal),
                        _ => {}
                    }
                }
            }
        }
        outcome::of_ending(ended, step_loop)
    }
}
