//! Tokenizing, through each upstream's own routes.

use brim_backend::{Error, ErrorKind, Input, TokenId};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::client::{Client, broken};
use super::discovery::{Facts, Kind};
use super::typed;

impl Client {
    pub async fn tokenize(
        &self,
        replica: &Facts,
        input: Input,
        add_special_tokens: bool,
    ) -> Result<Vec<TokenId>, Error> {
        let mut body = json!({"model": replica.id});
        match &input {
            Input::Tokens(tokens) => return Ok(tokens.clone()),
            Input::Text(text) => {
                (body["prompt"], body["add_special_tokens"]) =
                    (json!(text), json!(add_special_tokens))
            }
            Input::Chat(chat) => typed::add_chat(&mut body, chat),
        }
        let mut body = typed::without_unset(body);
        if replica.kind == Kind::LlamaCpp {
            let text = match input {
                Input::Text(text) => text,
                _ => self.ask(replica, "/apply-template", body, "prompt").await?,
            };
            body = json!({"model": replica.id, "content": text, "add_special": add_special_tokens});
        }
        self.ask(replica, "/tokenize", body, "tokens").await
    }

    pub async fn detokenize(&self, replica: &Facts, tokens: Vec<TokenId>) -> Result<String, Error> {
        let field = match replica.kind {
            Kind::Sglang => "text",
            Kind::LlamaCpp => "content",
            _ => "prompt",
        };
        self.ask(
            replica,
            "/detokenize",
            json!({"model": replica.id, "tokens": tokens}),
            field,
        )
        .await
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        replica: &Facts,
        route: &str,
        body: Value,
        field: &str,
    ) -> Result<T, Error> {
        if matches!(replica.kind, Kind::Ollama | Kind::Other) {
            let problem = format!("is served by {}, which has no {route}", replica.kind.name());
            return Err(Error::in_field(ErrorKind::NotFound, "model", problem));
        }
        let answer = self.json(route, Some(body)).await?;
        T::deserialize(&answer[field])
            .map_err(|_| broken(format!("answered {route} with no {field}")))
    }
}
