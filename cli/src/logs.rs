//! The log, on standard error.

use std::io::IsTerminal;
use std::sync::OnceLock;

use anyhow::Result;
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

static FORMAT: OnceLock<Format> = OnceLock::new();

/// `filter` applies unless `BRIM_LOG` is set.
pub fn start(format: Format, filter: &str) -> Result<()> {
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(
            std::env::var("BRIM_LOG").unwrap_or(filter.into()),
        )?)
        .with_writer(std::io::stderr)
        .with_target(false);
    match FORMAT.get_or_init(|| format) {
        Format::Text => log.with_ansi(std::io::stderr().is_terminal()).init(),
        Format::Json => log.json().flatten_event(true).init(),
    }
    Ok(())
}

pub fn format_in_use() -> &'static str {
    match FORMAT.get() {
        Some(Format::Json) => "json",
        _ => "text",
    }
}

/// Whatever `BRIM_LOG` hides.
pub fn last_error(error: &anyhow::Error) {
    match FORMAT.get() {
        Some(Format::Json) => {
            let (now, message) = (jiff::Timestamp::now().to_string(), format!("{error:#}"));
            eprintln!(
                "{}",
                serde_json::json!({"timestamp": now, "level": "ERROR", "message": message})
            );
        }
        _ => eprintln!("error: {error:#}"),
    }
}
