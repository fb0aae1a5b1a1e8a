//! The routes that a job's lines may go to. Each reads and writes a line as it does a request.

use brim_backend::{Error, Request};
use brim_workers::Workers;
use futures::future::BoxFuture;
use serde_json::value::{RawValue, to_raw_value};

use crate::answer::{Answer, Naming};
use crate::openai::pooling::{Api, Embeddings, Rerank};
use crate::openai::request::Endpoint::{self, Chat, Text};
use crate::openai::response::ResponseWriter;
use crate::openai::verbatim::CompletionBody;
use crate::openai::{body, whole};

static ROUTES: [Route; 4] = [
    Route {
        url: "/v1/chat/completions",
        naming: Chat.naming(),
        read: |json| completion(Chat, json),
    },
    Route {
        url: "/v1/completions",
        naming: Text.naming(),
        read: |json| completion(Text, json),
    },
    Route {
        url: "/v1/embeddings",
        naming: Embeddings::NAMING,
        read: pooled::<Embeddings>,
    },
    Route {
        url: "/v1/rerank",
        naming: Rerank::NAMING,
        read: pooled::<Rerank>,
    },
];

pub struct Route {
    url: &'static str,
    pub naming: Naming,
    pub read: fn(Vec<u8>) -> Read,
}

type Read = Result<(Request, Write), Error>;
/// Collects an answer, and gives the body of its response.
type Write = Box<dyn FnOnce(Workers, Answer) -> BoxFuture<'static, Written> + Send>;
type Written = Result<serde_json::Result<Box<RawValue>>, Error>;

pub fn find(url: &str) -> Result<&'static Route, Error> {
    ROUTES.iter().find(|route| route.url == url).ok_or_else(|| {
        let known = Vec::from_iter(ROUTES.iter().map(|route| route.url)).join(" or ");
        Error::invalid("endpoint", format!("must be {known}, not {url:.80}"))
    })
}

fn completion(endpoint: Endpoint, json: Vec<u8>) -> Read {
    let (request, options) = body::read::<CompletionBody>(json)?.into_request(endpoint)?;
    let write: Write = Box::new(move |workers, answer| {
        let writer = ResponseWriter::new(endpoint, options, &answer);
        Box::pin(whole::write(workers, writer, answer, |body| {
            to_raw_value(&body)
        }))
    });
    Ok((request, write))
}

fn pooled<A: Api>(json: Vec<u8>) -> Read {
    let (request, writer) = body::read::<A>(json)?.into_request()?;
    Ok((
        request,
        Box::new(|workers, answer| Box::pin(writer.write(workers, answer))),
    ))
}
