//! Who sent a request and what latency they ask for, from HTTP headers or gRPC metadata.

use std::time::Duration;

use axum::http::{HeaderMap, header::AUTHORIZATION};
use brim_batcher::Tenant;
use brim_meter::Targets;
use sha2::{Digest, Sha256};

use crate::Settings;
use crate::error::{Error, Kind};

const LONGEST_TARGET_MS: f64 = 864e5;

/// The SHA-256 of an API key.
pub type KeyHash = [u8; 32];

pub fn hash_key(key: &str) -> KeyHash {
    Sha256::digest(key).into()
}

pub fn tenant(headers: &HeaderMap, settings: &Settings) -> Result<Tenant, Error> {
    if settings.tenants.is_empty() {
        return Ok(Tenant::default());
    }
    let value = headers
        .get(AUTHORIZATION)
        .and_then(|value| value.to_str().ok());
    let key = match value.and_then(|value| value.split_once(' ')) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case("bearer") => key.trim(),
        _ => {
            return Err(Error::new(
                Kind::Unauthorized,
                "this server needs an API key, as \"Authorization: Bearer KEY\"",
            ));
        }
    };
    let tenant = settings.tenants.get(&hash_key(key));
    tenant.cloned().ok_or_else(|| {
        Error::new(
            Kind::Unauthorized,
            "the API key is not one of this server's",
        )
    })
}

pub fn targets(headers: &HeaderMap, defaults: Targets) -> Result<Targets, Error> {
    let target = |name: &str, default| {
        let Some(value) = headers.get(name) else {
            return Ok(default);
        };
        let text = String::from_utf8_lossy(value.as_bytes());
        let ms = text
            .trim()
            .parse::<f64>()
            .ok()
            .filter(|ms| (0.001..=LONGEST_TARGET_MS).contains(ms));
        ms.map(|ms| Duration::from_secs_f64(ms / 1e3))
            .ok_or_else(|| {
                Error::invalid(
                    name,
                    format!(
                        "must be a number of milliseconds above 0 and up to a day, not {text:.40}"
                    ),
                )
            })
    };
    Ok(Targets {
        ttft: target("x-slo-ttft-ms", defaults.ttft)?,
        tpot: target("x-slo-tpot-ms", defaults.tpot)?,
    })
}
