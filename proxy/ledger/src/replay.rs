//! What a plan takes from the ledgers: the hardware that ran, and the traffic to replay.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use brim_meter::Profile;

use crate::level::Level;
use crate::period::Period;
use crate::reader::Ledgers;
use crate::schema::MS_A_MINUTE;
use crate::stored_run::StoredRun;
use crate::totals::Columns;

/// A request as traffic to replay.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrival {
    pub at_ms: i64,
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    /// Zero if it got no answer.
    pub output_tokens: u32,
}

impl Ledgers {
    /// The period's runs of the model that a plan is for, without those that have no profile.
    /// Of the models that generate and ran last, it is the one with the most requests.
    fn runs_to_plan(&self, period: &Period) -> Result<Vec<&StoredRun>> {
        let (within, minutes) = (period.ms(), period.minutes());
        let mut runs: Vec<_> = (self.runs().filter(|run| !run.profile.is_empty()))
            .filter(|run| run.ms.start < within.end && run.ms.end >= within.start)
            .filter(|run| {
                !serde_json::from_str::<Profile>(&run.profile)
                    .is_ok_and(|of| of.shape.pooling.is_some())
            })
            .collect();
        let Some(&last) = runs.iter().max_by_key(|run| run.ms.end) else {
            return Ok(runs);
        };
        let mut requests: BTreeMap<String, f64> = (runs.iter())
            .filter(|run| run.ended_with(last))
            .map(|run| (run.model.clone(), 0.0))
            .collect();
        let quarters = Level::Quarter.start_of(minutes.start)..minutes.end;
        self.totals(Level::Quarter, quarters, Columns::main(), &mut |summed| {
            if let Some(count) = requests.get_mut(&summed.run.model) {
                *count += summed.sums.requests;
            }
            Ok(())
        })?;
        let busiest = requests.iter().max_by(|a, b| a.1.total_cmp(b.1));
        runs.retain(|run| busiest.is_some_and(|(model, _)| *model == run.model));
        Ok(runs)
    }

    /// One model's last well-used profile in the period, and the most replicas that ran that model at
    /// once in its last hour.
    pub fn hardware(&self, period: &Period) -> Result<Option<(Profile, usize)>> {
        let planned = self.runs_to_plan(period)?;
        let runs = || planned.iter().copied();
        let Some(last) = runs().max_by_key(|&run| (run.ms.end, &run.replica)) else {
            return Ok(None);
        };
        let latest = || runs().filter(|run| run.ms.end > last.ms.end - 60 * MS_A_MINUTE);
        let at_once = |at: i64| {
            let running = latest().filter(|run| run.ms.start <= at && at <= run.ms.end);
            let replicas: HashSet<_> = running.map(|run| &run.replica).collect();
            replicas.len()
        };
        let replicas = latest().map(|run| at_once(run.ms.start)).max().unwrap_or(1);
        let alike = runs().filter(|run| run.replica == last.replica);
        let profiles = alike.map(|run| {
            serde_json::from_str::<Profile>(&run.profile).map(|profile| (run.ms.end, profile))
        });
        let profiles = profiles.collect::<Result<Vec<_>, _>>()?;
        let best = profiles
            .into_iter()
            .max_by_key(|(ended, profile)| (profile.steps.min(1000), *ended));
        Ok(best.map(|(_, profile)| (profile, replicas)))
    }

    /// The requests that still have rows, but for those that were not valid, and flex, which needs no capacity.
    /// If [`Self::hardware`] finds a profile, they are only those of its model.
    pub fn arrivals(&self, period: &Period) -> Result<Vec<Arrival>> {
        let (mut arrivals, within) = (Vec::new(), period.ms());
        let model = self.runs_to_plan(period)?.pop().map(|run| &run.model);
        let query =
            "SELECT run, arrived_ms, prompt_tokens, cached_tokens, completion_tokens FROM requests
            WHERE ended_ms >= ? AND ended_ms < ? AND prompt_tokens > 0 AND class != 'flex'";
        self.each_row(query, [within.start, within.end], |run, row| {
            if model.is_some_and(|model| *model != run.model) {
                return Ok(());
            }
            arrivals.push(Arrival {
                at_ms: row.get(1)?,
                prompt_tokens: row.get(2)?,
                cached_tokens: row.get(3)?,
                output_tokens: row.get(4)?,
            });
            Ok(())
        })?;
        Ok(arrivals)
    }
}
