//! Which of a repository's files `REPO:QUANT` means.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail};
use brim_gguf::{is_gguf, parts, split_name};

/// A file that holds a model, or the first part of one.
struct Candidate<'a> {
    file: &'a str,
    /// Its name in upper case, with no folder, part number or extension.
    stem: String,
    is_split: bool,
}

fn candidates(files: &[String]) -> Vec<Candidate<'_>> {
    let mut found = Vec::from_iter(files.iter().filter_map(|file| {
        let path = Path::new(file);
        let stem = path.file_stem()?.to_str()?;
        let split = split_name(stem);
        let stem = split.map_or(stem, |(start, _)| start).to_uppercase();
        // The first is a vision encoder, and the second statistics for quantising.
        let is_other =
            stem.contains("MMPROJ") || (stem.contains("IMATRIX") && quant_in(&stem).is_none());
        (is_gguf(path) && !is_other && parts(path)[0] == path).then_some(Candidate {
            file,
            stem,
            is_split: split.is_some(),
        })
    }));
    found.sort_by_key(|candidate| (candidate.is_split, candidate.file));
    found.dedup_by_key(|candidate| candidate.file);
    found
}

/// The last word that starts as the name of a type does, such as `Q4_K_M`.
fn quant_in(stem: &str) -> Option<&str> {
    let starts_a_type = |text: &&str| {
        ["Q", "IQ", "TQ", "F", "FP", "BF", "MXFP", "NVFP"]
            .iter()
            .any(|start| {
                (text.strip_prefix(start)).is_some_and(|rest| rest.starts_with(char::is_numeric))
            })
    };
    stem.rsplit(['-', '.']).find_map(|word| {
        let after_underscores = word.match_indices('_').map(|(at, _)| &word[at + 1..]);
        [word]
            .into_iter()
            .chain(after_underscores)
            .find(starts_a_type)
    })
}

/// What may follow the colon, in words. `None` if there is no model among the files.
pub fn choices(files: &[String]) -> Option<String> {
    let candidates = candidates(files);
    let names = (candidates.iter()).map(|each| quant_in(&each.stem).unwrap_or(each.file));
    let names = Vec::from_iter(BTreeSet::from_iter(names));
    (!names.is_empty()).then(|| names.join(", "))
}

/// `quant` is a type, the end of a file's name, or all of it.
pub fn choose(repository: &str, files: &[String], quant: &str) -> Result<String> {
    let (mut found, upper) = (candidates(files), quant.to_uppercase());
    if let Some(named) = found.iter().find(|each| each.file.to_uppercase() == upper) {
        return Ok(named.file.into());
    }
    found.retain(|each| {
        quant_in(&each.stem) == Some(&upper)
            || format!("-{}", each.stem).ends_with(&format!("-{upper}"))
    });
    // Some repositories have one model both whole and split.
    let is_one_model = |first: &Candidate| {
        (found[1..].iter())
            .all(|other| other.stem == first.stem && other.is_split && !first.is_split)
    };
    match (found.first(), choices(files)) {
        (Some(first), _) if is_one_model(first) => Ok(first.file.into()),
        (Some(_), _) => bail!(
            "{repository} has several files for {quant}; put one of these after the colon: {}",
            Vec::from_iter(found.iter().map(|each| each.file)).join(", ")
        ),
        (None, Some(choices)) => {
            bail!("{repository} has no GGUF file for {quant}; it has {choices}")
        }
        (None, None) => bail!("{repository} has no GGUF files; leave out :{quant}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_picks_its_one_file_however_that_is_named() {
        let files = [
            "README.md",
            "mmproj-F16.gguf",
            "imatrix.gguf",
            "m-BF16.gguf",
            "m.Q6_K.GGUF",
            "m-Q6_K_L.gguf",
            "m_iq4_nl.gguf",
            "m-q4_0-imat.gguf",
            "m-q5_0-00001-of-00002.gguf",
            "m-q5_0.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
            "m-Q2_K.gguf",
            "m-UD-Q2_K.gguf",
        ]
        .map(String::from);
        let chosen = |quant| choose("r", &files, quant).unwrap_or_else(|error| error.to_string());
        for (quant, expected) in [
            ("q6_k", "m.Q6_K.GGUF"),
            ("IQ4_NL", "m_iq4_nl.gguf"),
            ("Q4_0", "m-q4_0-imat.gguf"),
            ("Q5_0", "m-q5_0.gguf"),
            ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
            ("UD-Q2_K", "m-UD-Q2_K.gguf"),
            ("m-q2_k.gguf", "m-Q2_K.gguf"),
            (
                "Q2_K",
                "r has several files for Q2_K; put one of these after the colon: m-Q2_K.gguf, m-UD-Q2_K.gguf",
            ),
            (
                "F16",
                "r has no GGUF file for F16; it has BF16, IQ4_NL, Q2_K, Q4_0, Q5_0, Q6_K, Q6_K_L, Q8_0",
            ),
        ] {
            assert_eq!(chosen(quant), expected);
        }
    }
}
