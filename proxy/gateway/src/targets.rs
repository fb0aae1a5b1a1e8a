//! The latency that a request asks for, in HTTP headers or gRPC metadata.

use std::time::Duration;

use axum::http::HeaderMap;
use brim_accounting::RequestTracker;
use brim_backend::{Error, ErrorKind};

const LONGEST_TARGET_MS: f64 = 864e5;

/// A target that the request doesn't set keeps its default.
pub fn read(headers: &HeaderMap, tracker: &mut RequestTracker) -> Result<(), Error> {
    let (quota, defaults) = (&tracker.account().quota, tracker.targets);
    let ttft = ["x-slo-ttft-ms", "x-llm-d-slo-ttft-ms"];
    let tpot = ["x-slo-tpot-ms", "x-llm-d-slo-tpot-ms"];
    (tracker.targets.ttft, tracker.targets.tpot) = (
        target(headers, ttft, quota.min_ttft)?.unwrap_or(defaults.ttft),
        target(headers, tpot, quota.min_tpot)?.unwrap_or(defaults.tpot),
    );
    Ok(())
}

fn target(
    headers: &HeaderMap,
    names: [&str; 2],
    least: Option<Duration>,
) -> Result<Option<Duration>, Error> {
    let Some((name, value)) = names
        .into_iter()
        .find_map(|name| Some((name, headers.get(name)?)))
    else {
        return Ok(None);
    };
    let text = String::from_utf8_lossy(value.as_bytes());
    let ms = text
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|ms| (0.001..=LONGEST_TARGET_MS).contains(ms));
    let ms = ms.ok_or_else(|| {
        Error::invalid(
            name,
            format!("must be a number of milliseconds above 0 and up to a day, not {text:.40}"),
        )
    })?;
    let target = Duration::from_secs_f64(ms / 1e3);
    match least.filter(|&least| target < least) {
        Some(least) => Err(Error::in_field(
            ErrorKind::Forbidden,
            name,
            format!("the tightest that this tenant may ask for is {least:?}"),
        )),
        None => Ok(Some(target)),
    }
}
