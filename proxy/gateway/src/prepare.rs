//! From a request as it was sent to a job for the batcher, or the reason why not.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::http::HeaderMap;
use brim_batcher::{Extras, Refusal, Request};
use brim_step::TokenId;
use opentelemetry::KeyValue;
use tokio::sync::SetOnce;

use crate::access::Account;
use crate::answer::Echo;
use crate::error::{Error, within};
use crate::limits::{CHOICES, ECHOED_ENTRIES, STOP_BYTES, STOP_STRINGS};
use crate::sampling::Choosing;
use crate::service::Service;
use crate::text::{CallFormat, Chat, Form, Guide, Splitter, Thinking};
use crate::ticket::Ticket;
use crate::{labels, targets};

pub enum Input {
    Text(String),
    Tokens(Vec<TokenId>),
    Chat(Chat),
}

impl Input {
    fn field(&self) -> &'static str {
        match self {
            Self::Chat(_) => "messages",
            Self::Text(_) | Self::Tokens(_) => "prompt",
        }
    }
}

/// A request as the caller sent it, not yet checked.
#[derive(Default)]
pub struct Generate {
    pub model: Option<String>,
    /// One chat, or prompts.
    pub inputs: Vec<Input>,
    /// Answers to each.
    pub n: Option<i64>,
    pub max_tokens: Option<i64>,
    pub min_tokens: Option<i64>,
    pub choosing: Choosing,
    pub form: Form,
    pub echo: bool,
    pub stop: Vec<String>,
    pub ignore_eos: bool,
    pub service_tier: Option<String>,
    pub user: String,
    pub tags: BTreeMap<String, String>,
    /// Whether tokens reach the caller as they come. If not, a caller who leaves got none.
    pub streamed: bool,
}

pub struct Prompt {
    pub request: Request,
    /// Its text, if that is to be echoed.
    pub echo: Option<String>,
    /// Set at its first choice's first token, when the others can share its KV blocks.
    pub computed: SetOnce<Option<Arc<Echo>>>,
}

pub struct Job {
    pub prompts: Vec<Prompt>,
    pub n: usize,
    pub is_chat: bool,
    /// The one token that is always computed is not wanted.
    pub only_echoes: bool,
    pub streamed: bool,
    pub stop: Vec<String>,
    pub splitter: Option<Splitter>,
    pub guide: Option<Guide>,
}

impl Service {
    pub async fn tokenize(
        &self,
        input: Input,
        add_special_tokens: bool,
        most: usize,
    ) -> Result<(Vec<TokenId>, Thinking), Error> {
        let (text, field) = (self.text.clone(), input.field());
        match input {
            Input::Tokens(tokens) => Ok((tokens, Thinking::Never)),
            Input::Text(prompt) => {
                self.off_thread(prompt.len(), move || {
                    Ok((
                        text.encode(&prompt, add_special_tokens, most, field)?,
                        Thinking::Never,
                    ))
                })
                .await
            }
            Input::Chat(chat) => {
                self.off_thread(chat.bytes(), move || {
                    let (prompt, thinking) = text.render(&chat)?;
                    // The template adds its own start token.
                    Ok((text.encode(&prompt, false, most, field)?, thinking))
                })
                .await
            }
        }
    }

    pub async fn prepare(
        &self,
        mut generate: Generate,
        headers: &HeaderMap,
        Account { tenant, quota }: &Account,
        ticket: &mut Ticket,
    ) -> Result<Job, Error> {
        ticket.labels.user = labels::user(&generate.user)?.into();
        ticket.labels.tags = labels::tags(&generate.tags)?.into();
        ticket.targets = targets::asked(headers, ticket.targets, quota)?;
        let class = quota.class(generate.service_tier.as_deref().unwrap_or_default())?;
        ticket.labels.class = class.name().into();
        self.check_model(generate.model.as_deref())?;
        let (n, min_tokens, max_tokens) = generate.check()?;
        let (sampling, steering) = generate
            .choosing
            .check(self.defaults, self.engine.shape.vocabulary)?;
        let is_chat = matches!(generate.inputs[..], [Input::Chat(_)]);
        if let Some(trail) = &mut ticket.trail {
            trail.operation = if is_chat { "chat" } else { "text_completion" };
            trail.asked.extend(generate.attributes());
        }

        let (mut prompts, mut thinking) = (Vec::new(), Thinking::Never);
        for input in generate.inputs {
            let field = input.field();
            let typed = match &input {
                Input::Text(prompt) if prompt.is_empty() => {
                    return Err(Error::refused(field, Refusal::Empty));
                }
                Input::Text(prompt) if generate.echo => Some(prompt.clone()),
                _ => None,
            };
            let prompt;
            (prompt, thinking) = self
                .tokenize(input, true, self.engine.shape.context)
                .await?;
            let request = Request {
                id: 0,
                prompt,
                max_tokens: max_tokens.max(1),
                min_tokens,
                ignore_end: generate.ignore_eos,
                sampling,
                arrived: ticket.pace.arrived(),
                targets: ticket.targets,
                class,
                tenant: tenant.clone(),
                extras: Extras {
                    logits: steering.clone(),
                    scores_prompt: generate.echo && sampling.logprobs.is_some(),
                    shares_prompt: n > 1,
                },
            };
            request
                .check(&self.engine)
                .map_err(|refusal| Error::refused(field, refusal))?;
            ticket.prompt_tokens += request.prompt.len();
            let entries =
                ticket.prompt_tokens * n * (1 + usize::from(sampling.logprobs.unwrap_or(0)));
            if generate.echo && entries > ECHOED_ENTRIES {
                return Err(Error::invalid(
                    "echo",
                    format!(
                        "prompt tokens × n × (logprobs + 1) is over the limit of {ECHOED_ENTRIES}"
                    ),
                ));
            }
            let echo = generate
                .echo
                .then(|| typed.unwrap_or_else(|| self.text.decode(&request.prompt)));
            prompts.push(Prompt {
                request,
                echo,
                computed: SetOnce::new(),
            });
        }

        generate.form.at_most_one_call |= self.text.call_format() == CallFormat::Bare;
        // One would cut the call, or match the tags around it.
        if generate.form.must_call {
            generate.stop.clear();
        }
        let splitter = Splitter::new(thinking, self.text.call_format(), &generate.form);
        let mut guide = None;
        if generate.form.is_enforced() {
            let (grammars, form) = (self.grammars.clone(), generate.form);
            let (made, mask) = self
                .off_thread(form.bytes(), move || grammars.guide(&form, thinking))
                .await?;
            prompts
                .iter_mut()
                .for_each(|prompt| prompt.request.extras.logits.mask = Some(mask.clone()));
            guide = Some(made);
        }
        Ok(Job {
            prompts,
            n,
            is_chat,
            only_echoes: max_tokens == 0,
            streamed: generate.streamed,
            stop: generate.stop,
            splitter,
            guide,
        })
    }
}

impl Generate {
    /// Gives `n`, `min_tokens` and `max_tokens`.
    fn check(&self) -> Result<(usize, usize, usize), Error> {
        let most = CHOICES / self.inputs.len().max(1);
        let n = within(
            "n",
            self.n,
            1..=most as i64,
            &format!("from 1 to {most}, for a limit of {CHOICES} choices in all"),
        )?;
        let max_tokens = within(
            "max_tokens",
            self.max_tokens,
            i64::from(!self.echo)..,
            "at least 1, or 0 with echo",
        )?
        .unwrap_or(i64::MAX);
        let min_tokens = within(
            "min_tokens",
            self.min_tokens,
            0..=max_tokens,
            "from 0 to max_tokens",
        )?
        .unwrap_or(0);
        if self.form.is_enforced() && (self.ignore_eos || min_tokens > 0) {
            let field = if self.ignore_eos {
                "ignore_eos"
            } else {
                "min_tokens"
            };
            return Err(Error::invalid(
                field,
                "can't be set with a schema or an enforced tool, which decides where the answer ends",
            ));
        }
        let longest = self.stop.iter().map(String::len).max().unwrap_or(0);
        if self.stop.len() > STOP_STRINGS || longest > STOP_BYTES {
            let problem = format!(
                "has {} strings, the longest of {longest} bytes; the limit is {STOP_STRINGS} strings of {STOP_BYTES} bytes",
                self.stop.len()
            );
            return Err(Error::invalid("stop", problem));
        }
        Ok((
            n.unwrap_or(1) as usize,
            min_tokens as usize,
            max_tokens as usize,
        ))
    }

    fn attributes(&self) -> impl Iterator<Item = KeyValue> {
        let knobs = self.choosing.knobs;
        [
            self.max_tokens
                .map(|most| KeyValue::new("gen_ai.request.max_tokens", most)),
            self.n
                .map(|n| KeyValue::new("gen_ai.request.choice.count", n)),
            knobs
                .temperature
                .map(|heat| KeyValue::new("gen_ai.request.temperature", heat)),
            knobs
                .top_p
                .map(|share| KeyValue::new("gen_ai.request.top_p", share)),
        ]
        .into_iter()
        .flatten()
    }
}
