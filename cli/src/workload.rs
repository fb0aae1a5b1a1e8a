//! From flags and a workload file to a workload. A flag beats the file.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brim_loadtest::{Arrivals, Extent, Group, Length, Source, Trace, Window, Workload};
use brim_meter::Targets;

use crate::config::workload::{Burstiness, Clients, Requests, TokenCount, Traffic, WorkloadFile};
use crate::config::{Milliseconds, Positive};

const DEFAULT_CLIENTS: usize = 32;
const DEFAULT_TOKENS: usize = 128;
const DEFAULT_TIME: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(next_help_heading = "Workload")]
pub struct WorkloadFlags {
    /// A TOML file of arrivals, lengths, shared prefixes and kinds of traffic
    #[arg(long, value_name = "FILE")]
    workload: Option<PathBuf>,
    /// Requests in flight: a closed loop, or with --rate a cap [default: 32 in a closed loop]
    #[arg(long, value_name = "COUNT")]
    clients: Option<Clients>,
    /// Requests a second, arriving whether or not the server keeps up
    #[arg(long)]
    rate: Option<Positive>,
    /// The gaps' standard deviation over their mean: 0 is even, 1 is Poisson, more is bursty [default: 1]
    #[arg(long)]
    burstiness: Option<Burstiness>,
    /// Requests in a run [default: two for each client, or a whole trace]
    #[arg(long, value_name = "COUNT", conflicts_with = "seconds")]
    requests: Option<Requests>,
    /// How long to send for [default: 30 with a rate]
    #[arg(long)]
    seconds: Option<Positive>,
    /// Tokens in each prompt [default: 128]
    #[arg(long, value_name = "COUNT", conflicts_with = "trace")]
    prompt_tokens: Option<TokenCount>,
    /// Tokens in each answer, where a trace gives none [default: 128]
    #[arg(long, value_name = "COUNT")]
    output_tokens: Option<TokenCount>,
    /// Replay an Azure CSV, a Mooncake JSON Lines file, or JSON Lines of real prompts
    #[arg(long, value_name = "FILE", conflicts_with = "workload")]
    trace: Option<PathBuf>,
    /// The part of the trace to use, in seconds from its start
    #[arg(long, value_name = "FROM:TO", requires = "trace")]
    window: Option<Window>,
    /// Replay the trace this many times as fast
    #[arg(long, requires = "trace", conflicts_with_all = ["rate", "burstiness"])]
    speed: Option<Positive>,
    /// Multiply the lengths that the trace gives by this; real prompts keep their text
    #[arg(long, requires = "trace", value_name = "FACTOR")]
    length_scale: Option<Positive>,
    /// The target for the first token [default: 2000]
    #[arg(long, value_name = "MS")]
    ttft_ms: Option<Milliseconds>,
    /// The target for the mean time between tokens [default: 100]
    #[arg(long, value_name = "MS")]
    tpot_ms: Option<Milliseconds>,
    /// Fixes arrivals and lengths [default: 0]
    #[arg(long)]
    seed: Option<u64>,
}

impl WorkloadFlags {
    pub fn workload(&self, sweep: bool, targets: Option<Targets>) -> Result<Workload> {
        let mut file = self
            .workload
            .as_deref()
            .map(WorkloadFile::read)
            .transpose()?
            .unwrap_or_default();
        // A flag that chooses a kind of arrivals or extent replaces the file's choice as a whole.
        if self.clients.is_some() || self.rate.is_some() {
            (file.clients, file.rate) = (self.clients, self.rate);
        }
        if self.requests.is_some() || self.seconds.is_some() {
            (file.requests, file.seconds) = (self.requests, self.seconds);
        }
        let groups = file.traffic.iter().enumerate().map(|(index, traffic)| {
            self.group(
                index,
                traffic,
                targets.unwrap_or(brim_batcher::Settings::default().targets),
            )
        });
        let mut groups = groups.collect::<Result<Vec<_>>>()?;
        ensure!(!groups.is_empty(), "the workload has no [[traffic]]");

        let trace = self.trace()?;
        let burstiness = self.burstiness.or(file.burstiness).map(f64::from);
        let timed = trace.as_ref().is_some_and(Trace::is_timed);
        let open = file.rate.is_some() || sweep;
        let arrivals = match (file.clients, burstiness) {
            (_, None) if timed && (open || file.clients.is_none() || self.speed.is_some()) => {
                Arrivals::Replay {
                    speed: self.speed.map_or(1.0, Into::into),
                }
            }
            _ if self.speed.is_some() => bail!("--speed needs a trace with timestamps"),
            (_, Some(_)) if !open && self.burstiness.is_some() => {
                bail!("--burstiness needs --rate")
            }
            _ if !open => Arrivals::Closed,
            // A sweep with no rate finds its own first one.
            _ => Arrivals::Random {
                rate: file.rate.map_or(0.0, Into::into),
                burstiness: burstiness.unwrap_or(1.0),
            },
        };
        let clients = file
            .clients
            .map(usize::from)
            .or((arrivals == Arrivals::Closed).then_some(DEFAULT_CLIENTS));
        let extent = match (file.requests, file.seconds, &trace, clients) {
            (Some(_), Some(_), ..) => {
                bail!("the workload gives both requests and seconds; keep one")
            }
            (Some(requests), ..) => Extent::Requests(requests.into()),
            (_, Some(seconds), ..) => Extent::Time(Duration::from_secs_f64(seconds.into())),
            (_, _, Some(trace), _) if !sweep => Extent::Requests(trace.len()),
            (_, _, _, Some(clients)) if !open => Extent::Requests((2 * clients).max(8)),
            _ => Extent::Time(DEFAULT_TIME),
        };
        if let (Arrivals::Replay { .. }, Extent::Requests(wanted), Some(trace)) =
            (arrivals, extent, &trace)
        {
            ensure!(
                wanted <= trace.len(),
                "--requests is {wanted}, but the trace has {} to replay",
                trace.len()
            );
        }
        let source = match trace {
            Some(trace) => Source::Trace(trace.into(), groups.remove(0)),
            None => Source::Synthetic(groups),
        };
        let workload = Workload {
            source,
            arrivals,
            clients,
            extent,
            seed: self.seed.or(file.seed).unwrap_or(0),
        };
        Ok(file
            .rate
            .map_or(workload.clone(), |rate| workload.at_rate(rate.into())))
    }

    fn trace(&self) -> Result<Option<Trace>> {
        let Some(path) = &self.trace else {
            return Ok(None);
        };
        let mut trace = Trace::read(path)?;
        if let Some(window) = self.window {
            trace = trace.window(window)?;
        }
        Ok(Some(
            trace.scale_lengths(self.length_scale.map_or(1.0, Into::into)),
        ))
    }

    fn group(&self, index: usize, traffic: &Traffic, targets: Targets) -> Result<Group> {
        let name = traffic
            .name
            .clone()
            .unwrap_or(format!("traffic {}", index + 1));
        let length = |flag: Option<TokenCount>, file: Option<Length>| {
            flag.map(|tokens| Length::fixed(tokens.into()))
                .or(file)
                .unwrap_or(Length::fixed(DEFAULT_TOKENS))
        };
        let key = |variable| {
            std::env::var(variable)
                .with_context(|| format!("{name} takes its API key from {variable}; set it"))
        };
        Ok(Group {
            share: traffic.share.map_or(1.0, Into::into),
            prompt_tokens: length(self.prompt_tokens, traffic.prompt_tokens.map(Into::into)),
            output_tokens: length(self.output_tokens, traffic.output_tokens.map(Into::into)),
            prefix_tokens: traffic.prefix_tokens.map_or(0, Into::into),
            prefixes: traffic.prefixes.map_or(1, Into::into),
            targets: Targets {
                ttft: self
                    .ttft_ms
                    .or(traffic.ttft_ms)
                    .map_or(targets.ttft, Into::into),
                tpot: self
                    .tpot_ms
                    .or(traffic.tpot_ms)
                    .map_or(targets.tpot, Into::into),
            },
            sends_targets: [self.ttft_ms, self.tpot_ms, traffic.ttft_ms, traffic.tpot_ms]
                .iter()
                .any(Option::is_some),
            service_tier: traffic.service_tier.clone(),
            api_key: traffic.api_key_env.as_ref().map(key).transpose()?,
            name,
        })
    }
}
