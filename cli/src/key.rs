//! `brim key`.

use std::io::Write;

use brim_config::NewKey;
use brim_gateway::Role;

/// Makes an API key, and prints it with the lines to add to the config, which hold only its hash.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  brim key --tenant search")]
pub struct Key {
    #[command(flatten)]
    holder: Holder,
    /// Print JSON
    #[arg(long, conflicts_with = "bare")]
    json: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Holder {
    /// For this tenant
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    tenant: Option<String>,
    /// For the dashboard, the metrics and every receipt
    #[arg(long)]
    admin: bool,
    /// For a trusted gateway, which names the tenant in x-brim-tenant
    #[arg(long)]
    gateway: bool,
    /// Print only a secret, as for BRIM_ENGINE_TOKEN
    #[arg(long)]
    bare: bool,
}

impl Key {
    pub fn run(self) -> anyhow::Result<()> {
        let mut out = std::io::stdout();
        let role = match self.holder.tenant {
            Some(name) => Role::Tenant(name.into()),
            None if self.holder.admin => Role::Admin,
            None if self.holder.gateway => Role::Gateway,
            None => return Ok(writeln!(out, "{}", NewKey::secret()?)?),
        };
        let key = NewKey::new(&role)?;
        Ok(match self.json {
            true => writeln!(out, "{:#}", serde_json::json!(key)),
            false => write!(out, "{}", key.text()),
        }?)
    }
}
