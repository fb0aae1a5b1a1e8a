//! The `brim` binary: flags, config and wiring.

mod audit;
mod check;
mod compare;
mod config;
mod device;
mod hardware;
mod load;
mod measure;
mod model;
mod plan;
mod prices;
mod reload;
mod report;
mod serve;
mod settings;
mod simulate;
mod workload;

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

/// An LLM inference server that batches continuously and gives every request a receipt.
#[derive(Parser)]
#[command(version, after_help = "Example:\n  brim serve")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "there is one, made once")]
enum Command {
    Serve(serve::Serve),
    Compare(compare::Compare),
    Load(load::Load),
    Report(report::Report),
    Simulate(simulate::Simulate),
    Plan(plan::Plan),
    Audit(audit::Audit),
    Check(check::Check),
}

fn main() -> ExitCode {
    match run(Arguments::parse().command) {
        Ok(status) => status,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<ExitCode> {
    let quiet = match command {
        Command::Serve(_) => "warn,brim=info",
        _ => "warn,brim=info,brim_gateway=warn",
    };
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(
            std::env::var("BRIM_LOG").unwrap_or(quiet.into()),
        )?)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();

    // Each stream is a socket, and the usual limit of 1,024 is a soft one.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("can't raise the limit on open files: {error}");
    }
    let workers = match command {
        Command::Load(_) => device::cores().min(8),
        // The kernels need the cores more than the gateway does.
        _ => (device::cores() / 4).clamp(1, 8),
    };
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .enable_all()
        .build()?;
    runtime.block_on(async {
        match command {
            Command::Serve(serve) => serve.run().await.map(|()| ExitCode::SUCCESS),
            Command::Compare(compare) => compare.run().await,
            Command::Load(load) => load.run().await,
            Command::Simulate(simulate) => simulate.run().await,
            Command::Report(report) => report.run().map(|()| ExitCode::SUCCESS),
            Command::Plan(plan) => plan.run().await.map(|()| ExitCode::SUCCESS),
            Command::Audit(audit) => audit.run().await.map(|()| ExitCode::SUCCESS),
            Command::Check(check) => check.run().map(|()| ExitCode::SUCCESS),
        }
    })
}
