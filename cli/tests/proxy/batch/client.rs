//! A tenant's side of the routes, and what must hold of any job that has ended.

use std::collections::BTreeMap;
use std::path::Path;

use reqwest::multipart::{Form, Part};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::rig::*;

pub struct User {
    http: reqwest::Client,
    url: String,
    key: &'static str,
}

pub struct Ended {
    pub job: Value,
    pub answers: Vec<Value>,
    pub errors: Vec<Value>,
}

pub fn line(id: impl ToString, more: Value) -> String {
    let body = completion(more);
    json!({"custom_id": id.to_string(), "method": "POST", "url": TEXT, "body": body}).to_string()
}

pub fn prompts(count: usize) -> String {
    String::from_iter((0..count).map(|id| line(id, json!({})) + "\n"))
}

pub fn form(content: impl Into<Vec<u8>>, name: &str) -> Form {
    let file = Part::bytes(content.into()).file_name(name.to_owned());
    Form::new().part("file", file).text("purpose", "batch")
}

pub async fn send(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    let status = response.status().as_u16();
    (status, response.json().await.unwrap_or_default())
}

pub fn id((status, object): (u16, Value)) -> String {
    assert_eq!(status, 200, "{object}");
    object["id"].as_str().unwrap().into()
}

impl User {
    pub fn of(server: &Server, key: &'static str) -> Self {
        Self {
            http: client(),
            url: server.http.clone(),
            key,
        }
    }

    pub fn request(&self, method: Method, route: &str) -> RequestBuilder {
        let url = format!("{}{route}", self.url);
        self.http.request(method, url).bearer_auth(self.key)
    }

    pub async fn get(&self, route: &str) -> (u16, Value) {
        send(self.request(Method::GET, route)).await
    }

    pub async fn post(&self, route: &str, body: Value) -> (u16, Value) {
        send(self.request(Method::POST, route).json(&body)).await
    }

    pub async fn upload(&self, form: Form) -> (u16, Value) {
        send(self.request(Method::POST, "/v1/files").multipart(form)).await
    }

    pub async fn delete(&self, file: &str) -> u16 {
        send(self.request(Method::DELETE, &format!("/v1/files/{file}")))
            .await
            .0
    }

    pub async fn content(&self, file: &str) -> String {
        let request = self.request(Method::GET, &format!("/v1/files/{file}/content"));
        let response = request.send().await.unwrap();
        response.error_for_status().unwrap().text().await.unwrap()
    }

    /// It deletes the input at once, which no job may mind.
    pub async fn submit(&self, content: impl Into<Vec<u8>>, route: &str, window: &str) -> String {
        let file = id(self.upload(form(content, "in.jsonl")).await);
        let body = json!({"input_file_id": file, "endpoint": route, "completion_window": window});
        let job = id(self.post("/v1/batches", body).await);
        assert_eq!(self.delete(&file).await, 200);
        job
    }

    pub async fn until(&self, job: &str, condition: fn(&Value) -> bool) -> Value {
        let route = format!("/v1/batches/{job}");
        let is_so = async || matches!(self.get(&route).await, (200, job) if condition(&job));
        until("the job got there", is_so).await;
        self.get(&route).await.1
    }

    pub async fn ended(&self, job: &str) -> Ended {
        let has_ended = |job: &Value| {
            let ends = ["completed", "failed", "expired", "cancelled"];
            ends.contains(&job["status"].as_str().unwrap())
        };
        let job = self.until(job, has_ended).await;
        let lines = async |field: &str| match job[field].as_str() {
            Some(file) => (self.content(file).await.lines())
                .map(|line| line.parse().unwrap())
                .collect(),
            None => Vec::new(),
        };
        Ended {
            answers: lines("output_file_id").await,
            errors: lines("error_file_id").await,
            job,
        }
    }
}

impl Ended {
    pub fn assert_has_each_id(&self, count: usize) {
        let id = |line: &Value| {
            line["custom_id"]
                .as_str()
                .unwrap()
                .parse::<usize>()
                .unwrap()
        };
        let mut ids = Vec::from_iter(self.answers.iter().chain(&self.errors).map(id));
        ids.sort_unstable();
        assert_eq!(ids, Vec::from_iter(0..count));
        let counts =
            json!({"total": count, "completed": self.answers.len(), "failed": self.errors.len()});
        assert_eq!(self.job["request_counts"], counts);
    }

    /// The ledger's answers for the job are those in its output, at the same costs.
    pub fn assert_billed_once(&self, folder: &Path) {
        let ledger = rusqlite::Connection::open(folder.join("brim.db")).unwrap();
        let query = "SELECT lower(hex(id)), cost FROM requests
                     WHERE outcome IN ('stop', 'length') AND instr(tags, ?)";
        let mut statement = ledger.prepare(query).unwrap();
        let rows = statement.query_map([self.job["id"].as_str()], |row| row.try_into());
        let booked: BTreeMap<String, f64> = rows.unwrap().map(Result::unwrap).collect();
        let given = self.answers.iter().map(|line| {
            let response = &line["response"];
            let cost = response["body"]["usage"]["cost"].as_f64().unwrap();
            (response["request_id"].as_str().unwrap().to_owned(), cost)
        });
        assert_eq!(BTreeMap::from_iter(given), booked);
        let shown = self.job["usage"]["cost"].as_f64().unwrap();
        assert!((booked.values().sum::<f64>() - shown).abs() <= 1e-9 * shown);
    }
}
