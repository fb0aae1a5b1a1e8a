//! Steps of decodes and their draft tokens are replayed as CUDA graphs, so that the host launches one
//! thing instead of hundreds.
//!
//! A graph has a fixed row count, so a step is padded up to one of a few sizes. No graph is trusted
//! until it has given the same bits as a direct run. If one fails, the device goes on without any.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use brim_step::Step;

use super::attention::MOST_DECODE_ROWS;
use super::buffers::{Flops, Gpu};
use super::cuda;
use super::recurrence::States;
use crate::device::Pass;
use crate::validate::ValidStep;

pub enum Graphs {
    Off,
    /// By size.
    On(HashMap<usize, Graph>),
    Failed(String),
}

pub enum Graph {
    /// A step of this size has run directly, which let cuBLAS load its kernels outside a capture.
    Warm,
    Checked(cuda::Graph, Flops),
}

impl Graphs {
    /// The rows that `step` runs as, if it can be a graph.
    pub fn size_for(&self, step: &Step, most_samples: usize) -> Option<usize> {
        let rows = step.tokens.len();
        let samples_every_row = step.chunks.iter().all(|chunk| {
            chunk.tokens.len() == chunk.sampled().count() && chunk.tokens.len() <= MOST_DECODE_ROWS
        });
        let size = match rows {
            ..=8 => rows.next_power_of_two(),
            _ => rows.next_multiple_of((rows.next_power_of_two() / 16).max(8)),
        };
        (matches!(self, Self::On(_)) && samples_every_row).then_some(size.min(most_samples))
    }
}

impl Gpu {
    /// Makes the graph for the step that is laid out, if its size has run before and has none.
    pub fn prepare_graph(&mut self, step: ValidStep, size: usize, pass: &mut impl Pass<Self>) {
        if !matches!(&self.graphs, Graphs::On(graphs) if matches!(graphs.get(&size), Some(Graph::Warm)))
        {
            return;
        }
        self.batch.states.iter_mut().for_each(States::discard_saves);
        let captured = self.capture(pass);
        self.batch.lay_out(step, Some(size));
        match (captured, &mut self.graphs) {
            (Ok(graph), Graphs::On(graphs)) => drop(graphs.insert(size, graph)),
            (Ok(_), _) => {}
            (Err(error), graphs) => {
                // At start-up, the line on the kernels says it.
                if matches!(graphs, Graphs::On(graphs) if graphs.values().any(|g| matches!(g, Graph::Checked(..))))
                {
                    tracing::warn!("graphs are off from now on: {error:#}");
                }
                *graphs = Graphs::Failed(format!("{error:#}"));
            }
        }
    }

    /// Runs the step twice, which is harmless: it writes the same keys and values each time, and no state.
    fn capture(&mut self, pass: &mut impl Pass<Self>) -> Result<Graph> {
        self.flops = Flops::default();
        self.cuda.begin_capture().context("a capture failed")?;
        let (passed, graph) = (pass(self), self.cuda.end_capture());
        let (graph, flops) = (passed.and(graph).context("a capture failed")?, self.flops);

        // The replay goes first, while the buffers still hold another step's numbers.
        self.batch.upload(&mut self.cuda)?;
        // SAFETY: the graph was just made from this step.
        unsafe { self.cuda.replay(&graph)? };
        let replayed = self.outcome()?;
        pass(self)?;
        ensure!(
            replayed == self.outcome()?,
            "a replay differed from a direct run"
        );
        Ok(Graph::Checked(graph, flops))
    }

    /// The bytes of the choices, and of the first and last rows of logits.
    fn outcome(&mut self) -> Result<Vec<u8>> {
        self.batch.download_choices(&mut self.cuda)?;
        let (logits, choices) = (
            self.logits.context("the pass sampled nothing")?,
            &self.batch.choices.list,
        );
        let mut bytes = bytemuck::cast_slice(choices).to_vec();
        for row in [0, choices.len() - 1] {
            let mut numbers = vec![0; logits.width * size_of::<f32>()];
            self.cuda.download(logits.row(row), &mut numbers)?;
            bytes.extend(numbers);
        }
        Ok(bytes)
    }

    /// Queues the step that has been uploaded: as its size's graph if there is one, and else directly.
    pub fn launch_step(&mut self, size: Option<usize>, pass: &mut impl Pass<Self>) -> Result<()> {
        if let (Some(size), Graphs::On(graphs)) = (size, &mut self.graphs)
            && let Graph::Checked(graph, flops) = graphs.entry(size).or_insert(Graph::Warm)
        {
            self.flops = *flops;
            // SAFETY: the step is padded to the graph's size, and no buffer is freed after loading.
            return unsafe { self.cuda.replay(graph) };
        }
        self.flops = Flops::default();
        pass(self)
    }
}
