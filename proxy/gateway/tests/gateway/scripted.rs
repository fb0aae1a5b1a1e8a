//! A backend that sends set pieces of text. Like a server behind a URL, it knows no token ids.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use brim_accounting::{Outcome, RequestTracker};
use brim_backend::*;
use futures::future::BoxFuture;
use futures::{StreamExt, stream};
use tokio::sync::SetOnce;

pub const PROMPT_TOKENS: usize = 3;

#[derive(Clone, Default)]
pub enum Ending {
    #[default]
    Finish,
    Fail(ErrorKind),
    Hang,
}

pub struct Scripted {
    pub name: &'static str,
    pub pieces: Mutex<Vec<&'static str>>,
    pub ending: Mutex<Ending>,
    pub requests: Mutex<Vec<Request>>,
    pub is_down: AtomicBool,
    stopped: SetOnce<()>,
}

impl Scripted {
    pub fn new(name: &'static str, pieces: &[&'static str]) -> Self {
        Self {
            name,
            pieces: pieces.to_vec().into(),
            ending: Mutex::default(),
            requests: Mutex::default(),
            is_down: false.into(),
            stopped: SetOnce::new(),
        }
    }

    pub fn end_with(&self, ending: Ending) {
        *self.ending.lock().unwrap() = ending;
    }
}

fn token(piece: &str) -> ChoiceEvent {
    let token = Token {
        bytes: piece.as_bytes().into(),
        ..Token::default()
    };
    let sampled = SampledToken {
        chosen: Logprob {
            token,
            logprob: -0.5,
        },
        top: [].into(),
    };
    let delta = Delta {
        content: piece.into(),
        ..Delta::default()
    };
    Ok((0, Event::Token(sampled, delta)))
}

impl Backend for Scripted {
    type Tracker = RequestTracker;

    fn max_model_len(&self) -> Option<usize> {
        Some(100)
    }

    fn generate(
        &self,
        request: Request,
        mut tracker: RequestTracker,
    ) -> BoxFuture<'_, Result<Generation, Error>> {
        if let Err(error) = request.check_supported() {
            tracker.refuse(Outcome::Invalid, &error);
            return Box::pin(async { Err(error) });
        }
        self.requests.lock().unwrap().push(request);
        let pieces = self.pieces.lock().unwrap().clone();
        let ending = self.ending.lock().unwrap().clone();
        tracker.prompt_tokens = PROMPT_TOKENS;
        let mut used = tracker.unserved();
        (used.tokens.output, used.priced.usage.flops) = (pieces.len(), 1 << 30);
        used.priced.usage.computed_tokens = PROMPT_TOKENS + pieces.len();
        let last = async move {
            match ending {
                Ending::Finish => {
                    let usage = Some(tracker.finish(Outcome::Stop, &[used]).await.into());
                    let (delta, reason) = (Delta::default(), FinishReason::Stop);
                    Ok((
                        0,
                        Event::Finish {
                            delta,
                            reason,
                            stop_string: None,
                            usage,
                        },
                    ))
                }
                Ending::Fail(kind) => {
                    tracker.finish(Outcome::Failed, &[used]).await;
                    Err(Error::new(kind, "as scripted"))
                }
                Ending::Hang => std::future::pending().await,
            }
        };
        let events = stream::iter(pieces.into_iter().map(token)).chain(stream::once(last));
        Box::pin(async {
            Ok(Generation {
                choices: 1,
                fingerprint: "scripted".into(),
                prompt_tokens: PROMPT_TOKENS,
                events: events.boxed(),
            })
        })
    }

    fn tokenize(&self, _: &str, _: Input, _: bool) -> BoxFuture<'_, Result<Vec<TokenId>, Error>> {
        Box::pin(async { Ok(vec![7; PROMPT_TOKENS]) })
    }

    fn detokenize(&self, _: &str, tokens: Vec<TokenId>) -> BoxFuture<'_, Result<String, Error>> {
        Box::pin(async move { Ok(format!("{} {tokens:?}", self.name)) })
    }

    fn check_live(&self) -> Result<(), Error> {
        Ok(())
    }

    fn check_ready(&self) -> Result<(), Error> {
        match self.is_down.load(SeqCst) {
            true => Err(Error::new(ErrorKind::Stopping, "down")),
            false => Ok(()),
        }
    }

    fn stop(&self) {
        let _ = self.stopped.set(());
    }

    fn stopped(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { *self.stopped.wait().await })
    }
}
