use brim_gguf::{Header, SamplingDefaults, TensorInfo, Value};

use crate::file::*;

#[test]
fn every_type_of_value_is_read_in_versions_2_and_3() {
    let minus_two = |width| (-2_i64).to_le_bytes()[..width].to_vec();
    let cases = [
        (Raw(0, minus_two(1)), Value::Unsigned(254)),
        (Raw(1, minus_two(1)), Value::Signed(-2)),
        (Raw(2, minus_two(2)), Value::Unsigned(65_534)),
        (Raw(3, minus_two(2)), Value::Signed(-2)),
        (Raw(4, minus_two(4)), Value::Unsigned(4_294_967_294)),
        (Raw(5, minus_two(4)), Value::Signed(-2)),
        (Raw(5, vec![7, 0, 0, 0]), Value::Signed(7)),
        (float(0.5), Value::Float(0.5)),
        (flag(true), Value::Bool(true)),
        (text("é"), Value::String("é".into())),
        (text(b"a\xff"), Value::String("a\u{fffd}".into())),
        (
            list([list([number(3)])]),
            Value::List(vec![Value::List(vec![Value::Unsigned(3)])]),
        ),
        (Raw(10, minus_two(8)), Value::Unsigned(u64::MAX - 1)),
        (Raw(11, minus_two(8)), Value::Signed(-2)),
        (Raw(12, 0.1_f64.to_le_bytes().into()), Value::Float(0.1)),
    ];
    for (raw, value) in cases {
        let mut bytes = File::default().with("a", raw).with("b", number(9)).bytes();
        for version in [2, 3] {
            bytes[4] = version;
            let metadata = parse(&bytes).unwrap().metadata;
            assert_eq!(
                (&metadata["a"], metadata["b"].as_usize()),
                (&value, Some(9))
            );
        }
    }
    assert_eq!(Value::Signed(-2).as_usize(), None);
}

#[test]
fn offsets_count_from_the_start_of_the_file() {
    // The header has 65 bytes, and 98 with the key.
    let plain = File::default().tensor("t", &[64, 3], 39, 256);
    let aligned = plain.clone().with("general.alignment", number(256));
    for (file, offset) in [(plain, 96 + 256), (aligned, 256 + 256)] {
        let tensor = TensorInfo {
            name: "t".into(),
            dims: vec![64, 3],
            kind: 39,
            offset,
        };
        let header = Header::read(saved(&file.bytes()).path()).unwrap();
        assert_eq!(header.tensors, [tensor]);
    }
}

#[test]
fn a_header_cut_anywhere_is_called_cut_off() {
    let bytes = sentence_piece().tensor("t", &[32], 0, 0).bytes();
    parse(&bytes).unwrap();
    for length in 1..bytes.len() {
        assert_refused(parse(&bytes[..length]), "cut off");
    }
}

#[test]
fn a_file_of_another_kind_is_named() {
    let cases: [(&[u8], _); 7] = [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<html>", "not a GGUF file: it starts with \"<htm\""),
        (b"tjgg\x03\0\0\0", "GGML format"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version is 1"),
        (b"GGUF\x04\0\0\0", "version is 4"),
    ];
    for (bytes, cause) in cases {
        let file = saved(bytes);
        assert_refused(Header::read(file.path()), cause);
        assert_refused(Header::read(file.path()), file.path().to_str().unwrap());
    }
    assert_refused(Header::read(&std::env::temp_dir()), "not a file");
}

#[test]
fn damage_is_named_however_large_the_file() {
    let empty = File::default;
    let key = |key: &str, value| empty().with(key, value).bytes();
    let tensor = |dims: &[u64], offset| empty().tensor("t", dims, 0, offset);
    let changed = |mut bytes: Vec<u8>, at: usize, to| {
        bytes[at] = to;
        bytes
    };
    let nested = (0..5).fold(number(1), |inner, _| list([inner]));
    let long_text = Raw(8, (1_u64 << 30).to_le_bytes().into());
    let two_keys = empty().with("b", number(1)).with("c", number(1));
    let cases = [
        (changed(empty().bytes(), 11, 1), "16777216 tensors"),
        (changed(empty().bytes(), 19, 1), "16777216 metadata keys"),
        (changed(key("a", number(1)), 27, 1), "a name has 16777217"),
        (changed(two_keys.bytes(), 32, b'c'), "the key c twice"),
        (key("a", Raw(13, vec![])), "no value type 13"),
        (key("a", claim(0, 1 << 30)), "claim 1073741824 items"),
        (key("a", long_text), "the limit is 268435456"),
        (key("a", nested), "nested more than 4"),
        (key("tokenizer.a", text(b"\xff")), "not UTF-8"),
        (key("general.alignment", number(0)), "not a power of two"),
        (
            key("general.alignment", text("8")),
            "alignment is not valid",
        ),
        (tensor(&[1; 5], 0).bytes(), "5 dimensions"),
        (tensor(&[0, 1 << 40, 1 << 40], 0).bytes(), "too many"),
        (tensor(&[1], 8).bytes(), "can't be at offset 8"),
        (tensor(&[1], 1 << 63).bytes(), "can't be at offset"),
        (tensor(&[1], 0).tensor("t", &[1], 0, 32).bytes(), "t twice"),
    ];
    for (bytes, cause) in cases {
        assert_refused(Header::from_reader(&mut &bytes[..], 1 << 40), cause);
    }
}

#[test]
fn sampling_defaults_keep_their_digits() {
    let defaults = |file: &File| SamplingDefaults::of(&parse(&file.bytes()).unwrap());
    let file = File::default()
        .with("general.sampling.temp", float(0.6))
        .with("general.sampling.top_k", Raw(5, vec![0xff; 4]))
        .with("general.sampling.top_p", float(0.95))
        .with("general.sampling.penalty_repeat", float(1.05));
    let expected = SamplingDefaults {
        temperature: Some(0.6),
        top_k: Some(-1),
        top_p: Some(0.95),
        min_p: None,
        repetition_penalty: Some(1.05),
    };
    assert_eq!(defaults(&file).unwrap(), expected);
    let wrong = file.with("general.sampling.min_p", text("low"));
    assert_refused(defaults(&wrong), "general.sampling.min_p is not valid");
}
