//! Counters from a dcgm-exporter's Prometheus page, for cards that have no GPM.

use std::time::Duration;

use brim_step::Counter;

use super::{Pace, Sampled, Source};

/// Each counter's names, older first, and what turns its value into the base unit.
type Field = (Counter, &'static [&'static str], fn(f64) -> f64);

const FIELDS: [Field; 8] = [
    (
        Counter::SmOccupancy,
        &[
            "DCGM_FI_PROF_SM_OCCUPANCY",
            "DCGM_FI_PROF_SM_OCCUPANCY_RATIO",
        ],
        |ratio| ratio,
    ),
    (
        Counter::SmActive,
        &["DCGM_FI_PROF_SM_ACTIVE", "DCGM_FI_PROF_SM_UTIL_RATIO"],
        |ratio| ratio,
    ),
    (
        Counter::TensorActive,
        &[
            "DCGM_FI_PROF_PIPE_TENSOR_ACTIVE",
            "DCGM_FI_PROF_TENSOR_UTIL_RATIO",
        ],
        |ratio| ratio,
    ),
    (
        Counter::DramActive,
        &["DCGM_FI_PROF_DRAM_ACTIVE", "DCGM_FI_PROF_DRAM_UTIL_RATIO"],
        |ratio| ratio,
    ),
    (Counter::PowerWatts, &["DCGM_FI_DEV_POWER_USAGE"], |watts| {
        watts
    }),
    (
        Counter::EnergyJoules,
        &["DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"],
        |mj| mj / 1e3,
    ),
    (Counter::MemoryUsedBytes, &["DCGM_FI_DEV_FB_USED"], |mib| {
        mib * f64::from(1 << 20)
    }),
    (
        Counter::Throttled,
        &[
            "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS",
            "DCGM_FI_DEV_CLOCKS_EVENT_REASONS",
        ],
        |reasons| (reasons as u64 & super::nvml::THROTTLED.bits() != 0).into(),
    ),
];

pub struct Dcgm {
    agent: ureq::Agent,
    url: String,
    /// What marks this card's lines, after any part of the label's name whose case varies.
    label: (&'static str, String),
    /// The page has no timestamps, so a sample counts as new only when something in it has changed.
    last: Vec<Sampled>,
}

impl Dcgm {
    pub fn new(url: &str, uuid: &str) -> Self {
        let scheme = if url.contains("://") { "" } else { "http://" };
        let config = ureq::Agent::config_builder()
            .timeout_global(Some(Duration::from_secs(2)))
            .proxy(None);
        Self {
            agent: config.build().into(),
            url: format!(
                "{scheme}{}/metrics",
                url.trim_end_matches('/').trim_end_matches("/metrics")
            ),
            label: ("UUID", format!("=\"{uuid}\"")),
            last: Vec::new(),
        }
    }

    pub fn by_index(url: &str, index: u32) -> Self {
        Self {
            label: ("", format!("gpu=\"{index}\"")),
            ..Self::new(url, "")
        }
    }

    fn find(&self, page: &str, names: &[&str]) -> Result<f64, String> {
        let mut own = page
            .lines()
            .filter(|line| line.contains(&self.label.1))
            .peekable();
        if own.peek().is_none() {
            return Err(format!(
                "{} has no card with {}{}; check that it runs on this host",
                self.url, self.label.0, self.label.1
            ));
        }
        let line = own.find(|line| {
            line.split_once('{')
                .is_some_and(|(name, _)| names.contains(&name))
        });
        line.and_then(|line| {
            line.rsplit_once('}')?
                .1
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        })
        .ok_or_else(|| format!("add {} to dcgm-exporter's counters file", names[0]))
    }
}

impl Source for Dcgm {
    fn pace(&self) -> Pace {
        Pace {
            name: "dcgm-exporter",
            interval: Duration::from_secs(1),
            // Three of the exporter's default intervals.
            stale_after: Duration::from_secs(90),
        }
    }

    fn sample(&mut self) -> Vec<Sampled> {
        let page = (self.agent.get(&self.url).call())
            .and_then(|mut response| response.body_mut().read_to_string())
            .map_err(|error| format!("can't read {} ({error}); check engine.dcgm_url", self.url));
        let read = |(counter, names, convert): Field| {
            let page = page.as_ref().map_err(Clone::clone);
            (
                counter,
                page.and_then(|page| self.find(page, names)).map(convert),
            )
        };
        let sample = Vec::from(FIELDS.map(read));
        match std::mem::replace(&mut self.last, sample.clone()) == sample {
            true => Vec::new(),
            false => sample,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::sync::{Arc, Mutex};

    use super::*;
    use crate::counters::board::tests::Bench;

    /// Serves a page for two cards. With no page it answers 500.
    struct Exporter(Arc<Mutex<Option<String>>>, String);

    impl Exporter {
        fn start(fields: &[(&str, f64)]) -> Self {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let exporter = Self(Arc::default(), listener.local_addr().unwrap().to_string());
            let page = exporter.0.clone();
            std::thread::spawn(move || {
                for mut socket in listener.incoming().flatten() {
                    let head: Vec<_> = BufReader::new(&socket)
                        .lines()
                        .map_while(Result::ok)
                        .take_while(|l| !l.is_empty())
                        .collect();
                    let page = page
                        .lock()
                        .unwrap()
                        .clone()
                        .filter(|_| head[0].starts_with("GET /metrics "));
                    let status = if page.is_some() { 200 } else { 500 };
                    let _ = write!(
                        socket,
                        "HTTP/1.1 {status} \r\nconnection: close\r\n\r\n{}",
                        page.unwrap_or_default()
                    );
                }
            });
            exporter.set("GPU-1234", fields);
            exporter
        }

        fn set(&self, uuid: &str, fields: &[(&str, f64)]) {
            let lines = |&(name, value): &(&str, f64)| {
                let line = |uuid, value| {
                    format!(
                        "DCGM_FI_{name}{{gpu=\"0\",UUID=\"{uuid}\",modelName=\"A100 {{x}}\"}} {value}\n"
                    )
                };
                format!(
                    "# TYPE DCGM_FI_{name} gauge\n{}{}",
                    line("GPU-12345", 0.01),
                    line(uuid, value)
                )
            };
            *self.0.lock().unwrap() = Some(fields.iter().map(lines).collect());
        }

        fn source(&self) -> Box<dyn Source> {
            Box::new(Dcgm::new(&self.1, "GPU-1234"))
        }
    }

    fn fields(millijoules: f64) -> [(&'static str, f64); 8] {
        [
            ("PROF_SM_OCCUPANCY", 0.3),
            ("PROF_SM_ACTIVE", 0.9),
            ("PROF_TENSOR_UTIL_RATIO", 0.5),
            ("PROF_DRAM_UTIL_RATIO", 0.7),
            ("DEV_POWER_USAGE", 250.5),
            ("DEV_TOTAL_ENERGY_CONSUMPTION", millijoules),
            ("DEV_FB_USED", 2.0),
            ("DEV_CLOCKS_EVENT_REASONS", 32.0),
        ]
    }

    #[test]
    fn this_cards_values_are_read_under_old_and_new_names_and_survive_a_reset() {
        let exporter = Exporter::start(&fields(5000.0));
        let mut bench = Bench::new(vec![exporter.source()]);
        assert_eq!(
            bench.sample(),
            [0.3, 0.9, 0.5, 0.7, 250.5, 0.0, 2_097_152.0, 1.0].map(Some)
        );
        for (millijoules, joules) in [(8000.0, 3.0), (1000.0, 4.0)] {
            exporter.set("GPU-1234", &fields(millijoules));
            assert_eq!(bench.sample()[Counter::EnergyJoules as usize], Some(joules));
        }
    }

    #[test]
    fn a_field_that_is_off_or_blank_is_absent() {
        let exporter = Exporter::start(&fields(0.0)[1..]);
        let mut bench = Bench::new(vec![exporter.source()]);
        assert_eq!(bench.sample()[..2], [None, Some(0.9)]);
        bench.assert_logged(&["add DCGM_FI_PROF_SM_OCCUPANCY"]);
        exporter.set("GPU-1234", &fields(9.223372036854776e18)[1..]);
        assert_eq!(bench.sample()[Counter::EnergyJoules as usize], None);
        bench.assert_logged(&["impossible value"]);
    }

    #[test]
    fn a_page_that_stops_changing_ages_and_goes_stale() {
        let exporter = Exporter::start(&fields(0.0));
        let mut bench = Bench::new(vec![exporter.source()]);
        bench.sample();
        bench.after(Duration::from_secs(60));
        bench.sample();
        assert_eq!(
            bench.after(Duration::ZERO)[0].unwrap().age,
            Duration::from_secs(60)
        );
        assert_eq!(bench.after(Duration::from_secs(31)), [None; 8]);
        bench.assert_logged(&["dcgm-exporter has had no new value"]);
        exporter.set("GPU-1234", &fields(1.0));
        assert_eq!(bench.sample()[0], Some(0.3));
    }

    #[test]
    fn a_lost_card_or_a_failing_exporter_leaves_no_reading() {
        let exporter = Exporter::start(&fields(0.0));
        let mut bench = Bench::new(vec![exporter.source()]);
        exporter.set("GPU-other", &fields(0.0));
        assert_eq!(bench.sample(), [None; 8]);
        bench.assert_logged(&["no card with UUID=\"GPU-1234\""]);
        exporter.set("GPU-1234", &fields(0.0));
        bench.sample();
        *exporter.0.lock().unwrap() = None;
        assert_eq!(bench.sample(), [None; 8]);
        bench.assert_logged(&["500", "engine.dcgm_url"]);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn the_exporter_fills_in_only_what_nvml_lacks() {
        let nvml = crate::counters::nvml::tests::FakeNvml::build("gpm 0 mw 100000");
        let exporter = Exporter::start(&fields(0.0));
        let mut bench = Bench::new(vec![nvml.source("GPU-1234"), exporter.source()]);
        assert_eq!(bench.sample()[..5], [0.3, 0.9, 0.5, 0.7, 100.0].map(Some));
        assert_eq!(bench.log, [""; 0]);
    }
}
