//! The model's chat template, rendered as transformers renders it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use minijinja::value::merge_maps;
use minijinja::{Environment, ErrorKind, context};
use regex::Regex;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::markup::{Reasoning, THINK, ToolCallFormat};
use crate::python;

const NAME: &str = "chat template";
const NAME_FOR_TOOLS: &str = "chat template for tools";
/// The most instructions in one rendering: 200 for each of the most messages.
const FUEL: u64 = 2_000_000;

pub struct Template {
    environment: Environment<'static>,
    /// `bos_token` and the like.
    special_tokens: minijinja::Value,
    pub call_format: ToolCallFormat,
    has_think_tags: bool,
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
        let Some(source) = read("chat_template.jinja")?.or(in_config("default").map(Into::into))
        else {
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
        let template = Self::new(
            &source,
            for_tools.as_deref().unwrap_or(&source),
            &special_tokens,
        );
        template
            .map(Some)
            .with_context(|| format!("can't use the chat template in {}", folder.display()))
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
        environment.set_formatter(|out, _, value| Ok(out.write_str(&python::to_str(value))?));
        environment.add_filter("string", python::to_str);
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
            call_format: ToolCallFormat::of_template(for_tools),
            has_think_tags: THINK.iter().any(|tag| source.contains(tag)),
        })
    }

    /// The error is the template's own message, where it raised one.
    pub fn render(
        &self,
        messages: &[impl Serialize],
        tools: Option<&[Value]>,
        variables: &Map<String, Value>,
    ) -> Result<(String, Reasoning), String> {
        let fallbacks = context! { documents => (), ..self.special_tokens.clone() };
        let variables = context! { messages, tools, add_generation_prompt => true, ..merge_maps([fallbacks, minijinja::Value::from_serialize(variables)]) };
        let template = self.environment.get_template(if tools.is_some() {
            NAME_FOR_TOOLS
        } else {
            NAME
        });
        let rendered = template
            .and_then(|template| template.render(variables))
            .map(|prompt| {
                let reasoning = match prompt.trim_end() {
                    end if !self.has_think_tags || end.ends_with(THINK[1]) => Reasoning::Never,
                    end if end.ends_with(THINK[0]) => Reasoning::Begun,
                    _ => Reasoning::Maybe,
                };
                (prompt, reasoning)
            });
        rendered.map_err(|error| match error.detail() {
            _ if error.kind() == ErrorKind::OutOfFuel => {
                format!("the chat template is over the limit of {FUEL} steps on them")
            }
            Some(detail) => format!("the chat template refused them: {detail}"),
            None => format!("the chat template failed: {error}"),
        })
    }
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
        Template::new(source, source, special_tokens)
            .unwrap()
            .render(messages, None, &Map::new())
            .unwrap()
            .0
    }

    #[test]
    fn templates_render_as_in_transformers() {
        let fixture: Value =
            serde_json::from_str(include_str!("../tests/fixtures/templates.json")).unwrap();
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
