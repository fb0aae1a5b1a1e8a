//! `brim key`.

use brim_gateway::hash_key;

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
    pub fn run(self) {
        let mut secret = [0; 24];
        getrandom::fill(&mut secret).expect("the system has a source of randomness");
        let key = format!("brim-{}", hex::encode(secret));
        let hash = hex::encode(hash_key(&key));
        let is_in_keys_table = self.holder.tenant.is_none();
        let config = match self.holder {
            Holder {
                tenant: Some(name), ..
            } => format!(
                "[[tenants]]\nname = {}\napi_key_sha256 = \"{hash}\"\n",
                toml::Value::String(name)
            ),
            Holder { admin: true, .. } => format!("[keys]\nadmin_sha256 = \"{hash}\"\n"),
            Holder { gateway: true, .. } => format!("[keys]\ngateway_sha256 = \"{hash}\"\n"),
            _ => return println!("{key}"),
        };
        match self.json {
            true => println!(
                "{:#}",
                serde_json::json!({"key": key, "sha256": hash, "config": config})
            ),
            false => {
                let caveat = if is_in_keys_table {
                    " (if it has [keys] already, add only the second line, under that)"
                } else {
                    ""
                };
                print!(
                    "The key, which is kept nowhere:\n\n{key}\n\nFor the config{caveat}:\n\n{config}"
                )
            }
        }
    }
}
