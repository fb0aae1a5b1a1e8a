//! A thinking block's `signature`. It proves nothing here, but clients drop a block that has none.
//!
//! Where the thinking is omitted, the signature carries it, so that the model has it in the next turn.

use base64::prelude::*;

const PREFIX: &str = "brim";

pub fn carrying(omitted: &str) -> String {
    format!("{PREFIX}{}", BASE64_STANDARD.encode(omitted))
}

/// `None` for another server's signature.
pub fn carried(signature: &str) -> Option<String> {
    let encoded = signature.strip_prefix(PREFIX)?;
    String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()
}
