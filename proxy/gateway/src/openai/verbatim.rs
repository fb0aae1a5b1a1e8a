//! A completion's body, read for brim's own engine and also kept as it came, for an upstream.

use std::collections::BTreeMap;

use brim_backend::{Error, Request, Verbatim};
use serde::Deserialize;

use super::body::{FromJson, parse, parse_strictly};
use super::request::{Body, Endpoint, Label, ResponseOptions, StreamOptions, labelled};

pub struct CompletionBody {
    read: Result<Body, Error>,
    json: Vec<u8>,
}

/// What brim must read of any request, whoever serves it.
#[derive(Deserialize)]
struct Envelope {
    model: Option<String>,
    service_tier: Option<String>,
    user: Option<Label>,
    metadata: Option<BTreeMap<String, Option<Label>>>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
}

impl FromJson for CompletionBody {
    fn from_json(json: Vec<u8>) -> Result<Self, Error> {
        let read = parse_strictly(&json);
        Ok(Self { read, json })
    }
}

impl CompletionBody {
    /// What brim's own engine can't serve is no fault until the request is known to be for that engine.
    pub fn into_request(self, endpoint: Endpoint) -> Result<(Request, ResponseOptions), Error> {
        let read = self
            .read
            .and_then(|body| Ok((body.options(), body.into_request(endpoint)?)));
        let (options, mut request, unsupported) = match read {
            Ok((options, request)) => (options, request, None),
            Err(error) => {
                // serde would also take a list for a struct.
                let is_object = self.json.trim_ascii_start().starts_with(b"{");
                let Some(envelope) = parse::<Envelope>(&self.json).ok().filter(|_| is_object)
                else {
                    return Err(error);
                };
                let options = ResponseOptions::of_stream(envelope.stream, envelope.stream_options);
                let request = Request {
                    model: envelope.model,
                    service_tier: envelope.service_tier,
                    streamed: options.streamed,
                    ..labelled(envelope.user, envelope.metadata)
                };
                (options, request, Some(error))
            }
        };
        request.verbatim = Some(Verbatim {
            is_chat: endpoint == Endpoint::Chat,
            json: self.json,
            unsupported,
        });
        Ok((request, options))
    }
}
