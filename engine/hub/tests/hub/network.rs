//! Downloads over a network that goes wrong.

use std::collections::HashMap;
use std::iter::{once, repeat};
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};

use crate::mock::Fault::*;
use crate::mock::*;

/// A busy machine may pass it too, which only costs another try.
const STALL: Duration = Duration::from_millis(500);

#[tokio::test]
async fn a_hundred_downloads_from_a_hub_that_fails_at_random_all_end_whole() {
    const FAULTS: [Fault; 14] = [
        Silence,
        Stall,
        Cut,
        CutUnseen,
        WrongByte,
        IgnoreRange,
        Redirect,
        RateLimit(0),
        Page(200),
        Page(403),
        Page(404),
        Page(500),
        Page(502),
        Page(503),
    ];
    let mock = &Mock::start().await;
    let model = |index: u64| {
        format!(
            "owner/{}-{index}",
            ["single", "sharded"][index as usize % 2]
        )
    };
    // Each model has its own seed, so the order of the downloads changes nothing.
    let mut seeded: HashMap<_, _> = (0..100)
        .map(|index| (model(index), fastrand::Rng::with_seed(index)))
        .collect();
    let (sender, met) = std::sync::mpsc::channel();
    mock.script(move |request| {
        let random = seeded.get_mut(&request.model)?;
        let fault = FAULTS.get(random.usize(..4 * FAULTS.len())).copied();
        fault.inspect(|&fault| sender.send(fault).unwrap())
    });

    let hub = &mock.hub_with(None, false, STALL);
    let download = async |model: String| {
        assert_whole(&fetch(hub, &model).await.unwrap(), &model, OLD);
        mock.assert_no_bad_file(&model);
    };
    stream::iter((0..100).map(model))
        .for_each_concurrent(16, download)
        .await;
    let met = Vec::from_iter(met.try_iter());
    println!(
        "{} faults in {} requests",
        met.len(),
        mock.state().requests.len()
    );
    assert!(FAULTS.iter().all(|fault| met.contains(fault)));
}

#[tokio::test]
async fn a_file_that_never_comes_right_is_an_error_and_the_next_start_fetches_it() {
    for (file, fault, words) in [
        ("config.json", Page(200), "a web page in its place"),
        (TEMPLATE, Page(404), "404"),
        ("tokenizer.json", Page(503), "503"),
        (TEMPLATE, WrongByte, "does not match the hub's hash"),
        (WEIGHTS, WrongByte, "does not match the hub's hash"),
        (WEIGHTS, Redirect, "redirected more than 10 times"),
        (WEIGHTS, RateLimit(86_400), "asks for a wait of 86400s"),
    ] {
        let mock = Mock::start().await;
        let hub = mock.hub();
        mock.spoil(file, repeat(fault));
        let error = fetch(&hub, MODEL).await.unwrap_err();
        assert!(error.contains(file) && error.contains(words), "{error}");
        mock.assert_no_bad_file(MODEL);

        mock.script(|_| None);
        assert_whole(&fetch(&hub, MODEL).await.unwrap(), MODEL, OLD);
    }
}

#[tokio::test]
async fn a_not_found_page_is_never_remembered_as_a_missing_file() {
    let mock = Mock::start().await;
    mock.script(|request| (request.file == TEMPLATE).then_some(Page(404)));
    let folder = fetch(&mock.hub(), MODEL).await.unwrap();
    assert!(!folder.join(TEMPLATE).exists());

    mock.script(|_| None);
    assert_whole(&fetch(&mock.hub(), MODEL).await.unwrap(), MODEL, OLD);
}

#[tokio::test]
async fn a_download_that_drops_or_stalls_resumes_where_it_stopped() {
    for (fault, percent, timeout) in [
        (Cut, 90, Duration::MAX),
        (CutUnseen, 90, Duration::MAX),
        (Stall, 50, 2 * STALL),
    ] {
        let mock = Mock::start().await;
        // The fault stays until the client has something to resume from.
        mock.script(move |request| {
            (request.is_get && request.file == WEIGHTS && request.start == 0).then_some(fault)
        });
        let folder = fetch(&mock.hub_with(None, false, timeout), MODEL).await;
        assert_whole(&folder.unwrap(), MODEL, OLD);
        assert_eq!(
            mock.starts(WEIGHTS).last(),
            Some(&(WEIGHTS_BYTES * percent / 100))
        );
    }
}

#[tokio::test]
async fn the_next_start_resumes_a_download_that_was_given_up() {
    let mock = Mock::start().await;
    mock.spoil(WEIGHTS, once(Cut).chain(repeat(Page(500))));
    fetch(&mock.hub(), MODEL).await.unwrap_err();

    mock.script(|_| None);
    mock.state().requests.clear();
    assert_whole(&fetch(&mock.hub(), MODEL).await.unwrap(), MODEL, OLD);
    assert_eq!(mock.starts(WEIGHTS), [WEIGHTS_BYTES * 9 / 10]);
}

#[tokio::test]
async fn a_hub_that_never_answers_is_given_up() {
    let mock = Mock::start().await;
    mock.script(|_| Some(Silence));
    let hub = mock.hub_with(None, false, Duration::from_millis(20));
    let error = fetch(&hub, MODEL).await.unwrap_err();
    assert!(
        error.contains("nothing came for 20ms, after 6 tries"),
        "{error}"
    );
}

#[tokio::test]
async fn a_rate_limit_is_waited_out() {
    let (mock, started) = (Mock::start().await, Instant::now());
    mock.spoil(WEIGHTS, once(RateLimit(1)));
    assert_whole(&fetch(&mock.hub(), MODEL).await.unwrap(), MODEL, OLD);
    assert!(started.elapsed() >= Duration::from_secs(1));
}

#[tokio::test]
async fn a_gated_model_needs_a_token_that_may_read_it() {
    let (mock, model) = (Mock::start().await, "owner/gated");
    let hub = |token| mock.hub_with(token, false, Duration::MAX);
    for (token, words) in [
        (None, "set HF_TOKEN"),
        (Some("stale"), "the one in use was refused"),
    ] {
        let error = fetch(&hub(token), model).await.unwrap_err();
        assert!(
            error.contains("the model is gated;") && error.contains(words),
            "{error}"
        );
    }
    // A refusal is final.
    assert_eq!(mock.state().requests.len(), 2);
    assert_whole(&fetch(&hub(Some(TOKEN)), model).await.unwrap(), model, OLD);
}
