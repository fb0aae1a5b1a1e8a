//! `brim report`.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use brim_config::{Amount, Config, prices};
use brim_ledger::{Dimension, Ledgers, Period, Question};

const EXAMPLES: &str = "Example:
  brim report --by tenant,day
  brim report --ledger a.db --ledger b.db --from 2026-11 --to 2026-12 --spread --invoice 3600 --format csv";

/// Reads ledgers, and says who spent what and where the money went.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Report {
    /// Repeatable; a run that is in several files counts once [default: the config's, or brim.db]
    #[arg(long, env = "BRIM_LEDGER", value_name = "FILE", num_args = 1..)]
    ledger: Vec<PathBuf>,
    /// A TOML file, for its ledger's path
    #[arg(long, env = "BRIM_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Any of tenant, model, class, user, tag, tag:KEY, replica, day and hour
    #[arg(long, value_delimiter = ',', default_value = "tenant")]
    by: Vec<Dimension>,
    #[command(flatten)]
    period: PeriodFlags,
    /// Share idle, stalled and unobserved time among the requests, by their cost
    #[arg(long)]
    spread: bool,
    /// What the period really cost; the difference gets a line
    #[arg(long, value_name = "USD")]
    invoice: Option<Amount>,
    /// Price the period by this config's [cost] and [rates] instead
    #[arg(long, value_name = "FILE")]
    reprice: Option<PathBuf>,
    #[arg(long, value_enum, ignore_case = true, default_value = "table")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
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
    pub fn run(mut self) -> Result<()> {
        if self.ledger.is_empty() {
            let config = Config::read_or_default(self.config.as_deref())?;
            self.ledger.push(config.ledger.path());
        }
        let other = Config::read_or_default(self.reprice.as_deref())?;
        let (prices, rates) = (prices::configured(&other.cost)?, prices::rates(&other)?);
        if other.cost.busy_watts.or(other.cost.idle_watts).is_some() {
            tracing::warn!(
                "--reprice keeps the joules that were booked, whatever its busy_watts and idle_watts"
            );
        }
        ensure!(
            self.reprice.is_none() || prices.is_some() || rates.is_some(),
            "the config for --reprice sets no price in [cost] or [rates]"
        );
        let mut by = Vec::new();
        // A FOCUS row lies within one billing period.
        for dimension in self
            .by
            .into_iter()
            .chain((self.format == Format::Focus).then_some(Dimension::Day))
        {
            by.extend((!by.contains(&dimension)).then_some(dimension));
        }
        let question = Question {
            by,
            period: self.period.period()?,
            spread: self.spread,
            invoice_usd: self.invoice.map(Into::into),
            prices,
            rates,
            now_ms: jiff::Timestamp::now().as_millisecond(),
        };
        let report = brim_ledger::Report::new(&Ledgers::open(&self.ledger)?, question)?;
        let mut out = BufWriter::new(std::io::stdout().lock());
        match if self.json { Format::Json } else { self.format } {
            Format::Table => Ok(writeln!(out, "{}", report.text()?).and(out.flush())?),
            Format::Json => report.write_json(out),
            Format::Csv => report.write_csv(out),
            Format::Focus => report.write_focus(out),
        }
    }
}
