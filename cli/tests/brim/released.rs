//! What the release at commit 9e7712d accepted and printed. That program wrote the fixtures.

use serde_json::Value;

use crate::rig::*;

/// Figures that the release had wrong: what it gave, and what is right.
const CORRECTED: [(f64, f64); 10] = [
    // `serial_cost` is bounded by the steps that the request really had.
    (0.012890328702793925, 0.012886679020138892),
    (0.01280696055310537, 0.012776483342850269),
    (0.0005315763907025542, 0.0005293610231783439),
    // Owning: operations cost nothing unless they are given, as in a server.
    (0.5476766332161271, 0.4698641500829151),
    // A card of 24 GB has 24 × 1,024 MiB, and so a larger KV pool.
    (13.40499752208063, 13.970804813035322),
    (666.8986267235113, 695.0475394485072),
    (0.4619304732525779, 0.46063293177524206),
    (5.556294491371907, 5.568917809462972),
    (0.0086148929250395, 0.008242777312038837),
    (0.10362356431285442, 0.0996527738378205),
];

/// Fields may be added. Numbers may differ by rounding, since platforms' `exp` and `ln` do.
fn assert_keeps(now: &Value, released: &Value, path: &str) {
    match (now, released) {
        (Value::Object(now), Value::Object(released)) => {
            for (key, value) in released {
                assert!(now.contains_key(key), "{path}.{key} is gone");
                assert_keeps(&now[key], value, &format!("{path}.{key}"));
            }
        }
        (Value::Array(now), Value::Array(released)) => {
            assert_eq!(now.len(), released.len(), "{path}");
            for (now, released) in now.iter().zip(released) {
                assert_keeps(now, released, path);
            }
        }
        (Value::Number(now), Value::Number(released)) => {
            let [now, released] = [now, released].map(|number| number.as_f64().unwrap());
            let corrected = CORRECTED.iter().find(|(was, _)| *was == released);
            let released = corrected.map_or(released, |(_, right)| *right);
            let is_near = (now - released).abs() <= 1e-9 * released.abs();
            assert!(is_near, "{path} is {now}, and was {released}");
        }
        _ => assert_eq!(now, released, "{path}"),
    }
}

#[test]
fn released_configs_workloads_and_profiles_give_the_same_json() {
    for line in include_str!("../fixtures/9e7712d/outputs.jsonl").lines() {
        let run: Value = serde_json::from_str(line).unwrap();
        let command = run["command"].as_str().unwrap();
        let words: Vec<_> = command.split(' ').collect();
        assert_keeps(&json(&[&words, &["--json"]]), &run["output"], command);
    }
}

#[test]
fn every_released_flag_and_variable_is_still_there() {
    for line in include_str!("../fixtures/9e7712d/flags.txt").lines() {
        let (command, names) = line.split_once(' ').unwrap();
        let help = printed(&[&[command, "--help"]]);
        let words: Vec<_> = help.split([' ', '\n', '=', '[', ']']).collect();
        for name in names.split(' ') {
            assert!(words.contains(&name), "brim {command} lacks {name}");
        }
    }
}
