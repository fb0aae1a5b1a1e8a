//! A hub on loopback that goes wrong as a script tells it to.
//!
//! It writes HTTP by hand, since a server library won't stall or cut an answer short.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256, digest};
use brim_hub::{Hub, Timeouts};
use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

pub const MODEL: &str = "owner/model";
pub const OLD: &str = "1111111111111111111111111111111111111111";
pub const NEW: &str = "2222222222222222222222222222222222222222";
pub const TOKEN: &str = "secret";
pub const TEMPLATE: &str = "chat_template.jinja";
/// Stands for the file in a request for the list of files.
pub const LISTING: &str = "";
pub const WEIGHTS: &str = "model.safetensors";
pub const WEIGHTS_BYTES: usize = 20_000;
pub const GGUF_HEADER_BYTES: usize = 64;
pub const PAGE: &str = "<html><body>Something went wrong</body></html>";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// No answer at all.
    Silence,
    /// Half of the body, and then silence.
    Stall,
    /// The connection closes at 90% of the body.
    Cut,
    /// The same, with no stated length to show it.
    CutUnseen,
    WrongByte,
    IgnoreRange,
    Redirect,
    /// Asks for a wait of so many seconds.
    RateLimit(u64),
    /// A web page with this status.
    Page(u16),
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub is_get: bool,
    pub model: String,
    pub file: String,
    /// Of the range.
    pub start: usize,
    revision: String,
    path: String,
    has_token: bool,
}

type Script = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

pub struct State {
    /// Where the main branch is.
    pub main: &'static str,
    /// A download that is sent on to storage counts once.
    pub requests: Vec<Request>,
    script: Script,
}

pub struct Mock {
    pub url: String,
    pub cache: TempDir,
    state: Arc<Mutex<State>>,
}

/// A GGUF file with one tensor, which holds `data`.
fn gguf(data: Vec<u8>) -> Vec<u8> {
    let [one, none, len] = [1, 0, data.len() as u64 / 4].map(u64::to_le_bytes);
    let counts = [&b"GGUF\x03\0\0\0"[..], &one, &none].concat();
    let tensor = [&one[..], b"t\x01\0\0\0", &len, &[0; 4], &none].concat();
    let mut file = [counts, tensor].concat();
    file.resize(GGUF_HEADER_BYTES, 0);
    [file, data].concat()
}

/// A model whose name says so has shards, modules, or only GGUF files.
pub fn files(model: &str, commit: &str) -> Vec<(&'static str, Vec<u8>)> {
    let weights = |seed: u64| {
        let mut random = fastrand::Rng::with_seed(2 * seed + u64::from(commit == NEW));
        Vec::from_iter((0..WEIGHTS_BYTES).map(|_| random.u8(..)))
    };
    if model.contains("GGUF") {
        let names = [
            "m-Q4_K_M.gguf",
            "mmproj-F16.gguf",
            "big/m-Q8_0-00001-of-00002.gguf",
            "big/m-Q8_0-00002-of-00002.gguf",
        ];
        return Vec::from_iter(names.into_iter().zip((0..).map(|seed| gguf(weights(seed)))));
    }
    let mut files: Vec<(&str, Vec<u8>)> = vec![
        ("config.json", format!(r#"{{"commit": "{commit}"}}"#).into()),
        ("tokenizer.json", r#"{"added_tokens": []}"#.into()),
        (TEMPLATE, "{{ messages }}".into()),
    ];
    if model.contains("sharded") {
        let index = r#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#;
        files.push(("model.safetensors.index.json", index.into()));
        files.extend([("1.safetensors", weights(1)), ("2.safetensors", weights(2))]);
    } else {
        files.push((WEIGHTS, weights(0)));
    }
    if model.ends_with("modules") {
        let modules = r#"[{"path": "1_Mean", "type": "sentence_transformers.models.Pooling"}]"#;
        files.push(("modules.json", modules.into()));
        files.extend(
            ["1_Mean/config.json", "sentence_bert_config.json"].map(|file| (file, "{}".into())),
        );
    }
    files
}

fn is_large(file: &str) -> bool {
    file.ends_with(".safetensors") || file.ends_with(".gguf")
}

fn etag(file: &str, content: &[u8]) -> String {
    let git_header = format!("blob {}\0", content.len());
    hex::encode(match is_large(file) {
        true => digest(&SHA256, content),
        false => digest(&SHA1, &[git_header.as_bytes(), content].concat()),
    })
}

#[track_caller]
pub fn assert_whole(folder: &Path, model: &str, commit: &str) {
    for (file, content) in files(model, commit) {
        assert!(
            fs::read(folder.join(file)).ok() == Some(content),
            "{file} of {model}"
        );
    }
}

pub async fn fetch(hub: &Hub, model: &str) -> Result<PathBuf, String> {
    let folder = hub.folder(model, |_| Ok(())).await;
    folder.map_err(|error| format!("{error:#}"))
}

impl Mock {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let state = Arc::new(Mutex::new(State {
            main: OLD,
            requests: Vec::new(),
            script: Box::new(|_| None),
        }));
        let mock = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            cache: tempfile::tempdir().unwrap(),
            state: state.clone(),
        };
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve(stream, state.clone()));
            }
        });
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn script(&self, script: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        self.state().script = Box::new(script);
    }

    /// The next downloads of the file meet these faults, one each.
    pub fn spoil(
        &self,
        file: &'static str,
        mut faults: impl Iterator<Item = Fault> + Send + 'static,
    ) {
        self.script(move |request| {
            (request.is_get && request.file == file).then(|| faults.next())?
        });
    }

    /// The byte that each download of the file started from.
    pub fn starts(&self, file: &str) -> Vec<usize> {
        let state = self.state();
        let gets = (state.requests.iter()).filter(|request| request.is_get && request.file == file);
        gets.map(|request| request.start).collect()
    }

    pub fn hub_with(&self, token: Option<&str>, offline: bool, timeout: Duration) -> Hub {
        let hub = Hub::new(
            &self.url,
            token.map(Into::into),
            self.cache.path().into(),
            offline,
        );
        hub.unwrap().with_timeouts(Timeouts {
            metadata: timeout,
            download: timeout,
            pause: Duration::from_micros(100),
        })
    }

    /// Too patient to take a busy machine for a stall.
    pub fn hub(&self) -> Hub {
        self.hub_with(None, false, Duration::MAX)
    }

    pub fn offline(&self) -> Hub {
        self.hub_with(None, true, Duration::MAX)
    }

    /// Each blob but a partial one holds the content that it is named for.
    #[track_caller]
    pub fn assert_no_bad_file(&self, model: &str) {
        let blobs = format!("models--{}/blobs", model.replace('/', "--"));
        let good = Vec::from_iter(
            files(model, OLD)
                .into_iter()
                .map(|(file, content)| (etag(file, &content), content)),
        );
        for blob in fs::read_dir(self.cache.path().join(blobs)).unwrap() {
            let blob = blob.unwrap();
            let found = (
                blob.file_name().into_string().unwrap(),
                fs::read(blob.path()).unwrap(),
            );
            assert!(
                found.0.ends_with(".incomplete") || good.contains(&found),
                "{} of {model}",
                found.0
            );
        }
    }
}

/// `None` if the client hangs up.
async fn read_request(stream: &mut BufReader<TcpStream>) -> Option<Request> {
    let mut lines = stream.lines();
    let first = lines.next_line().await.ok()??;
    let path = first.split(' ').nth(1)?;
    let (model, (revision, file)) = match path.strip_prefix("/api/models/") {
        Some(rest) => {
            (rest.split_once("/revision/")).map(|(model, revision)| (model, (revision, LISTING)))?
        }
        None => {
            let (model, rest) = path.split('?').next()?[1..].split_once("/resolve/")?;
            (model, rest.split_once('/')?)
        }
    };
    let mut request = Request {
        is_get: first.starts_with("GET"),
        model: model.into(),
        file: file.into(),
        revision: revision.into(),
        path: path.into(),
        ..Request::default()
    };
    while let Some((name, value)) = lines.next_line().await.ok()??.split_once(": ") {
        match name {
            "range" => {
                request.start = value
                    .strip_prefix("bytes=")?
                    .strip_suffix('-')?
                    .parse()
                    .ok()?
            }
            "authorization" => request.has_token = value == format!("Bearer {TOKEN}"),
            _ => {}
        }
    }
    Some(request)
}

async fn serve(stream: TcpStream, state: Arc<Mutex<State>>) -> Option<()> {
    let mut stream = BufReader::new(stream);
    let request = read_request(&mut stream).await?;
    let (answer, fault) = state.lock().unwrap().answer(&request);
    let Answer {
        status,
        mut headers,
        mut body,
    } = answer;
    if fault != Some(Fault::CutUnseen) {
        headers += &format!("content-length: {}\r\n", body.len());
    }
    match fault {
        _ if !request.is_get => body.clear(),
        Some(Fault::Stall) => body.truncate(body.len() / 2),
        Some(Fault::Cut | Fault::CutUnseen) => body.truncate(body.len() * 9 / 10),
        Some(Fault::WrongByte) => body.iter_mut().take(1).for_each(|byte| *byte ^= 1),
        _ => {}
    }
    if fault != Some(Fault::Silence) {
        let head = format!("HTTP/1.1 {status} Mock\r\nconnection: close\r\n{headers}\r\n");
        stream
            .write_all(&[head.into_bytes(), body].concat())
            .await
            .ok()?;
    }
    if matches!(fault, Some(Fault::Silence | Fault::Stall)) {
        stream.read_to_end(&mut Vec::new()).await.ok()?;
    }
    Some(())
}

struct Answer {
    status: u16,
    headers: String,
    body: Vec<u8>,
}

impl Answer {
    fn new(status: u16, headers: &[(&str, &str)], body: impl Into<Vec<u8>>) -> Self {
        let headers = headers
            .iter()
            .map(|(name, value)| [*name, ": ", *value, "\r\n"].concat());
        Self {
            status,
            headers: headers.collect(),
            body: body.into(),
        }
    }
}

impl State {
    fn answer(&mut self, request: &Request) -> (Answer, Option<Fault>) {
        let usual = self.usual_answer(request);
        if request.is_get && usual.status == 302 {
            return (usual, None);
        }
        self.requests.push(request.clone());
        let fault = (self.script)(request);
        let answer = match fault {
            Some(Fault::Page(status)) => {
                Answer::new(status, &[("content-type", "text/html")], PAGE)
            }
            Some(Fault::RateLimit(seconds)) => {
                Answer::new(429, &[("retry-after", &seconds.to_string())], "")
            }
            Some(Fault::Redirect) => Answer::new(307, &[("location", &request.path)], ""),
            Some(Fault::IgnoreRange) => self.usual_answer(&Request {
                start: 0,
                ..request.clone()
            }),
            _ => usual,
        };
        (answer, fault)
    }

    fn usual_answer(&self, request: &Request) -> Answer {
        let refusal = |status, code| Answer::new(status, &[("x-error-code", code)], "");
        if request.model.contains("gated") && !request.has_token {
            return refusal(401, "GatedRepo");
        }
        let commit = match request.revision.as_str() {
            "main" => self.main,
            OLD => OLD,
            NEW | "refs%2Fpr%2F1" => NEW,
            _ => return refusal(404, "RevisionNotFound"),
        };
        let mut files = files(&request.model, commit).into_iter();
        if request.file == LISTING {
            let files = Vec::from_iter(files.map(|(file, _)| json!({"rfilename": file})));
            return Answer::new(
                200,
                &[],
                json!({"sha": commit, "siblings": files}).to_string(),
            );
        }
        let Some((file, content)) = files.find(|(file, _)| *file == request.file) else {
            return refusal(404, "EntryNotFound");
        };
        let (etag, size) = (format!("\"{}\"", etag(file, &content)), content.len());
        if is_large(file) && !request.path.ends_with("?storage") {
            let (place, size) = (format!("{}?storage", request.path), size.to_string());
            let headers: [(&str, &str); 4] = [
                ("location", &place),
                ("x-repo-commit", commit),
                ("x-linked-etag", &etag),
                ("x-linked-size", &size),
            ];
            return Answer::new(302, &headers, "");
        }
        match request.start {
            0 => Answer::new(200, &[("x-repo-commit", commit), ("etag", &etag)], content),
            start => {
                let range = format!("bytes {start}-{}/{size}", size - 1);
                Answer::new(206, &[("content-range", &range)], &content[start..])
            }
        }
    }
}
