//! `brim batch`.

mod client;
mod progress;

use std::fs::{self, File};
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use brim_jobs::Job;
use serde_json::{Value, json};

use client::Client;

const EXAMPLES: &str = "Example:
  brim batch requests.jsonl --output results.jsonl
  brim batch --resume batch_01a2c2835aec75d8a8c814c98b602b89 --output results.jsonl";
/// How many failed lines are named in the log.
const SHOWN_ERRORS: usize = 10;

/// Runs a JSON Lines file of requests as a job on a server, and writes one result for each line.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Batch {
    #[command(flatten)]
    subject: Subject,
    /// The server
    #[arg(
        long,
        env = "BRIM_URL",
        default_value = "http://127.0.0.1:8000",
        hide_env_values = true
    )]
    url: String,
    /// A tenant's key, if the server needs one
    #[arg(long, env = "BRIM_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// Where the answers go, and then the errors [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The route that the lines go to [default: the url that most of them have]
    #[arg(long, value_name = "ROUTE")]
    endpoint: Option<String>,
    /// How long the job may take, up to 7d
    #[arg(long, default_value = "24h", value_name = "TIME")]
    window: String,
    /// Print the ended job as JSON
    #[arg(long, requires = "output")]
    json: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Subject {
    /// Each line has a custom_id, a url and a body, as for OpenAI's Batch API
    file: Option<PathBuf>,
    /// Follow a job that was submitted earlier, and write its results
    #[arg(long, value_name = "ID")]
    resume: Option<String>,
    /// Cancel a job, and write the results that it has
    #[arg(long, value_name = "ID")]
    cancel: Option<String>,
}

impl Batch {
    pub async fn run(self) -> Result<ExitCode> {
        let key = self.api_key.clone().filter(|key| !key.is_empty());
        let client = Client::new(&self.url, key)?;
        self.check_output()?;
        let job = match &self.subject {
            Subject {
                file: Some(file), ..
            } => self.submit(&client, file).await?,
            Subject {
                cancel: Some(id), ..
            } => client.cancel(id).await?,
            Subject { resume, .. } => client.job(resume.as_deref().unwrap_or_default()).await?,
        };
        let job = progress::follow(&client, job).await?;
        if let Some(cause) =
            (job.errors.as_ref()).and_then(|all| all["data"][0]["message"].as_str())
        {
            bail!("{} failed: {cause}", job.id);
        }
        let written = self.write_results(&client, &job).await;
        written.with_context(|| format!("can't write the results; try --resume {}", job.id))?;
        tracing::info!("{}", progress::summary(&job));
        if self.json {
            writeln!(stdout(), "{:#}", json!(job))?;
        }
        Ok(match job.request_counts.failed {
            0 => ExitCode::SUCCESS,
            _ => ExitCode::FAILURE,
        })
    }

    /// Before the job costs anything. It leaves what the file holds until there are results.
    fn check_output(&self) -> Result<()> {
        let Some(output) = &self.output else {
            return Ok(());
        };
        let opened = File::options().append(true).create(true).open(output);
        opened.with_context(|| format!("can't write {}", output.display()))?;
        let input = (self.subject.file.as_ref()).and_then(|file| fs::canonicalize(file).ok());
        ensure!(
            input.is_none() || input != fs::canonicalize(output).ok(),
            "--output is the input file; give it another name"
        );
        Ok(())
    }

    async fn submit(&self, client: &Client, path: &Path) -> Result<Job> {
        let name = path.display();
        let about = fs::metadata(path).with_context(|| format!("can't read {name}"))?;
        ensure!(about.is_file(), "{name} is not a regular file");
        let endpoint = match &self.endpoint {
            Some(endpoint) => endpoint.clone(),
            None => (File::open(path).and_then(brim_jobs::commonest_url))
                .with_context(|| format!("can't read {name}"))?
                .with_context(|| {
                    format!("no line of {name} is a JSON object with a url; if the lines have none, give --endpoint")
                })?,
        };
        let job = client.submit(path, &endpoint, &self.window).await?;
        tracing::info!("submitted; if this stops, go on with --resume {}", job.id);
        Ok(job)
    }

    async fn write_results(&self, client: &Client, job: &Job) -> Result<()> {
        let mut results: Box<dyn Write> = match &self.output {
            Some(path) => Box::new(File::create(path)?),
            None => Box::new(stdout()),
        };
        if let Some(id) = &job.output_file_id {
            client.download(id, &mut results).await?;
        }
        let mut errors = Vec::new();
        if let Some(id) = &job.error_file_id {
            client.download(id, &mut errors).await?;
        }
        results.write_all(&errors)?;
        results.flush()?;
        for line in errors.split(|&byte| byte == b'\n').take(SHOWN_ERRORS) {
            let result: Value = serde_json::from_slice(line).unwrap_or_default();
            if let Some(message) = result["error"]["message"].as_str() {
                tracing::warn!("{message}");
            }
        }
        Ok(())
    }
}
