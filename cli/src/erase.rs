//! `brim erase`.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use brim_ledger::Erasure;
use clap::builder::NonEmptyStringValueParser;

use crate::report::LedgerFlags;

const PATIENCE: Duration = Duration::from_secs(30);

/// Takes one user's name and tags out of ledgers, for good. No tenant's total changes.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  brim erase --user ann@example.com --tenant search")]
pub struct Erase {
    /// As requests gave it in `user`
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    user: String,
    /// Only this tenant's user [default: every tenant's]
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Leave the tags of the user's requests, so that no tag's total changes
    #[arg(long)]
    keep_tags: bool,
    #[command(flatten)]
    ledgers: LedgerFlags,
}

impl Erase {
    pub fn run(self) -> Result<()> {
        let erasure = Erasure {
            user: self.user,
            tenant: self.tenant,
            keeps_tags: self.keep_tags,
            patience: PATIENCE,
        };
        for path in self.ledgers.paths()? {
            writeln!(std::io::stdout(), "{}", erasure.apply_and_tell(&path)?)?;
        }
        Ok(())
    }
}
