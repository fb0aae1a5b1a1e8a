//! A plain mirror, which gives no hashes and no error codes.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::extract::Path;
use axum::http::{Method, StatusCode};
use axum::routing::get;
use brim_hub::Hub;

const INDEX: &str =
    r#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}}"#;

struct Site {
    url: String,
    requests: Arc<AtomicUsize>,
    cache: tempfile::TempDir,
}

impl Site {
    async fn start() -> Self {
        let requests = Arc::new(AtomicUsize::new(0));
        let counter = requests.clone();
        let file = async move |method: Method, Path((model, _revision, file)): Path<(String, String, String)>| {
            counter.fetch_add(1, Ordering::Relaxed);
            let (status, body) = match (model.as_str(), file.as_str()) {
                ("gated", _) => (StatusCode::UNAUTHORIZED, ""),
                (_, "config.json" | "tokenizer.json" | "chat_template.jinja")
                | ("single", "model.safetensors")
                | ("sharded", "one.safetensors" | "two.safetensors") => (StatusCode::OK, "content"),
                ("sharded", "model.safetensors.index.json") => (StatusCode::OK, INDEX),
                _ => (StatusCode::NOT_FOUND, ""),
            };
            let names = [("etag", format!("\"{file}\"")), ("x-repo-commit", "a".repeat(40))];
            // Some mirrors leave these out of the answer to GET.
            (status, (method == Method::HEAD).then_some(names), body)
        };
        let routes =
            axum::Router::new().route("/owner/{model}/resolve/{revision}/{file}", get(file));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, routes).into_future());
        Self {
            url,
            requests,
            cache: tempfile::tempdir().unwrap(),
        }
    }

    fn hub(&self, offline: bool) -> Hub {
        Hub::new(
            &self.url,
            Some("secret".into()),
            self.cache.path().into(),
            offline,
        )
        .unwrap()
    }

    async fn folder(&self, model: &str, offline: bool) -> Result<PathBuf, String> {
        self.hub(offline)
            .folder(model, |_| Ok(()))
            .await
            .map_err(|error| format!("{error:#}"))
    }
}

#[tokio::test]
async fn a_downloaded_model_loads_again_with_no_request() {
    for (model, weights) in [
        ("owner/single", "model.safetensors"),
        ("owner/sharded", "two.safetensors"),
    ] {
        let site = Site::start().await;
        let folder = site.folder(model, false).await.unwrap();
        for file in [weights, "chat_template.jinja"] {
            assert_eq!(
                std::fs::read_to_string(folder.join(file)).unwrap(),
                "content"
            );
        }
        site.requests.store(0, Ordering::Relaxed);
        for offline in [false, true] {
            assert_eq!(site.folder(model, offline).await, Ok(folder.clone()));
        }
        assert_eq!(site.requests.load(Ordering::Relaxed), 0);
    }
}

#[tokio::test]
async fn a_refused_model_is_not_downloaded() {
    let site = Site::start().await;
    let refuse = |_: &std::path::Path| anyhow::bail!("unsupported");
    assert!(
        site.hub(false)
            .folder("owner/single", refuse)
            .await
            .is_err()
    );
    let error = site.folder("owner/single", true).await.unwrap_err();
    assert!(error.contains("is not in the cache"), "{error}");
}

#[tokio::test]
async fn each_failure_is_one_line_that_says_what_to_do() {
    let site = Site::start().await;
    for (model, offline, words) in [
        (
            "owner/gated",
            false,
            ["config.json of owner/gated", "set HF_TOKEN"],
        ),
        (
            "owner/pickled",
            false,
            ["no model.safetensors", "safetensors weights only"],
        ),
        ("owner/single", true, ["config.json", "HF_HUB_OFFLINE"]),
        (
            "./models/missing",
            false,
            ["no folder ./models/missing", "owner/model"],
        ),
        ("Cargo.toml", false, ["is a file", "give the folder"]),
    ] {
        let error = site.folder(model, offline).await.unwrap_err();
        assert!(
            words.iter().all(|word| error.contains(word)) && !error.contains('\n'),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_cache_with_only_the_weights_gets_the_chat_template_too() {
    let site = Site::start().await;
    let folder = site.folder("owner/single", false).await.unwrap();
    for file in ["tokenizer.json", "chat_template.jinja"] {
        std::fs::remove_file(folder.join(file)).unwrap();
    }
    site.folder("owner/single", false).await.unwrap();
    assert!(folder.join("chat_template.jinja").exists());
}

#[tokio::test]
async fn a_large_file_comes_from_another_host_that_never_sees_the_token() {
    use axum::http::{HeaderMap, header};

    let serve = async |routes: axum::Router| {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, routes).into_future());
        url
    };
    let tries = Arc::new(AtomicUsize::new(0));
    let bytes = async move |headers: HeaderMap| match tries.fetch_add(1, Ordering::Relaxed) {
        _ if headers.contains_key(header::AUTHORIZATION) => (StatusCode::BAD_REQUEST, ""),
        0 => (StatusCode::SERVICE_UNAVAILABLE, "an error page"),
        _ => (StatusCode::OK, "content"),
    };
    let store = serve(axum::Router::new().fallback(get(bytes))).await;
    let redirect = async move |headers: HeaderMap| {
        assert_eq!(headers[header::AUTHORIZATION], "Bearer secret");
        let names = [
            ("location", store),
            ("x-linked-etag", "\"abc\"".into()),
            ("x-repo-commit", "c0".into()),
        ];
        (StatusCode::FOUND, names)
    };
    let site = Site {
        url: serve(axum::Router::new().fallback(get(redirect))).await,
        ..Site::start().await
    };
    let folder = site.hub(false).config_only("owner/model").await.unwrap();
    let model = site.cache.path().join("models--owner--model");
    assert_eq!(folder, model.join("snapshots/c0"));
    for (path, content) in [
        ("snapshots/c0/config.json", "content"),
        ("blobs/abc", "content"),
        ("refs/main", "c0"),
    ] {
        assert_eq!(std::fs::read_to_string(model.join(path)).unwrap(), content);
    }
}
