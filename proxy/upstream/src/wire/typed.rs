//! Writes a request that came through another API in OpenAI's. What OpenAI lacks has vLLM's names.

use brim_backend::{Chat, ChatEnding, Constraint, Input, Message, Request};
use serde_json::{Map, Value, json};

/// Whether it is a chat, and its body.
pub fn body(request: &Request) -> (bool, Vec<u8>) {
    let (sampling, format) = (&request.sampling, &request.format);
    let mut body = json!({
        "n": request.n,
        "max_tokens": request.max_tokens,
        "min_tokens": request.min_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "logit_bias": sampling.logit_bias,
        "allowed_token_ids": sampling.allowed_token_ids,
        "bad_words": sampling.bad_words,
        // Upstreams take a signed number.
        "seed": sampling.seed.map(|seed| seed as i64),
        "echo": request.echo.then_some(true),
        "prompt_logprobs": request.prompt_logprobs,
        "add_special_tokens": request.add_special_tokens,
        "truncate_prompt_tokens": request.truncation.map(|truncation| truncation.tokens),
        "truncation_side": request.truncation.filter(|truncation| truncation.keeps_start).map(|_| "right"),
        "stop": request.stop,
        "stop_token_ids": request.stop_token_ids,
        "include_stop_str_in_output": request.include_stop.then_some(true),
        "skip_special_tokens": request.keep_special_tokens.then_some(false),
        "ignore_eos": request.ignore_eos.then_some(true),
        "cache_salt": request.cache_salt,
        "user": (!request.user.is_empty()).then_some(&request.user),
    });
    match &format.constraint {
        None => {}
        Some(Constraint::Json(schema)) => {
            body["response_format"] =
                json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
        }
        Some(Constraint::Regex(regex)) => body["structured_outputs"] = json!({"regex": regex}),
        Some(Constraint::Choice(choice)) => body["structured_outputs"] = json!({"choice": choice}),
        Some(Constraint::Grammar(grammar)) => {
            body["structured_outputs"] = json!({"grammar": grammar})
        }
    }
    let is_chat = matches!(request.inputs[..], [Input::Chat(_)]);
    match &request.inputs[..] {
        [Input::Chat(chat)] => {
            add_chat(&mut body, chat);
            (body["logprobs"], body["top_logprobs"]) = (
                json!(sampling.logprobs.map(|_| true)),
                json!(sampling.logprobs),
            );
            add_tool_choice(&mut body, request);
        }
        [one] => (body["prompt"], body["logprobs"]) = (prompt(one), json!(sampling.logprobs)),
        all => {
            (body["prompt"], body["logprobs"]) =
                (all.iter().map(prompt).collect(), json!(sampling.logprobs))
        }
    }
    (is_chat, without_unset(body).to_string().into())
}

/// Some upstreams refuse a field that they don't know, even an empty one.
pub fn without_unset(mut body: Value) -> Value {
    let is_unset = |value: &Value| {
        value.is_null()
            || value.as_array().is_some_and(Vec::is_empty)
            || value.as_object().is_some_and(Map::is_empty)
    };
    if let Some(fields) = body.as_object_mut() {
        fields.retain(|_, value| !is_unset(value));
    }
    body
}

fn prompt(input: &Input) -> Value {
    match input {
        Input::Text(text) => json!(text),
        Input::Tokens(tokens) => json!(tokens),
        Input::Chat(_) => Value::Null,
    }
}

pub fn add_chat(body: &mut Value, chat: &Chat) {
    body["messages"] = chat.messages.iter().map(message).collect();
    body["tools"] = json!(chat.tools);
    body["chat_template_kwargs"] = json!(chat.template_kwargs);
    body["add_generation_prompt"] =
        json!((chat.ending != ChatEnding::GenerationPrompt).then_some(false));
    body["continue_final_message"] =
        json!((chat.ending == ChatEnding::ContinueFinalMessage).then_some(true));
}

/// A call's arguments go as a string, and not as the object that templates take.
fn message(message: &Message) -> Value {
    let mut json = json!(message);
    let calls = json.get_mut("tool_calls").and_then(Value::as_array_mut);
    for arguments in calls
        .into_iter()
        .flatten()
        .filter_map(|call| call.pointer_mut("/function/arguments"))
    {
        if !arguments.is_string() {
            *arguments = arguments.to_string().into();
        }
    }
    json
}

fn add_tool_choice(body: &mut Value, Request { format, .. }: &Request) {
    if format.tools.is_empty() {
        return;
    }
    let named = |name: &str| json!({"type": "function", "function": {"name": name}});
    let mode = if format.must_call { "required" } else { "auto" };
    body["tool_choice"] = match (&format.tools[..], format.shows_other_tools) {
        (_, false) => mode.into(),
        ([only], true) if format.must_call => named(&only.name),
        (tools, true) => {
            let tools = Vec::from_iter(tools.iter().map(|tool| named(&tool.name)));
            json!({"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}})
        }
    };
    body["parallel_tool_calls"] = json!(format.at_most_one_call.then_some(false));
}
