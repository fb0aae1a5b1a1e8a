use brim_loadtest::*;

use crate::mock::*;

const CLEAN: &str = "TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:58.500,1374,44
2023-11-16 23:59:59.250,96,109
2023-11-17 00:00:01.000,879,55
";

fn replay(trace: Trace, speed: f64) -> Workload {
    Workload {
        extent: Extent::Requests(trace.len()),
        source: Source::Trace(trace.into(), group()),
        arrivals: Arrivals::Replay { speed },
        ..one_by_one(0)
    }
}

fn parse(text: &str) -> Trace {
    Trace::parse("trace", text).unwrap()
}

#[test]
fn a_trace_has_its_totals_and_can_be_cut_and_scaled() {
    let totals = |trace, speed| {
        let totals = replay(trace, speed).totals().unwrap();
        (
            totals.requests,
            totals.prompt_tokens,
            totals.output_tokens,
            totals.span_seconds,
        )
    };
    assert_eq!(totals(parse(CLEAN), 1.0), (3, 2349, 208, 2.5));
    let cut = parse(CLEAN)
        .window("0.5:".parse().unwrap())
        .unwrap()
        .scale_lengths(0.1);
    assert_eq!(totals(cut, 0.5), (2, 98, 17, 3.5));
    assert_eq!(
        replay(parse(CLEAN), 1.0)
            .at_rate(4.0)
            .totals()
            .unwrap()
            .span_seconds,
        0.5
    );
    assert!(
        parse(CLEAN)
            .window("9:10".parse().unwrap())
            .unwrap_err()
            .to_string()
            .contains("spans 2 s")
    );
}

#[test]
fn a_trace_as_a_spreadsheet_saves_it_is_the_same_trace() {
    let dates = |first: &str, second: &str| {
        CLEAN
            .replace("2023-11-16", first)
            .replace("2023-11-17", second)
    };
    let lines: Vec<_> = CLEAN.lines().collect();
    for saved in [
        CLEAN
            .replace(',', ";")
            .replace('.', ",")
            .replace("1374", "1.374")
            .replace('\n', "\r\n"),
        CLEAN
            .replace(',', "\t")
            .replace("96", "96.0")
            .replace("879", "8.79E+02"),
        CLEAN
            .replace("1374", "\"1,374\"")
            .replace("TIMESTAMP,ContextTokens", " Timestamp ,context_tokens"),
        format!(
            "Trace, November,\n,,\n\n{}\n,,\n\n",
            CLEAN.replace('\n', ",\n\n")
        ),
        [lines[0], lines[3], lines[1], lines[2]].join("\n"),
        CLEAN
            .replace(" 23", "T23")
            .replace(" 00:00:01.000", "T01:00:01+01:00"),
        dates("11/16/2023", "11/17/2023")
            .replace("23:59:58.500", "11:59:58.5 PM")
            .replace("00:00:01.000", "12:00:01 am"),
        dates("16.11.2023", "17.11.2023"),
        dates("16-Nov-23", "17-Nov-23"),
        dates("2023/11/16", "2023/11/17"),
    ] {
        assert_eq!(
            Trace::parse("trace", &saved).map_err(|error| format!("{error:#}")),
            Ok(parse(CLEAN)),
            "{saved}"
        );
    }
}

#[test]
fn a_byte_order_mark_is_no_part_of_the_header() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}{\"prompt\": \"a\"}").unwrap();
    assert_eq!(Trace::read(file.path()).unwrap().len(), 1);
}

#[test]
fn what_is_wrong_or_ambiguous_is_named_with_its_line() {
    let ambiguous = CLEAN
        .replace("2023-11-16", "01/02/2023")
        .replace("2023-11-17", "02/02/2023");
    for (text, words) in [
        (ambiguous, ["line 4", "day-first or month-first"]),
        (CLEAN.replace(":59.250", ""), ["line 3", "lost its seconds"]),
        (
            CLEAN.replace("2023-11-16 23:59:59.250", "59:59.3"),
            ["line 3", "yyyy-mm-dd"],
        ),
        (CLEAN.replace("11-17", "13-17"), ["line 4", "not a date"]),
        (
            CLEAN.replace("96", "9.6").replace('\n', "\r\n\r\n"),
            ["line 5", "ContextTokens is \"9.6\""],
        ),
        (CLEAN.replace("1374", "1,374"), ["line 2", "more cells"]),
        (CLEAN.replace(",55", ""), ["line 4", "GeneratedTokens"]),
        (
            CLEAN.replace("GeneratedTokens", "Out"),
            ["header", "GeneratedTokens"],
        ),
        (
            "Title\n{\"prompt\": \"a\"}".into(),
            ["line 1", "JSON object"],
        ),
        (
            "{\"prompt\": \"a\"}\n\n{\"prompt\": \"a\", \"timestamp\": 5}".into(),
            ["line 3", "timestamp"],
        ),
        (
            "{\"input_length\": -4, \"output_length\": 1}".into(),
            ["line 1", "input_length is -4"],
        ),
    ] {
        let error = format!("{:#}", Trace::parse("trace", &text).unwrap_err());
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    }
}

#[tokio::test]
async fn equal_hash_ids_give_equal_prefixes_at_any_scale() {
    let trace = parse(
        r#"{"timestamp": 2, "input_length": 1100, "output_length": 8, "hash_ids": [0, 1, 2]}

        {"Timestamp": 0, "input_length": 1400, "output_length": 80, "hash_ids": [0, 1, 3]}"#,
    );
    let mock = Mock::start(1, |_| one_token_after(0)).await;
    mock.measure(replay(trace.scale_lengths(0.125), 1.0)).await;
    let [first, second] = &mock.prompts()[..] else {
        panic!()
    };
    assert_eq!((first.len(), second.len()), (175, 138));
    assert!(first[..128] == second[..128] && first[128..138] != second[128..]);
    assert_eq!(mock.seen.lock().unwrap()[0].1["max_tokens"], 10);
}

#[tokio::test]
async fn real_prompts_are_sent_as_they_are_behind_a_fresh_tag() {
    let trace = parse(
        "{\"prompt\": \"Once\", \"max_tokens\": 7}\n{\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}]}",
    );
    let mock = Mock::start(1, |_| one_token_after(0)).await;
    mock.measure(Workload {
        source: Source::Trace(trace.into(), group()),
        ..one_by_one(3)
    })
    .await;
    let seen = mock.seen.lock().unwrap();
    let [text, chat, again] = [0, 1, 2].map(|index| &seen[index].1);
    assert!(
        text["prompt"].as_str().unwrap().ends_with("] Once") && text["prompt"] != again["prompt"]
    );
    assert!(
        chat["messages"][0]["content"]
            .as_str()
            .unwrap()
            .ends_with("] Hi")
    );
    assert!(text["max_tokens"] == 7 && chat["max_tokens"] == 4 && chat["ignore_eos"] == false);
}

#[test]
fn a_burstgpt_trace_counts_its_time_in_seconds() {
    let clean = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type
5,ChatGPT,472,18,490,Conversation log
45.5,GPT-4,1087,0,1087,API log
1205,ChatGPT,417,276,693,API log
";
    let totals = replay(parse(clean), 1.0).totals().unwrap();
    assert_eq!(
        (
            totals.prompt_tokens,
            totals.output_tokens,
            totals.span_seconds
        ),
        (1976, 295, 1200.0)
    );
    let semicolons = clean.replace(',', ";");
    for saved in [
        clean.replace("1205", "\"1,205\""),
        clean.replace("1205", "1.205E+03"),
        format!("[Draft] January\n{clean}"),
        semicolons.replace('.', ",").replace("1205", "1.205"),
        semicolons.replace("1205", "1 205"),
    ] {
        assert_eq!(parse(&saved), parse(clean), "{saved}");
    }
    for (saved, words) in [
        (
            semicolons.replace("45.5", "45").replace("1205", "1.205"),
            "line 4: Timestamp is 1.205, which could be",
        ),
        (
            clean.replace("45.5", "noon"),
            "line 3: Timestamp is \"noon\"",
        ),
    ] {
        let error = Trace::parse("trace", &saved).unwrap_err().to_string();
        assert!(error.starts_with(words), "{error}");
    }
}

#[test]
fn hash_ids_may_be_text_or_have_a_point() {
    let with = |ids| {
        let line = format!(r#"{{"input_length": 1024, "output_length": 1, "hash_ids": {ids}}}"#);
        Trace::parse("trace", &line).map_err(|error| format!("{error:#}"))
    };
    assert_eq!(with(r#"[7.0, "8"]"#).unwrap(), with("[7, 8]").unwrap());
    assert!(with("[7.5]").unwrap_err().contains("hash_ids holds 7.5"));
}
