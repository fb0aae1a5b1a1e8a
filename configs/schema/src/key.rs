//! A new API key, and the lines of the config that accept it.

use anyhow::Result;
use brim_gateway::{Role, hash_key};
use serde::Serialize;

#[derive(Serialize)]
pub struct NewKey {
    key: String,
    sha256: String,
    config: String,
}

impl NewKey {
    pub fn secret() -> Result<String> {
        let mut secret = [0; 24];
        getrandom::fill(&mut secret)?;
        Ok(format!("brim-{}", hex::encode(secret)))
    }

    pub fn new(role: &Role) -> Result<Self> {
        let key = Self::secret()?;
        let sha256 = hex::encode(hash_key(&key));
        let start = match role {
            Role::Tenant(name) => {
                let name = toml::Value::String(name.to_string());
                format!("[[tenants]]\nname = {name}\napi_key_sha256")
            }
            Role::Admin => "[keys]\nadmin_sha256".into(),
            Role::Gateway => "[keys]\ngateway_sha256".into(),
        };
        let config = format!("{start} = \"{sha256}\"\n");
        Ok(Self {
            key,
            sha256,
            config,
        })
    }

    pub fn text(&self) -> String {
        let Self { key, config, .. } = self;
        let caveat = match config.starts_with("[keys]") {
            true => " (if it has [keys] already, add only the second line, under that)",
            false => "",
        };
        format!("The key, which is kept nowhere:\n\n{key}\n\nFor the config{caveat}:\n\n{config}")
    }
}
