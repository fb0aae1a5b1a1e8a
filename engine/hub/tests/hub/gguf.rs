//! Models that are named `REPO:QUANT`, or are a GGUF file.

use std::fs;
use std::path::Path;

use brim_hub::{Weights, commit_of};

use crate::mock::*;

const REPOSITORY: &str = "owner/model-GGUF";
const SINGLE: &str = "owner/model-GGUF:q4_k_m";
const SPLIT: &str = "owner/model-GGUF:Q8_0";

/// The files of the repository that are whole in a snapshot.
fn whole_files(mock: &Mock, commit: &str) -> Vec<&'static str> {
    let folder = (mock.cache.path()).join(format!("models--owner--model-GGUF/snapshots/{commit}"));
    let mut files = files(REPOSITORY, commit);
    files
        .retain(|(file, content)| fs::read(folder.join(file)).is_ok_and(|found| found == *content));
    Vec::from_iter(files.into_iter().map(|(file, _)| file))
}

#[tokio::test]
async fn only_the_chosen_parts_are_downloaded_and_they_load_again_with_no_request() {
    let split = [
        "big/m-Q8_0-00001-of-00002.gguf",
        "big/m-Q8_0-00002-of-00002.gguf",
    ];
    for (model, parts) in [(SINGLE, &["m-Q4_K_M.gguf"][..]), (SPLIT, &split)] {
        let mock = Mock::start().await;
        mock.spoil(LISTING, [Fault::Page(200), Fault::Cut].into_iter());
        let path = fetch(&mock.hub(), model).await.unwrap();
        assert!(path.ends_with(Path::new("snapshots").join(OLD).join(parts[0])));
        assert_eq!(whole_files(&mock, OLD), parts);
        assert_eq!(commit_of(&path).as_deref(), Some(OLD));

        mock.state().requests.clear();
        for hub in [mock.hub(), mock.offline()] {
            assert_eq!(fetch(&hub, model).await, Ok(path.clone()));
        }
        assert!(mock.state().requests.is_empty());
    }
}

#[tokio::test]
async fn a_model_is_refused_from_the_headers_of_its_parts() {
    let mock = Mock::start().await;
    mock.spoil(
        "big/m-Q8_0-00002-of-00002.gguf",
        [Fault::Page(200), Fault::Page(503)].into_iter(),
    );
    let refuse = |path: &Path| {
        let parts = brim_gguf::parts(path);
        let sizes = Vec::from_iter(parts.iter().map(|part| fs::read(part).unwrap().len()));
        assert_eq!(sizes, [GGUF_HEADER_BYTES; 2]);
        anyhow::bail!("too large")
    };
    let error = mock.hub().folder(SPLIT, refuse).await.unwrap_err();
    assert_eq!(error.to_string(), "too large");
    assert!(whole_files(&mock, OLD).is_empty());
}

#[tokio::test]
async fn a_branch_is_followed_only_when_it_is_named() {
    let mock = Mock::start().await;
    fetch(&mock.hub(), SINGLE).await.unwrap();
    mock.state().main = NEW;
    let named = || mock.hub().with_revision(Some("main")).unwrap();
    for (hub, model, commit) in [
        (mock.hub(), SPLIT, OLD),
        (named(), SINGLE, NEW),
        (mock.offline(), SINGLE, NEW),
    ] {
        let path = fetch(&hub, model).await.unwrap();
        assert_eq!(commit_of(&path).as_deref(), Some(commit), "{model}");
    }
    mock.script(|_| Some(Fault::Page(503)));
    let path = fetch(&named(), SINGLE).await.unwrap();
    assert_eq!(commit_of(&path).as_deref(), Some(NEW));
}

#[tokio::test]
async fn a_name_that_picks_no_file_says_what_there_is() {
    let mock = Mock::start().await;
    for (model, words) in [
        (
            REPOSITORY,
            "owner/model-GGUF:QUANT, where QUANT is one of Q4_K_M, Q8_0",
        ),
        (
            "owner/model-GGUF:F16",
            "no GGUF file for F16; it has Q4_K_M, Q8_0",
        ),
        ("owner/model:Q8_0", "has no GGUF files"),
        ("owner/gated-GGUF:Q8_0", "set HF_TOKEN"),
        (
            "owner/model-GGUF:",
            "such as owner/model or owner/model:Q4_K_M",
        ),
        ("missing.gguf", "there is no file missing.gguf"),
    ] {
        let error = fetch(&mock.hub(), model).await.unwrap_err();
        assert!(error.contains(words), "{error}");
    }
    let error = fetch(&mock.offline(), SINGLE).await.unwrap_err();
    assert!(error.contains("HF_HUB_OFFLINE"), "{error}");
}

#[tokio::test]
async fn a_gguf_model_has_one_hash_on_the_hub_in_the_cache_and_as_a_file() {
    for model in [SINGLE, SPLIT] {
        let mock = Mock::start().await;
        let hub = mock.hub();
        let header = hub.without_weights(model).await.unwrap();
        let absent = Weights::of(model, &header, false).unwrap();
        assert_eq!(
            (&absent.sha256, absent.commit.as_deref()),
            (&None, Some(OLD))
        );
        let published = hub.published_sha256(&absent).await.unwrap();

        let (cached, folder) = (
            fetch(&hub, model).await.unwrap(),
            tempfile::tempdir().unwrap(),
        );
        let copy_of = |part: &Path| folder.path().join(part.file_name().unwrap());
        for part in brim_gguf::parts(&cached) {
            fs::copy(&part, copy_of(&part)).unwrap();
        }
        let copy = fetch(&mock.offline(), copy_of(&cached).to_str().unwrap()).await;
        for path in [cached, copy.unwrap()] {
            let found = Weights::of(model, &path, false).unwrap().sha256;
            assert_eq!(found.as_ref(), Some(&published));
        }
    }
}
