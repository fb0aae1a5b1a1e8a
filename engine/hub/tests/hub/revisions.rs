//! Which commit is taken, and which weights it has.

use std::fs;
use std::iter::repeat;

use brim_hub::{Hub, Weights, commit_of};

use crate::mock::*;

/// Of a whole download.
async fn commit(hub: Hub, revision: Option<&str>) -> String {
    let folder = fetch(&hub.with_revision(revision).unwrap(), MODEL)
        .await
        .unwrap();
    let commit = commit_of(&folder).unwrap();
    assert_whole(&folder, MODEL, &commit);
    commit
}

#[tokio::test]
async fn a_branch_or_a_commit_is_fetched_and_then_loads_offline() {
    let mock = Mock::start().await;
    let cases = [
        (Some("refs/pr/1"), NEW),
        (Some(OLD), OLD),
        (Some(NEW), NEW),
        (None, OLD),
    ];
    for (revision, expected) in cases {
        assert_eq!(commit(mock.hub(), revision).await, expected);
    }
    mock.state().requests.clear();
    for (revision, expected) in cases {
        assert_eq!(commit(mock.offline(), revision).await, expected);
    }
    assert!(mock.state().requests.is_empty());
}

#[tokio::test]
async fn a_model_changes_only_when_its_branch_is_asked_for_and_comes_whole() {
    let mock = Mock::start().await;
    assert_eq!(commit(mock.hub(), None).await, OLD);
    mock.state().main = NEW;
    assert_eq!(commit(mock.hub(), None).await, OLD);

    mock.script(|_| Some(Fault::Page(503)));
    assert_eq!(commit(mock.hub(), Some("main")).await, OLD);
    mock.spoil(WEIGHTS, repeat(Fault::Page(503)));
    let following = mock.hub().with_revision(Some("main")).unwrap();
    fetch(&following, MODEL).await.unwrap_err();
    assert_eq!(commit(mock.offline(), None).await, OLD);

    mock.script(|_| None);
    assert_eq!(commit(following, Some("main")).await, NEW);
    assert_eq!(commit(mock.offline(), None).await, NEW);
}

#[tokio::test]
async fn a_revision_that_cannot_be_had_is_named() {
    let mock = Mock::start().await;
    for (model, revision, words) in [
        (MODEL, "mian", "at mian: the hub has no such revision"),
        (MODEL, "../main", "--revision is \"../main\""),
        ("src", "main", "src is a folder"),
    ] {
        let folder = async {
            mock.hub()
                .with_revision(Some(revision))?
                .config_only(model)
                .await
        };
        let error = format!("{:#}", folder.await.unwrap_err());
        assert!(error.contains(words), "{error}");
    }
}

#[tokio::test]
async fn weights_have_one_hash_on_the_hub_in_the_cache_and_in_a_folder() {
    for model in [MODEL, "owner/sharded"] {
        let mock = Mock::start().await;
        let hub = mock.hub();
        let folder = hub.without_weights(model).await.unwrap();
        let absent = Weights::of(model, &folder, false).unwrap();
        assert_eq!(absent.sha256, None);
        let published = hub.published_sha256(&absent).await.unwrap();

        fetch(&hub, model).await.unwrap();
        let cached = Weights::of(model, &folder, false).unwrap();
        assert_eq!(cached.sha256, Some(published));
        for commit in [OLD, NEW] {
            let copy = tempfile::tempdir().unwrap();
            for (file, content) in files(model, commit) {
                fs::write(copy.path().join(file), content).unwrap();
            }
            let copied = Weights::of("copy", copy.path(), false).unwrap();
            assert_eq!(copied.matches(&cached), Some(commit == OLD));
        }
    }
}
