//! The secret that an engine asks of its proxy.

use anyhow::{Result, ensure};

pub const TOKEN_VARIABLE: &str = "BRIM_ENGINE_TOKEN";
const SHORTEST_TOKEN: usize = 16;

pub fn token() -> Result<String> {
    let token = std::env::var(TOKEN_VARIABLE).unwrap_or_default();
    ensure!(
        token.trim().len() >= SHORTEST_TOKEN,
        "set {TOKEN_VARIABLE} to a secret of {SHORTEST_TOKEN} characters or more, the same for the engine and its proxy; `brim key --bare` makes one"
    );
    Ok(token.trim().into())
}
