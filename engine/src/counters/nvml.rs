//! Counters from NVML. The four activity ratios come from GPM, on Hopper and later.
//!
//! A MIG slice has its own ratios and memory, and its card's throttling. It has no power or energy.

use std::ffi::OsStr;
use std::time::Duration;

use brim_step::Counter;
use nvml_wrapper::Device;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::gpm::{GpmSample, gpm_metrics_get};

use super::{Pace, Sampled, Source};

/// The unversioned name comes only with the development package.
pub const LIBRARY: &str = "libnvidia-ml.so.1";

/// What a MIG slice's UUID starts with.
pub const SLICE: &str = "MIG-";
const SHARED_POWER: &str = "a MIG slice shares its card's power, so its joules are modelled; it has the activity ratios, memory and throttling";

const RATIOS: [(Counter, GpmMetricId); 4] = [
    (Counter::SmOccupancy, GpmMetricId::SmOccupancy),
    (Counter::SmActive, GpmMetricId::SmUtil),
    (Counter::TensorActive, GpmMetricId::AnyTensorUtil),
    (Counter::DramActive, GpmMetricId::DramBwUtil),
];

/// An idle card and a clock limit that its owner set are not throttling.
pub const THROTTLED: ThrottleReasons = ThrottleReasons::SW_POWER_CAP
    .union(ThrottleReasons::HW_SLOWDOWN)
    .union(ThrottleReasons::SW_THERMAL_SLOWDOWN)
    .union(ThrottleReasons::HW_THERMAL_SLOWDOWN)
    .union(ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN);

struct Handles {
    card: Device<'static>,
    /// With its GPU instance's id.
    slice: Option<(Device<'static>, u32)>,
}

impl Handles {
    #[allow(unsafe_code)]
    fn of(nvml: &'static nvml_wrapper::Nvml, uuid: &str) -> Result<Self, NvmlError> {
        let device = nvml.device_by_uuid(uuid)?;
        if !uuid.starts_with(SLICE) {
            return Ok(Self {
                card: device,
                slice: None,
            });
        }
        let (get_id, mut id) = (nvml_sym(nvml.lib().nvmlDeviceGetGpuInstanceId.as_ref())?, 0);
        // SAFETY: the handle is live, and the pointer is to an integer of the right size.
        nvml_try(unsafe { get_id(device.handle(), &raw mut id) })?;
        Ok(Self {
            card: device.mig_parent_device()?,
            slice: Some((device, id)),
        })
    }
}

pub struct Nvml {
    device: Result<Handles, String>,
    /// A ratio is the difference between two samples.
    previous: Option<GpmSample<'static>>,
}

impl Nvml {
    pub fn new(library: &OsStr, uuid: &str) -> Self {
        let opened = nvml_wrapper::Nvml::builder().lib_path(library).init().map_err(|error| {
            format!("NVML can't start ({error}); in a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility")
        });
        // NVML is one for the whole process, so it is never shut down.
        let device = opened.and_then(|nvml| {
            Handles::of(Box::leak(Box::new(nvml)), uuid).map_err(|error| {
                format!("NVML can't find {uuid} ({error}); check that nvidia-smi -L lists it")
            })
        });
        Self {
            device,
            previous: None,
        }
    }
}

pub fn identify(library: &OsStr, index: u32) -> Option<(String, String)> {
    let nvml = nvml_wrapper::Nvml::builder()
        .lib_path(library)
        .init()
        .ok()?;
    let device = nvml.device_by_index(index).ok()?;
    device.name().ok().zip(device.uuid().ok())
}

fn why(error: &NvmlError) -> String {
    match error {
        NvmlError::GpuLost => "the GPU is lost; it needs a reset or a reboot".into(),
        _ => format!("NVML says \"{error}\"; set engine.dcgm_url to read a dcgm-exporter"),
    }
}

fn ratios(
    Handles { card, slice }: &Handles,
    previous: &mut Option<GpmSample<'static>>,
) -> Result<Vec<Sampled>, String> {
    let before = previous.take();
    match card.gpm_support() {
        Ok(true) => {}
        Ok(false) | Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_)) => {
            let needs =
                "NVML's GPM needs a Hopper or later card, and may be off in a virtual machine";
            return Err(format!(
                "{needs}; set engine.dcgm_url to read a dcgm-exporter"
            ));
        }
        Err(error) => return Err(why(&error)),
    }
    let now = match slice {
        Some((_, id)) => card.gpm_mig_sample(*id),
        None => card.gpm_sample(),
    };
    let now = previous.insert(now.map_err(|error| why(&error))?);
    let Some(before) = before else {
        return Ok(Vec::new());
    };
    let percents = gpm_metrics_get(card.nvml(), &before, now, &RATIOS.map(|(_, id)| id))
        .map_err(|error| why(&error))?;
    let ratios = percents.into_iter().map(|percent| {
        percent
            .map(|p| p.value / 100.0)
            .map_err(|error| why(&error))
    });
    Ok(RATIOS
        .iter()
        .map(|&(counter, _)| counter)
        .zip(ratios)
        .collect())
}

impl Source for Nvml {
    fn pace(&self) -> Pace {
        Pace {
            name: "NVML",
            // GPM needs its samples more than 100 ms apart.
            interval: Duration::from_millis(250),
            stale_after: Duration::from_secs(5),
        }
    }

    fn sample(&mut self) -> Vec<Sampled> {
        let device = match &self.device {
            Ok(device) => device,
            Err(reason) => {
                return Counter::ALL
                    .map(|counter| (counter, Err(reason.clone())))
                    .into();
            }
        };
        let mut sample = ratios(device, &mut self.previous).unwrap_or_else(|reason| {
            RATIOS
                .map(|(counter, _)| (counter, Err(reason.clone())))
                .into()
        });
        let (card, slice) = (&device.card, device.slice.as_ref().map(|(slice, _)| slice));
        let own = |value: Result<f64, NvmlError>| value.map_err(|error| why(&error));
        let whole_card = |value| slice.map_or(own(value), |_| Err(SHARED_POWER.into()));
        sample.extend([
            (
                Counter::PowerWatts,
                whole_card(card.power_usage().map(|mw| f64::from(mw) / 1e3)),
            ),
            (
                Counter::EnergyJoules,
                whole_card(card.total_energy_consumption().map(|mj| mj as f64 / 1e3)),
            ),
            (
                Counter::MemoryUsedBytes,
                own(slice
                    .unwrap_or(card)
                    .memory_info()
                    .map(|memory| memory.used as f64)),
            ),
            (
                Counter::Throttled,
                own(card
                    .current_throttle_reasons()
                    .map(|why| why.intersects(THROTTLED).into())),
            ),
        ]);
        sample
    }
}

#[cfg(test)]
#[cfg(all(feature = "cuda", target_os = "linux"))]
pub mod tests {
    use super::*;
    use crate::counters::Monitor;
    use crate::counters::board::tests::Bench;

    const UUID: &str = "GPU-11111111-1111-1111-1111-111111111111";

    /// A copy of the fake library, which reads its state from a file on every call.
    pub struct FakeNvml(tempfile::TempDir);

    impl FakeNvml {
        pub fn start(state: &str) -> Self {
            let fake = Self(tempfile::tempdir().unwrap());
            let built = std::env::var("FAKE_CUDA").expect("scripts/check_cuda runs these tests");
            std::fs::copy(format!("{built}/{LIBRARY}"), fake.0.path().join(LIBRARY)).unwrap();
            fake.set(state);
            fake
        }

        pub fn set(&self, state: &str) {
            std::fs::write(self.0.path().join("state"), state).unwrap();
        }

        pub(in crate::counters) fn card(&self) -> Box<dyn Source> {
            self.source(UUID)
        }

        fn source(&self, uuid: &str) -> Box<dyn Source> {
            Box::new(Nvml::new(self.0.path().join(LIBRARY).as_os_str(), uuid))
        }
    }

    const NORMAL: &str =
        "gpm 1 metric3 25 metric2 93 metric5 40 metric10 75 mw 600500 bytes 4096 reasons 1";

    fn normal(more: &str) -> String {
        format!("{more} {NORMAL} mj 1000")
    }

    fn started() -> (FakeNvml, Bench) {
        let fake = FakeNvml::start(&normal(""));
        let mut bench = Bench::new(vec![fake.card()]);
        assert_eq!(bench.sample()[..4], [None; 4], "a ratio needs two samples");
        (fake, bench)
    }

    #[test]
    fn values_arrive_in_base_units_with_their_age() {
        let (fake, mut bench) = started();
        fake.set(&normal("mj 151000"));
        assert_eq!(
            bench.sample(),
            [0.25, 0.93, 0.4, 0.75, 600.5, 150.0, 4096.0, 0.0].map(Some)
        );
        assert_eq!(
            bench.after(Duration::from_secs(2))[0].unwrap().age,
            Duration::from_secs(2)
        );
        fake.set(&normal("reasons 4"));
        assert_eq!(bench.sample()[Counter::Throttled as usize], Some(1.0));
        assert_eq!(bench.log, [""; 0]);
    }

    #[test]
    fn an_unsupported_counter_is_absent_and_logged_once() {
        let (fake, mut bench) = started();
        fake.set(&normal("gpm 0"));
        for _ in 0..3 {
            assert_eq!(bench.sample()[..5], [None, None, None, None, Some(600.5)]);
        }
        bench.assert_logged(&[
            "sm_occupancy_ratio, sm_active_ratio",
            "Hopper",
            "engine.dcgm_url",
        ]);

        fake.set(&normal(""));
        bench.sample();
        assert_eq!(bench.sample()[0], Some(0.25));
        fake.set(&normal("metric5 -1 metric10 nan"));
        assert_eq!(bench.sample()[..4], [Some(0.25), Some(0.93), None, None]);
        assert_eq!(bench.log.len(), 2);
    }

    #[test]
    fn readings_go_stale_when_nvml_stops_answering() {
        let (_fake, mut bench) = started();
        bench.sample();
        assert_eq!(bench.after(Duration::from_secs(6)), [None; 8]);
        bench.assert_logged(&["no new value for 5s"]);
    }

    #[test]
    fn energy_never_goes_back_when_the_counter_is_reset() {
        let (fake, mut bench) = started();
        let joules = [9000, 500, 2500].map(|mj| {
            fake.set(&normal(&format!("mj {mj}")));
            bench.sample()[Counter::EnergyJoules as usize]
        });
        assert_eq!(joules, [8.0, 8.5, 10.5].map(Some));
    }

    #[test]
    fn a_lost_gpu_has_no_readings_until_it_is_back() {
        let (fake, mut bench) = started();
        fake.set("error 15");
        assert_eq!([bench.sample(), bench.sample()], [[None; 8]; 2]);
        bench.assert_logged(&["the GPU is lost"]);
        fake.set(&normal(""));
        bench.sample();
        assert!(bench.sample().iter().all(Option::is_some));
    }

    #[test]
    fn a_missing_library_or_card_says_what_to_do() {
        let fake = FakeNvml::start(NORMAL);
        let missing = Box::new(Nvml::new("/nonexistent/nvml.so".as_ref(), UUID));
        for (source, words) in [
            (missing as _, "NVIDIA_DRIVER_CAPABILITIES"),
            (fake.source("GPU-9"), "can't find GPU-9"),
        ] {
            let mut bench = Bench::new(vec![source]);
            assert_eq!(bench.sample(), [None; 8]);
            bench.assert_logged(&[words]);
        }
    }

    #[test]
    fn a_mig_slice_has_its_own_ratios_and_memory_and_says_that_it_has_no_power() {
        let own = "mig 1 slice_metric3 10 slice_metric2 20 slice_metric5 30 slice_metric10 50 slice_bytes 512";
        let fake = FakeNvml::start(&normal(own));
        let mut bench = Bench::new(vec![
            fake.source("MIG-77777777-7777-7777-7777-777777777777"),
        ]);
        bench.sample();
        let found = bench.sample();
        assert_eq!(found[..4], [0.1, 0.2, 0.3, 0.5].map(Some));
        assert_eq!(found[4..], [None, None, Some(512.0), Some(0.0)]);
        bench.assert_logged(&[
            "power_watts, energy_counter_joules",
            "MIG slice",
            "modelled",
        ]);
    }

    #[test]
    fn a_monitor_samples_on_its_own_thread() {
        let fake = FakeNvml::start(&normal(""));
        let monitor = Monitor::watch(vec![fake.card()]).unwrap();
        let occupancy = (0..3000).find_map(|_| {
            std::thread::sleep(Duration::from_millis(10));
            monitor.read()[Counter::SmOccupancy as usize]
        });
        assert_eq!(occupancy.unwrap().value, 0.25);
    }
}
