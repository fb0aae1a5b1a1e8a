//! The latency that a request asks for, in HTTP headers or gRPC metadata.

use std::time::Duration;

use axum::http::HeaderMap;
use brim_meter::Targets;

use crate::error::{Error, Kind};
use crate::quota::Quota;

const LONGEST_TARGET_MS: f64 = 864e5;

pub fn asked(headers: &HeaderMap, defaults: Targets, quota: &Quota) -> Result<Targets, Error> {
    Ok(Targets {
        ttft: target(
            headers,
            ["x-slo-ttft-ms", "x-llm-d-slo-ttft-ms"],
            quota.min_ttft,
        )?
        .unwrap_or(defaults.ttft),
        tpot: target(
            headers,
            ["x-slo-tpot-ms", "x-llm-d-slo-tpot-ms"],
            quota.min_tpot,
        )?
        .unwrap_or(defaults.tpot),
    })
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
            Kind::Forbidden,
            name,
            format!("the tightest that this tenant may ask for is {least:?}"),
        )),
        None => Ok(Some(target)),
    }
}
