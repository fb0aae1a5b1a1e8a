//! Counters from a dcgm-exporter's Prometheus page, for cards that have no GPM.

use std::time::Duration;

use brim_scrape::{Sample, samples};
use brim_step::Counter;
use reqwest::blocking::{Client, Response};

use super::{Pace, Sampled, Source};

/// A counter's names after `DCGM_FI_`, older first, each with its unit in base units.
type Field = (Counter, &'static [(&'static str, f64)]);

const MIB: f64 = crate::MIB as f64;
#[rustfmt::skip]
const FIELDS: [Field; 8] = [
    (Counter::SmOccupancy, &[("PROF_SM_OCCUPANCY", 1.0), ("PROF_SM_OCCUPANCY_RATIO", 1.0)]),
    (Counter::SmActive, &[("PROF_SM_ACTIVE", 1.0), ("PROF_SM_UTIL_RATIO", 1.0)]),
    (Counter::TensorActive, &[("PROF_PIPE_TENSOR_ACTIVE", 1.0), ("PROF_TENSOR_UTIL_RATIO", 1.0)]),
    (Counter::DramActive, &[("PROF_DRAM_ACTIVE", 1.0), ("PROF_DRAM_UTIL_RATIO", 1.0)]),
    (Counter::PowerWatts, &[("DEV_POWER_USAGE", 1.0), ("DEV_BOARD_POWER_WATTS", 1.0)]),
    (Counter::EnergyJoules, &[("DEV_TOTAL_ENERGY_CONSUMPTION", 1e-3), ("DEV_GPU_ENERGY_JOULES_TOTAL", 1.0)]),
    (Counter::MemoryUsedBytes, &[("DEV_FB_USED", MIB), ("DEV_FB_USED_BYTES", 1.0)]),
    // A mask of reasons.
    (Counter::Throttled, &[("DEV_CLOCK_THROTTLE_REASONS", 1.0), ("DEV_CLOCKS_EVENT_REASONS", 1.0)]),
];

pub struct Dcgm {
    /// Made on the sampler's own thread, since it blocks.
    client: Option<Client>,
    url: String,
    /// What marks this card's lines, after any part of the label's name whose case varies.
    label: (&'static str, String),
    /// The page has no timestamps, so a sample counts as new only when something in it has changed.
    last: Vec<Sampled>,
}

impl Dcgm {
    pub fn new(url: &str, uuid: &str) -> Self {
        let scheme = if url.contains("://") { "" } else { "http://" };
        Self {
            client: None,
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

    fn fetch(&mut self) -> reqwest::Result<String> {
        let client = match &self.client {
            Some(client) => client,
            None => self.client.insert(
                Client::builder()
                    .timeout(Duration::from_secs(2))
                    .no_proxy()
                    .build()?,
            ),
        };
        client
            .get(&self.url)
            .send()
            .and_then(Response::error_for_status)?
            .text()
    }

    /// `own` is this card's samples.
    fn find(&self, own: &[Sample], (counter, names): Field) -> Result<f64, String> {
        if own.is_empty() {
            return Err(format!(
                "{} has no card with {}{}; check that it runs on this host",
                self.url, self.label.0, self.label.1
            ));
        }
        let value = names.iter().find_map(|&(name, unit)| {
            let is_named = |sample: &&Sample| sample.name.strip_prefix("DCGM_FI_") == Some(name);
            Some(own.iter().find(is_named)?.value * unit)
        });
        let names = names.iter().map(|(name, _)| format!("DCGM_FI_{name}"));
        match (value, counter) {
            (None, _) => Err(format!(
                "add {} to dcgm-exporter's counters file",
                names.collect::<Vec<_>>().join(" or ")
            )),
            (Some(mask), Counter::Throttled) => {
                Ok((mask as u64 & super::nvml::THROTTLED.bits() != 0).into())
            }
            (Some(value), _) => Ok(value),
        }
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
        let page = self.fetch().map_err(reqwest::Error::without_url);
        let own = page.as_ref().map(|page| {
            Vec::from_iter(samples(page).filter(|sample| sample.labels.contains(&self.label.1)))
        });
        let read = |field: Field| match &own {
            Ok(own) => (field.0, self.find(own, field)),
            Err(error) => (
                field.0,
                Err(format!(
                    "can't read {} ({error}); check engine.dcgm_url",
                    self.url
                )),
            ),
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
    fn the_names_of_version_4_9_are_read_in_their_own_units() {
        let page = |joules| {
            [
                ("DEV_BOARD_POWER_WATTS", 77.0),
                ("DEV_GPU_ENERGY_JOULES_TOTAL", joules),
                ("DEV_FB_USED_BYTES", 4096.0),
            ]
        };
        let exporter = Exporter::start(&page(196_764.0));
        let mut bench = Bench::new(vec![exporter.source()]);
        bench.sample();
        exporter.set("GPU-1234", &page(196_864.0));
        assert_eq!(bench.sample()[4..7], [77.0, 100.0, 4096.0].map(Some));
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
    #[cfg(all(feature = "cuda", target_os = "linux"))]
    fn the_exporter_fills_in_only_what_nvml_lacks() {
        let nvml = crate::counters::nvml::tests::FakeNvml::start("gpm 0 mw 100000");
        let exporter = Exporter::start(&fields(0.0));
        let mut bench = Bench::new(vec![nvml.card(), exporter.source()]);
        assert_eq!(bench.sample()[..5], [0.3, 0.9, 0.5, 0.7, 100.0].map(Some));
        assert_eq!(bench.log, [""; 0]);
    }
}
