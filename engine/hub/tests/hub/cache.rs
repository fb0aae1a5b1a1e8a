//! A cache that other processes and other tools use too.

use std::fs;

use crate::mock::*;

#[tokio::test]
async fn of_two_that_fetch_one_model_at_once_one_waits() {
    let mock = Mock::start().await;
    let (one, other) = (mock.hub(), mock.hub());
    let (first, second) = tokio::join!(fetch(&one, MODEL), fetch(&other, MODEL));
    assert_eq!(first, second);
    assert_whole(&first.unwrap(), MODEL, OLD);
    for (file, _) in files(MODEL, OLD) {
        assert_eq!(mock.starts(file), [0], "{file}");
    }
}

#[tokio::test]
async fn what_another_tool_left_out_is_fetched_unless_the_hub_is_out_of_reach() {
    let mock = Mock::start().await;
    let folder = fetch(&mock.hub(), MODEL).await.unwrap();
    fs::remove_file(folder.join(TEMPLATE)).unwrap();
    mock.state().requests.clear();

    let log = tempfile::NamedTempFile::new().unwrap();
    let logger = tracing_subscriber::fmt()
        .with_writer(log.reopen().unwrap())
        .finish();
    let _logging = tracing::subscriber::set_default(logger);
    assert_eq!(fetch(&mock.offline(), MODEL).await.unwrap(), folder);
    assert!(mock.state().requests.is_empty());
    mock.script(|_| Some(Fault::Page(502)));
    assert_eq!(fetch(&mock.hub(), MODEL).await.unwrap(), folder);
    let log = fs::read_to_string(log).unwrap();
    assert_eq!(
        log.matches("going on without chat_template.jinja").count(),
        2,
        "{log}"
    );

    mock.script(|_| None);
    assert_whole(&fetch(&mock.hub(), MODEL).await.unwrap(), MODEL, OLD);
}

#[tokio::test]
async fn offline_a_missing_shard_is_named() {
    let (mock, model) = (Mock::start().await, "owner/sharded");
    let folder = fetch(&mock.hub(), model).await.unwrap();
    fs::remove_file(folder.join("2.safetensors")).unwrap();
    let error = fetch(&mock.offline(), model).await.unwrap_err();
    assert!(
        error.contains("2.safetensors") && error.contains("HF_HUB_OFFLINE"),
        "{error}"
    );
    assert_whole(&fetch(&mock.hub(), model).await.unwrap(), model, OLD);
}

#[cfg(unix)]
#[tokio::test]
async fn a_cached_error_page_or_cut_off_file_is_replaced_and_an_edit_is_kept() {
    let mock = Mock::start().await;
    let hub = mock.hub();
    let folder = fetch(&hub, MODEL).await.unwrap();
    for (file, content) in files(MODEL, OLD) {
        for damaged in [PAGE.as_bytes(), br#"{"error": "Slow down"}"#, &content[..1]] {
            fs::write(folder.join(file), damaged).unwrap();
            assert_whole(&fetch(&hub, MODEL).await.unwrap(), MODEL, OLD);
        }
    }

    fs::write(folder.join(TEMPLATE), "{{ mine }}").unwrap();
    fetch(&hub, MODEL).await.unwrap();
    assert_eq!(
        fs::read_to_string(folder.join(TEMPLATE)).unwrap(),
        "{{ mine }}"
    );
}

#[tokio::test]
async fn the_files_that_say_how_a_model_pools_are_fetched_once() {
    let (mock, model) = (Mock::start().await, "owner/modules");
    assert_whole(&fetch(&mock.hub(), model).await.unwrap(), model, OLD);
    mock.state().requests.clear();
    fetch(&mock.hub(), model).await.unwrap();
    assert!(mock.state().requests.is_empty());
}

#[tokio::test]
async fn a_download_that_stopped_after_the_list_of_modules_is_finished_before_the_config_is_judged()
{
    let (mock, model) = (Mock::start().await, "owner/modules");
    let pooling = fetch(&mock.hub(), model)
        .await
        .unwrap()
        .join("1_Mean/config.json");
    fs::remove_file(&pooling).unwrap();
    let accept = |_: &std::path::Path| Ok(fs::metadata(&pooling).map(drop)?);
    mock.hub().folder(model, accept).await.unwrap();
}
