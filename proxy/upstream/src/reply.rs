//! What a client gets of an upstream's chunks: the same chunks, one whole response, or events.

use brim_backend::{Event, Usage};
use serde_json::{Map, Value, json};

use crate::wire::{Chunk, EventReader, Whole};

enum Form {
    Chunks {
        /// The last that had the upstream's usage.
        with_usage: Option<String>,
        /// The last that a client who wants no usage gets.
        held: Option<String>,
    },
    Whole(Whole),
    Events(EventReader),
    Vectors(Vec<Box<[f32]>>),
}

pub struct Reply {
    /// Events that are ready to go.
    pub ready: Vec<(usize, Event)>,
    form: Form,
    /// These two are JSON.
    id: String,
    model: String,
    is_chat: bool,
    wants_usage: bool,
    wants_running_usage: bool,
}

/// What the client asked for.
#[derive(Clone)]
pub struct Asked {
    pub id: String,
    pub model: String,
    pub is_chat: bool,
    pub is_verbatim: bool,
    pub is_streamed: bool,
    pub wants_usage: bool,
    pub wants_running_usage: bool,
}

impl Reply {
    pub fn new(asked: &Asked) -> Self {
        Self {
            ready: Vec::new(),
            form: match (asked.is_verbatim, asked.is_streamed) {
                (true, true) => Form::Chunks {
                    with_usage: None,
                    held: None,
                },
                (true, false) => Form::Whole(Whole::default()),
                (false, _) => Form::Events(EventReader::default()),
            },
            id: json!(asked.id).to_string(),
            model: json!(asked.model).to_string(),
            is_chat: asked.is_chat,
            wants_usage: asked.wants_usage,
            wants_running_usage: asked.wants_running_usage,
        }
    }

    /// They take the place of any chunks.
    pub fn set_vectors(&mut self, vectors: Vec<Box<[f32]>>) {
        self.form = Form::Vectors(vectors);
    }

    /// `has_ended` says that no choice is open after this chunk.
    pub fn add(&mut self, chunk: &Chunk, has_ended: bool) {
        let rewritten = |keeps_usage| chunk.rewritten(&self.id, &self.model, keeps_usage);
        match &mut self.form {
            Form::Chunks { with_usage, held } => {
                let has_choices = !chunk.choices().is_empty();
                let is_total = (has_ended || !has_choices) && chunk.counts().is_some();
                if is_total {
                    *with_usage = Some(rewritten(true));
                }
                if has_choices || !is_total {
                    let json = rewritten(self.wants_running_usage);
                    let is_held = has_ended && !self.wants_usage;
                    self.ready.extend(
                        if is_held {
                            held.replace(json)
                        } else {
                            Some(json)
                        }
                        .map(verbatim),
                    );
                }
            }
            Form::Whole(whole) => {
                whole.add(serde_json::from_str(&rewritten(true)).unwrap_or_default())
            }
            Form::Events(reader) => {
                let json = serde_json::from_str(&rewritten(false)).unwrap_or_default();
                reader.read(chunk, &json, &mut self.ready);
            }
            Form::Vectors(_) => {}
        }
    }

    /// Upstreams put a few fields in whichever chunk is last. If that was the usage chunk, which only
    /// brim asked for, they move to the one before.
    pub fn end(&mut self) {
        if let Form::Chunks { with_usage, held } = &mut self.form
            && let Some(held) = held.take()
        {
            let mut last = fields(with_usage.as_deref());
            last.remove("usage");
            last.extend(fields(Some(&held)));
            self.ready.push(verbatim(Value::from(last).to_string()));
        }
    }

    /// The last event.
    pub fn finish(self, usage: Usage) -> (usize, Event) {
        let mut last: Map<String, Value> = match self.form {
            Form::Events(reader) => return reader.finish(usage),
            Form::Vectors(vectors) => {
                return (
                    0,
                    Event::Pooled {
                        vectors,
                        usage: usage.into(),
                    },
                );
            }
            Form::Whole(whole) => whole.finish(self.is_chat),
            Form::Chunks { with_usage, .. } => {
                let mut last = fields(with_usage.as_deref());
                let object = if self.is_chat {
                    "chat.completion.chunk"
                } else {
                    "text_completion"
                };
                last.entry("object").or_insert(object.into());
                last.insert("choices".into(), json!([]));
                last
            }
        };
        for (name, json) in [("id", &self.id), ("model", &self.model)] {
            last.insert(name.into(), serde_json::from_str(json).unwrap_or_default());
        }
        let (json, usage) = (Value::from(last).to_string(), Some(usage.into()));
        (0, Event::Verbatim { json, usage })
    }
}

fn verbatim(json: String) -> (usize, Event) {
    (0, Event::Verbatim { json, usage: None })
}

fn fields(json: Option<&str>) -> Map<String, Value> {
    json.and_then(|json| serde_json::from_str(json).ok())
        .unwrap_or_default()
}
