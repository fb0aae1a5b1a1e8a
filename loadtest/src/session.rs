//! Measures targets in turn: once, repeatedly, or at rising rates until goodput is found.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use tokio::sync::{oneshot, watch};

use crate::client::{Client, Connection};
use crate::report::{GOOD_ATTAINMENT, Report};
use crate::run::{Progress, Run, run};
use crate::summary::{Summary, Valuation};
use crate::workload::{Arrivals, Extent, Group, Length, Source, Workload};

/// The most times that a sweep doubles or halves its rate, and how often it then bisects.
const MOST_DOUBLINGS: usize = 10;
const MOST_HALVINGS: usize = 5;
const BISECTIONS: usize = 3;
const SIMULATED_BISECTIONS: usize = 6;

pub struct Target {
    /// Its column's heading.
    pub name: String,
    pub valuation: Valuation,
    model: String,
    server: Server,
}

type Simulation = dyn Fn(&Workload) -> Result<Run> + Send + Sync;

enum Server {
    Real(Arc<Client>),
    Simulated(Arc<Simulation>),
}

impl Target {
    pub async fn connect(
        name: &str,
        connection: &Connection,
        mut valuation: Valuation,
    ) -> Result<Self> {
        let client = Client::connect(connection)
            .await
            .with_context(|| format!("can't use the server at {name}"))?;
        if valuation.peak_flops_per_second.is_none() {
            valuation.peak_flops_per_second = client.peak().await;
        }
        Ok(Self {
            name: name.into(),
            valuation,
            model: client.model.clone(),
            server: Server::Real(Arc::new(client)),
        })
    }

    /// A target whose runs come from a function, and send nothing.
    pub fn simulated(
        name: &str,
        model: &str,
        valuation: Valuation,
        simulation: impl Fn(&Workload) -> Result<Run> + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.into(),
            valuation,
            model: model.into(),
            server: Server::Simulated(Arc::new(simulation)),
        }
    }
}

pub type OnProgress = Box<dyn Fn(&str, Progress)>;

pub struct Session {
    pub workload: Workload,
    pub repeats: usize,
    /// Short requests, not counted, before a target's first run.
    pub warm_up: usize,
    /// Makes the prompts those of an earlier session.
    pub prompt_seed: Option<u64>,
    /// Set to end the session early, with what has finished.
    pub stop: watch::Receiver<bool>,
    pub on_progress: OnProgress,
}

impl Session {
    pub fn stopped(&self) -> bool {
        *self.stop.borrow()
    }

    /// Repeats take turns among the targets, so that a machine's drift falls on all alike.
    pub async fn measure(&self, targets: &[Target], report: &mut Report) -> Result<()> {
        for target in targets {
            self.warm(target).await?;
        }
        for _ in 0..self.repeats {
            for target in targets {
                self.once(target, &self.workload, report).await?;
            }
        }
        Ok(())
    }

    pub async fn sweep(&self, targets: &[Target], report: &mut Report) -> Result<()> {
        for target in targets {
            self.warm(target).await?;
        }
        for target in targets {
            self.find_goodput(target, report).await?;
        }
        Ok(())
    }

    /// Brackets the highest rate with good attainment, then narrows the bracket to about 9%, or to
    /// 1% in a simulation.
    async fn find_goodput(&self, target: &Target, report: &mut Report) -> Result<()> {
        let mut rate = match self.workload.rate() {
            Some(rate) => rate,
            None => {
                let alone = self
                    .unrecorded(target, self.workload.source.clone(), 3)
                    .await?;
                alone.records.len().max(1) as f64 / alone.elapsed.as_secs_f64()
            }
        };
        let mut bisections = match target.server {
            Server::Real(_) => BISECTIONS,
            Server::Simulated(_) => SIMULATED_BISECTIONS,
        };
        let (mut good, mut bad) = (None, None);
        for tried in 1.. {
            let (workload, mut attainment) = (self.workload.at_rate(rate), 0.0);
            for _ in 0..self.repeats {
                attainment += self.once(target, &workload, report).await? / self.repeats as f64;
            }
            *if attainment >= GOOD_ATTAINMENT {
                &mut good
            } else {
                &mut bad
            } = Some(rate);
            rate = match (good, bad) {
                _ if self.stopped() => break,
                (Some(good), Some(bad)) if bisections > 0 => {
                    bisections -= 1;
                    f64::sqrt(good * bad)
                }
                (Some(good), None) if tried <= MOST_DOUBLINGS => 2.0 * good,
                (None, Some(bad)) if tried <= MOST_HALVINGS => bad / 2.0,
                _ => break,
            };
        }
        Ok(())
    }

    /// Gives the run's attainment.
    async fn once(&self, target: &Target, workload: &Workload, report: &mut Report) -> Result<f64> {
        if self.stopped() {
            return Ok(0.0);
        }
        let label = workload.rate().map_or(target.name.clone(), |rate| {
            format!("{} at {rate:.2}/s", target.name)
        });
        let salt = self.prompt_seed.map_or_else(rand::random, |seed| {
            seed.wrapping_add(report.runs_of(&target.name) as u64)
        });
        let run = self.run(target, workload, salt, &label).await?;
        let summary = Summary::new(&run, workload, &target.valuation);
        let attainment = summary.attainment.unwrap_or(0.0);
        report.add(&target.name, &target.model, summary, run.records);
        Ok(attainment)
    }

    async fn warm(&self, target: &Target) -> Result<()> {
        let short = |group: &Group| Group {
            prompt_tokens: Length::fixed(32),
            output_tokens: Length::fixed(8),
            prefix_tokens: 0,
            ..group.clone()
        };
        let source = Source::Synthetic(self.workload.groups().iter().map(short).collect());
        let records = self.unrecorded(target, source, self.warm_up).await?.records;
        if let Some(Err(failure)) = records.first().map(|record| &record.outcome)
            && records.iter().all(|record| record.outcome.is_err())
        {
            bail!("the warm-up of {} failed: {}", target.name, failure.message);
        }
        Ok(())
    }

    async fn unrecorded(&self, target: &Target, source: Source, requests: usize) -> Result<Run> {
        let workload = Workload {
            source,
            arrivals: Arrivals::Closed,
            clients: Some(1),
            extent: Extent::Requests(requests),
            seed: self.workload.seed,
        };
        let label = format!("{} (warming up)", target.name);
        self.run(target, &workload, rand::random(), &label).await
    }

    async fn run(
        &self,
        target: &Target,
        workload: &Workload,
        salt: u64,
        label: &str,
    ) -> Result<Run> {
        let (mut stop, show) = (self.stop.clone(), |progress| {
            (self.on_progress)(label, progress)
        });
        match &target.server {
            Server::Real(client) => run(client, workload, salt, stop, show).await,
            Server::Simulated(simulation) => {
                show(Progress::default());
                let (simulation, workload, (done, run)) =
                    (simulation.clone(), workload.clone(), oneshot::channel());
                // A thread of its own, which Ctrl-C needn't wait for.
                std::thread::spawn(move || done.send(simulation(&workload)).is_ok());
                tokio::select! {
                    run = run => run?,
                    Ok(_) = stop.wait_for(|&stop| stop) => Ok(Run { interrupted: true, ..Run::of(Vec::new()) }),
                }
            }
        }
    }
}

/// Splits `NAME=URL`. With no name, the URL is its own, less any password or query: reports get passed around.
pub fn name_and_url(given: &str) -> (String, &str) {
    match given.split_once('=') {
        Some((name, url)) if !name.contains([':', '/', '?']) => (name.into(), url),
        _ => {
            let (scheme, rest) = given.split_at(given.find("://").map_or(0, |at| at + 3));
            let place = rest.split('?').next().unwrap_or(rest);
            (
                format!("{scheme}{}", place.rsplit('@').next().unwrap_or(place)),
                given,
            )
        }
    }
}

#[test]
fn a_targets_name_holds_no_secret() {
    assert_eq!(
        name_and_url("mine=localhost:80"),
        ("mine".into(), "localhost:80")
    );
    assert_eq!(
        name_and_url("https://me:secret@localhost/v1?key=secret").0,
        "https://localhost/v1"
    );
}
