//! Mutated requests. `BRIM_FUZZ_ROUNDS` makes a longer run.

use serde_json::{Value, json};

use crate::rig::*;
use crate::tokenizers::bytes;

pub const SPLICES: [&str; 16] = [
    "\"",
    "\\",
    "[",
    "]",
    "{",
    "}",
    ",",
    "null",
    "-1",
    "1e999",
    "18446744073709551616",
    "\\ud800",
    "\u{feff}",
    "語",
    "<go>",
    "[[]]",
];

fn odd_value(random: &mut fastrand::Rng) -> Value {
    let values = json!([null, true, 0, -1, 1, 2, 271, 272, 0.5, -1e30, 1e30, i64::MAX, i64::MIN, u64::MAX, "", "é<s>", "none", "required", [], [[]], [0], [""], {}, {"0": -100}]);
    random.choice(values.as_array().unwrap()).unwrap().clone()
}

pub fn mutate(value: &mut Value, random: &mut fastrand::Rng) {
    let inner = match value {
        _ if random.u8(..5) == 0 => None,
        Value::Array(items) => random.choice(items),
        Value::Object(fields) => random.choice(fields.values_mut()),
        _ => None,
    };
    match inner {
        Some(inner) => mutate(inner, random),
        None => *value = odd_value(random),
    }
}

#[tokio::test]
async fn no_mutation_of_a_request_is_a_server_error() {
    let (server, client) = (
        start(&bytes("<think>a</think><tool_call>{\"name\": \"f\"}")).await,
        client(),
    );
    let seeds: Vec<(String, Value)> = serde_json::from_str(include_str!("requests.json")).unwrap();
    let rounds = std::env::var("BRIM_FUZZ_ROUNDS").map_or(4000, |rounds| rounds.parse().unwrap());
    let (mut random, mut answered) = (fastrand::Rng::with_seed(rounds), 0);
    for _ in 0..rounds {
        let (route, mut request) = random.choice(&seeds).unwrap().clone();
        (0..random.u8(..3)).for_each(|_| mutate(&mut request, &mut random));
        let mut body = request.to_string().into_bytes();
        if random.u8(..4) == 0 {
            let start = random.usize(..body.len());
            let end = body.len().min(start + random.usize(..4));
            body.splice(
                start..end,
                random
                    .choice(SPLICES)
                    .unwrap()
                    .bytes()
                    .take(random.usize(1..30)),
            );
        }
        let header = *random
            .choice(&[
                "x-slo-ttft-ms",
                "traceparent",
                "authorization",
                "x-api-key",
                "x-claude-code-session-id",
                "x-brim-tenant",
                "x-request-id",
                "x-other",
            ])
            .unwrap();
        let sent = client
            .post(format!("{}{route}", server.http))
            .header(header, random.choice(SPLICES).unwrap().as_bytes());
        let response = sent.body(body.clone()).send().await.unwrap();
        let (status, text) = (response.status(), response.text().await.unwrap());
        assert!(
            !status.is_server_error()
                && !text.contains("server_error")
                && !text.contains("api_error"),
            "{} gave {text}",
            String::from_utf8_lossy(&body)
        );
        answered += u64::from(status == 200);
    }
    assert!(answered > rounds / 5, "only {answered} got past the checks");
    server.assert_empty().await;
}
