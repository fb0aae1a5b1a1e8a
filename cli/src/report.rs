//! `brim report`.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use brim_config::{Config, prices};
use brim_ledger::{Billing, Dimension, FocusBasis, Ledgers, Period, Question};

const EXAMPLES: &str = "Example:
  brim report --by tenant,day
  brim report --ledger a.db --ledger b.db --from 2026-11 --to 2026-12 --spread --invoice 3600 --format csv
  brim report --from 2026-11 --to 2026-12 --format focus --basis charge --provider Acme --account ml-platform";

/// Reads ledgers, and says who spent what and where the money went.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Report {
    #[command(flatten)]
    ledgers: LedgerFlags,
    /// Any of tenant, model, revision, class, user, tag, tag:KEY, replica, day and hour
    #[arg(long, value_delimiter = ',', default_value = "tenant")]
    by: Vec<Dimension>,
    #[command(flatten)]
    period: PeriodFlags,
    /// Share idle, stalled and unobserved time among the requests, by their cost
    #[arg(long)]
    spread: bool,
    /// What the period really cost; the difference gets a line
    #[arg(long, value_name = "USD", value_parser = brim_ledger::invoice_usd, allow_negative_numbers = true)]
    invoice: Option<f64>,
    /// Spread the invoice even if the ledgers cover under half of the period
    #[arg(long)]
    allow_partial: bool,
    /// Price the period by this config's [cost] and [rates] instead
    #[arg(long, value_name = "FILE")]
    reprice: Option<PathBuf>,
    #[arg(long, value_enum, ignore_case = true, default_value = "table")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    #[command(flatten)]
    focus: FocusFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "For --format focus")]
struct FocusFlags {
    /// What the cost columns hold [default: cost]
    #[arg(long, value_enum, ignore_case = true)]
    basis: Option<Basis>,
    /// Who provides the service and issues the invoice
    #[arg(long, env = "BRIM_PROVIDER", value_name = "NAME", default_value = "brim", value_parser = name)]
    provider: String,
    /// The billing account's id
    #[arg(long, env = "BRIM_ACCOUNT", value_name = "ID", default_value = "brim", value_parser = name)]
    account: String,
    /// The billing account's name [default: its id]
    #[arg(long, env = "BRIM_ACCOUNT_NAME", value_name = "NAME", value_parser = name)]
    account_name: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Basis {
    /// What the hardware cost
    Cost,
    /// Tokens at the price list in [rates]
    Charge,
}

fn name(text: &str) -> Result<String, &'static str> {
    let name = Some(text.trim()).filter(|name| !name.is_empty());
    name.map(String::from).ok_or("must not be empty")
}

impl From<FocusFlags> for Billing {
    fn from(flags: FocusFlags) -> Self {
        Self {
            provider: flags.provider,
            account_name: flags.account_name.unwrap_or(flags.account.clone()),
            account_id: flags.account,
        }
    }
}

#[derive(clap::Args)]
pub struct LedgerFlags {
    /// Repeatable [default: the config's, or brim.db]
    #[arg(long, env = "BRIM_LEDGER", value_name = "FILE", num_args = 1..)]
    ledger: Vec<PathBuf>,
    /// A TOML file, for its ledger's path
    #[arg(long, env = "BRIM_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
}

impl LedgerFlags {
    pub fn paths(mut self) -> Result<Vec<PathBuf>> {
        if self.ledger.is_empty() {
            let config = Config::read_or_default(self.config.as_deref())?;
            self.ledger.push(config.ledger.path());
        }
        Ok(self.ledger)
    }
}

#[derive(clap::Args)]
pub struct PeriodFlags {
    /// The period's start: a month, a day or a time, such as 2026-12-01T09:00
    #[arg(long, value_name = "TIME")]
    from: Option<String>,
    /// The period stops just before this
    #[arg(long, value_name = "TIME")]
    to: Option<String>,
    /// For times, days and hours: UTC, local, or a name such as Europe/Paris
    #[arg(long, value_name = "ZONE", default_value = "UTC")]
    time_zone: String,
}

impl PeriodFlags {
    pub fn period(&self) -> Result<Period> {
        Period::new(self.from.as_deref(), self.to.as_deref(), &self.time_zone)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Csv,
    /// CSV with the columns of FOCUS 1.2, for FinOps tools
    Focus,
}

impl Report {
    pub fn run(self) -> Result<()> {
        ensure!(
            self.focus.basis.is_none() || self.format == Format::Focus,
            "--basis is for --format focus; the other formats have both the cost and the charge"
        );
        let paths = self.ledgers.paths()?;
        let repriced = self.reprice.as_deref().map(prices::repriced).transpose()?;
        let (prices, rates) = repriced.unwrap_or_default();
        let basis = match self.focus.basis {
            None | Some(Basis::Cost) => FocusBasis::Cost,
            Some(Basis::Charge) => FocusBasis::Charge,
        };
        let question = Question {
            by: self.by,
            period: self.period.period()?,
            spread: self.spread,
            invoice_usd: self.invoice,
            allows_partial: self.allow_partial,
            prices,
            rates,
            focus: (self.format == Format::Focus).then_some(basis),
            now_ms: jiff::Timestamp::now().as_millisecond(),
        };
        let report = brim_ledger::Report::new(&Ledgers::open(&paths)?, question)?;
        let format = if self.json { Format::Json } else { self.format };
        // A table shows them itself.
        for warning in report.warnings().iter().filter(|_| format != Format::Table) {
            tracing::warn!("{warning}");
        }
        if format == Format::Focus && self.focus.basis.is_none() && report.has_charges() {
            tracing::warn!("this bills the hardware's cost; --basis charge bills the price list");
        }
        let mut out = BufWriter::with_capacity(1 << 20, std::io::stdout().lock());
        match format {
            Format::Table => Ok(writeln!(out, "{}", report.text()?).and(out.flush())?),
            Format::Json => report.write_json(&mut out),
            Format::Csv => report.write_csv(&mut out),
            Format::Focus => report.write_focus(&self.focus.into(), &mut out),
        }
    }
}
