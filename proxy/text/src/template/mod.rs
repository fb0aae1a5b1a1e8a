//! The model's chat template, rendered as transformers renders it.

mod history;
mod shown;

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use brim_backend::{Chat, ChatEnding};
use minijinja::value::merge_maps;
use minijinja::{Environment, ErrorKind, context};
use regex::Regex;
use serde_json::Value;

use crate::markup::{Markup, Reasoning};
use crate::python;
use shown::Shown;

const NAME: &str = "chat template";
const NAME_FOR_TOOLS: &str = "chat template for tools";
/// The most instructions in one rendering: 200 for each of the most messages.
const FUEL: u64 = 2_000_000;
/// Marks the end of a message that is to be continued. Its space shows whether the template trims.
const CONTINUE_HERE: &str = "brim-continues-here ";

thread_local! {
    /// By the rendering on this thread. A loop can print one large value many times.
    static PRINTED_BYTES: Cell<usize> = const { Cell::new(0) };
}

pub struct Template {
    environment: Environment<'static>,
    /// `bos_token` and the like.
    special_tokens: minijinja::Value,
    pub markup: Markup,
    shown: Shown,
}

impl Template {
    /// `None` for a model that has no template.
    pub fn load(folder: &Path) -> Result<Option<Self>> {
        let read = |name: &str| {
            let path = folder.join(name);
            let text = path
                .exists()
                .then(|| std::fs::read_to_string(&path))
                .transpose();
            text.with_context(|| {
                format!("can't read {}; download or copy it again", path.display())
            })
        };
        let read_json = |name: &str| {
            let text = read(name)?.unwrap_or("{}".into());
            serde_json::from_str::<Value>(text.trim_start_matches('\u{feff}')).with_context(|| {
                format!(
                    "{} is cut off or not valid; download or copy it again",
                    folder.join(name).display()
                )
            })
        };
        let config = read_json("tokenizer_config.json")?;
        let in_config = |name: &str| match &config["chat_template"] {
            Value::Array(named) => (named.iter().find(|entry| entry["name"] == name))
                .and_then(|entry| entry["template"].as_str()),
            single => single.as_str().filter(|_| name == "default"),
        };
        let of_processor = read_json("chat_template.json")?;
        let in_json = in_config("default").or(of_processor["chat_template"].as_str());
        let Some(source) = read("chat_template.jinja")?.or(in_json.map(Into::into)) else {
            return Ok(None);
        };
        let for_tools = read("additional_chat_templates/tool_use.jinja")?
            .or(in_config("tool_use").map(Into::into));

        let mut special_tokens = BTreeMap::new();
        for file in [read_json("special_tokens_map.json")?, config] {
            for (key, value) in file.as_object().into_iter().flatten() {
                if let Some(token) = value.as_str().or(value["content"].as_str())
                    && key.ends_with("_token")
                {
                    special_tokens.insert(key.clone(), token.to_owned());
                }
            }
        }
        Self::probed(&source, for_tools.as_deref(), &special_tokens)
            .map(Some)
            .with_context(|| format!("can't use the chat template in {}", folder.display()))
    }

    /// `for_tools` serves the chats that have tools.
    pub fn probed(
        source: &str,
        for_tools: Option<&str>,
        special_tokens: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let mut template = Self::new(source, for_tools.unwrap_or(source), special_tokens)?;
        template.probe()?;
        Ok(template)
    }

    fn new(
        source: &str,
        for_tools: &str,
        special_tokens: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_fuel(Some(FUEL));
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_formatter(|out, _, value| {
            let text = python::to_str(value)?;
            PRINTED_BYTES.set(PRINTED_BYTES.get() + text.len());
            python::check_length(PRINTED_BYTES.get())?;
            Ok(out.write_str(&text)?)
        });
        environment.add_filter("string", python::to_str);
        environment.add_filter("upper", |value: &minijinja::Value| {
            python::to_str(value).map(|text| text.to_uppercase())
        });
        environment.add_test("iterable", |value: &minijinja::Value| {
            !value.is_none() && value.try_iter().is_ok()
        });
        environment.add_filter("tojson", python::to_json);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|error| {
                minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string())
            })
        });
        environment.add_template_owned(NAME, as_minijinja(source)?)?;
        environment.add_template_owned(NAME_FOR_TOOLS, as_minijinja(for_tools)?)?;
        Ok(Self {
            environment,
            special_tokens: minijinja::Value::from_serialize(special_tokens),
            markup: Markup::of_template(source, for_tools),
            shown: Shown::default(),
        })
    }

    /// Renders small chats, to learn what the template shows and whether it can run at all.
    fn probe(&mut self) -> Result<()> {
        let chat = Chat {
            messages: vec![history::plain("user", "Hi".into())],
            ..Chat::default()
        };
        if let Err(error) = self.render(&chat)
            && is_unknown_name(&error)
        {
            return Err(error.into());
        }
        self.shown = Shown::probe(chat, |chat| {
            let rendered = self.render(chat).inspect_err(|error| {
                if is_unknown_name(error) {
                    tracing::warn!("the chat template can't show tools, so brim will: {error}");
                }
            });
            rendered.ok()
        });
        Ok(())
    }

    /// The error is the template's own message, where it raised one.
    pub fn prompt(&self, chat: &Chat) -> Result<(String, Reasoning), String> {
        let mut chat = Cow::Borrowed(chat);
        let continues = chat.ending == ChatEnding::ContinueFinalMessage;
        let mut continued = None;
        if continues && let Some(last) = chat.to_mut().messages.last_mut() {
            continued = Some(last.content.clone());
            last.content += CONTINUE_HERE;
        }
        self.shown.adapt(&mut chat, self.markup);
        let mut prompt = self
            .render_or_repair(chat)
            .map_err(|error| match error.detail() {
                _ if error.kind() == ErrorKind::OutOfFuel => {
                    format!("the chat template is over the limit of {FUEL} steps on them")
                }
                Some(detail) => format!("the chat template refused them: {detail:.400}"),
                None => format!("the chat template failed: {error}"),
            })?;
        if continues {
            let end = (prompt.rfind(CONTINUE_HERE.trim_end())).ok_or(
                "the chat template leaves out the final message, so it can't be continued",
            )?;
            let end = match prompt[end..].starts_with(CONTINUE_HERE) {
                true => end,
                false => prompt[..end].trim_end().len(),
            };
            prompt.truncate(end);
        }
        let reasoning = self.markup.reasoning_after(&prompt, continued.as_deref());
        Ok((prompt, reasoning))
    }

    /// If no repair helps, the error is the one for the chat as it came.
    fn render_or_repair(&self, mut chat: Cow<Chat>) -> Result<String, minijinja::Error> {
        self.render(&chat).or_else(|error| {
            let may_help = error.kind() != ErrorKind::OutOfFuel;
            let mut repairs = history::REPAIRS.iter().filter(|_| may_help);
            let repaired = repairs.find_map(|repair| {
                repair(chat.to_mut());
                self.render(&chat).ok()
            });
            repaired.ok_or(error)
        })
    }

    fn render(&self, chat: &Chat) -> Result<String, minijinja::Error> {
        let Chat {
            messages, tools, ..
        } = chat;
        let add_generation_prompt = chat.ending == ChatEnding::GenerationPrompt;
        let fallbacks = context! { documents => (), ..self.special_tokens.clone() };
        let own = minijinja::Value::from_serialize(&chat.template_kwargs);
        let variables =
            context! { messages, tools, add_generation_prompt, ..merge_maps([fallbacks, own]) };
        let name = if tools.is_some() {
            NAME_FOR_TOOLS
        } else {
            NAME
        };
        PRINTED_BYTES.set(0);
        self.environment.get_template(name)?.render(variables)
    }
}

fn is_unknown_name(error: &minijinja::Error) -> bool {
    use ErrorKind::{UnknownFilter, UnknownFunction, UnknownMethod, UnknownTest};
    matches!(
        error.kind(),
        UnknownFilter | UnknownFunction | UnknownMethod | UnknownTest
    )
}

fn as_minijinja(source: &str) -> Result<String> {
    // `generation` only marks text for training, so it becomes a block that always renders.
    let source = Regex::new(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})")?
        .replace_all(source.trim_start_matches('\u{feff}'), "${1}if true${2}");
    let source = Regex::new(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})")?
        .replace_all(&source, "${1}endif${2}");
    // Jinja reads Windows line ends as plain ones.
    Ok(source.replace("\r\n", "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(
        source: &str,
        special_tokens: &BTreeMap<String, String>,
        messages: &[Value],
    ) -> String {
        let read = |message: &Value| {
            let mut extra = message.as_object().unwrap().clone();
            let [role, content] = ["role", "content"].map(|key| extra.shift_remove(key).unwrap());
            let content = content.as_str().unwrap().into();
            let message = brim_backend::Message::new(0, role.as_str().unwrap(), content).unwrap();
            brim_backend::Message { extra, ..message }
        };
        let chat = Chat {
            messages: messages.iter().map(read).collect(),
            ..Chat::default()
        };
        let template = Template::new(source, source, special_tokens).unwrap();
        template.render(&chat).unwrap()
    }

    #[test]
    fn templates_render_as_in_transformers() {
        let fixture: Value =
            serde_json::from_str(include_str!("../../tests/fixtures/templates.json")).unwrap();
        let special_tokens = serde_json::from_value(fixture["special_tokens"].clone()).unwrap();
        for (name, case) in fixture["cases"].as_object().unwrap() {
            let rendered = render(
                case["template"].as_str().unwrap(),
                &special_tokens,
                fixture["messages"].as_array().unwrap(),
            );
            assert_eq!(rendered, case["rendered"], "{name}");
        }
    }

    #[test]
    fn strftime_now_gives_today() {
        let today = || {
            let now = jiff::Zoned::now();
            format!("{:02}/{:02}/{}", now.day(), now.month(), now.year())
        };
        let (before, rendered, after) = (
            today(),
            render("{{ strftime_now('%d/%m/%Y') }}", &BTreeMap::new(), &[]),
            today(),
        );
        assert!(rendered == before || rendered == after, "{rendered}");
    }
}
