//! The device's counters, sampled off the step thread.
//!
//! Each source has a thread of its own, so one that hangs only lets its readings go stale.

mod board;
mod dcgm;
mod nvml;
mod rapl;
#[cfg(all(test, feature = "cuda", target_os = "linux"))]
mod slow_loop;

use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Result;
use brim_step::{Counter, Counters, DeviceKind};

use board::Board;

/// A value, or why there is none and how to get one.
type Sampled = (Counter, Result<f64, String>);

trait Source: Send + 'static {
    fn pace(&self) -> Pace;

    /// Leaves out any counter that it has no news of.
    fn sample(&mut self) -> Vec<Sampled>;
}

#[derive(Clone, Copy)]
struct Pace {
    name: &'static str,
    interval: Duration,
    stale_after: Duration,
}

pub struct Monitor {
    board: Arc<Mutex<Board>>,
    /// Dropping these stops the threads.
    _running: Vec<mpsc::Sender<()>>,
}

fn lock(board: &Mutex<Board>) -> MutexGuard<'_, Board> {
    board
        .lock()
        .unwrap_or_else(|poisoned| poisoned.into_inner())
}

impl Monitor {
    pub fn start(device: &DeviceKind, dcgm_url: Option<&str>) -> Result<Self> {
        let mut sources: Vec<Box<dyn Source>> = Vec::new();
        match device {
            DeviceKind::Cpu { .. } => {
                sources.push(Box::new(rapl::Rapl::new(Path::new(rapl::POWERCAP))))
            }
            DeviceKind::Gpu { uuid } if uuid.is_empty() => {}
            DeviceKind::Gpu { uuid } => {
                sources.push(Box::new(nvml::Nvml::new(nvml::LIBRARY.as_ref(), uuid)));
                // An exporter lists a MIG slice under its card's UUID, with the whole card's power.
                let dcgm_url = dcgm_url.filter(|_| !uuid.starts_with(nvml::SLICE));
                sources.extend(dcgm_url.map(|url| Box::new(dcgm::Dcgm::new(url, uuid)) as _));
            }
        }
        Self::watch(sources)
    }

    /// The name and UUID of one of this machine's cards, if NVML is here and has it.
    pub fn card(index: u32) -> Option<(String, String)> {
        nvml::identify(nvml::LIBRARY.as_ref(), index)
    }

    /// For a device that another program is using: this machine's CPU or card, or an exporter's card
    /// by its index.
    pub fn beside(
        is_this_cpu: bool,
        uuid: Option<String>,
        exporter: Option<(&str, u32)>,
    ) -> Result<Self> {
        let mut sources: Vec<Box<dyn Source>> = Vec::new();
        sources
            .extend(is_this_cpu.then(|| Box::new(rapl::Rapl::new(Path::new(rapl::POWERCAP))) as _));
        sources
            .extend(uuid.map(|uuid| Box::new(nvml::Nvml::new(nvml::LIBRARY.as_ref(), &uuid)) as _));
        sources
            .extend(exporter.map(|(url, index)| Box::new(dcgm::Dcgm::by_index(url, index)) as _));
        Self::watch(sources)
    }

    /// Where several sources have a counter, the first is believed.
    fn watch(sources: Vec<Box<dyn Source>>) -> Result<Self> {
        let board = Arc::new(Mutex::new(Board::new(
            sources.iter().map(|source| source.pace()),
        )));
        let mut running = Vec::new();
        for (index, mut source) in sources.into_iter().enumerate() {
            let (board, (sender, stop)) = (board.clone(), mpsc::channel());
            running.push(sender);
            std::thread::Builder::new()
                .name("brim-counters".into())
                .spawn(move || {
                    loop {
                        let sample = source.sample();
                        lock(&board).post(index, sample, Instant::now());
                        if stop.recv_timeout(source.pace().interval)
                            != Err(RecvTimeoutError::Timeout)
                        {
                            break;
                        }
                    }
                })?;
        }
        Ok(Self {
            board,
            _running: running,
        })
    }

    /// Logs one line when counters go missing, and no more until they have come back.
    pub fn read(&self) -> Counters {
        let (counters, news) = lock(&self.board).read(Instant::now());
        news.iter().for_each(|line| tracing::warn!("{line}"));
        counters
    }

    /// Each counter that this device should have: its value, or why it has none.
    pub fn explain(&self) -> Vec<(Counter, Result<f64, String>)> {
        lock(&self.board).explain(Instant::now())
    }
}
