use std::time::Duration;

use brim_batcher::{Policy, Settings};
use brim_loadtest::{Arrivals, Extent, Group, Length, Record, Source, Workload};
use brim_meter::Targets;
use brim_planner::{Device, Simulator};
use brim_step::ModelShape;

pub const LLAMA_8B: ModelShape = ModelShape {
    layers: 32,
    hidden: 4096,
    intermediate: 14_336,
    heads: 32,
    kv_heads: 8,
    head_size: 128,
    vocabulary: 128_256,
    context: 8192,
    weight_bytes: 2,
    ..ModelShape::UNKNOWN
};

/// Three and ten times what a short chat gets alone.
pub const TIGHT: Targets = Targets {
    ttft: Duration::from_millis(315),
    tpot: Duration::from_millis(27),
};
pub const LOOSE: Targets = Targets {
    ttft: Duration::from_millis(1050),
    tpot: Duration::from_millis(90),
};

/// Round figures like those of two CPU cores, in the first format. Users' profiles must keep opening.
pub fn cpu() -> Device {
    Device::read("tests/fixtures/profile-1.json".as_ref()).unwrap()
}

pub fn adaptive(targets: Targets) -> Simulator {
    Simulator::new(
        cpu(),
        Settings {
            max_sequences: 64,
            max_step_tokens: 256,
            targets,
            ..Settings::default()
        },
    )
}

pub fn fixed(targets: Targets, max_sequences: usize, max_step_tokens: usize) -> Simulator {
    Simulator::new(
        cpu(),
        Settings {
            policy: Policy::Fixed,
            max_sequences,
            max_step_tokens,
            targets,
            ..Settings::default()
        },
    )
}

/// Short chats, `rate` a second.
pub fn chat(rate: f64, targets: Targets) -> Group {
    Group {
        name: "chat".into(),
        share: rate,
        prompt_tokens: Length::LogNormal {
            median: 40,
            p90: 100,
            max: 400,
        },
        output_tokens: Length::LogNormal {
            median: 24,
            p90: 60,
            max: 240,
        },
        prefix_tokens: 0,
        prefixes: 1,
        targets,
        sends_targets: true,
        service_tier: None,
        api_key: None,
    }
}

pub fn traffic(groups: &[Group], seconds: u64) -> Workload {
    Workload {
        source: Source::Synthetic(groups.into()),
        arrivals: Arrivals::Random {
            rate: groups.iter().map(|group| group.share).sum(),
            burstiness: 1.0,
        },
        clients: None,
        extent: Extent::Time(Duration::from_secs(seconds)),
        seed: 1,
    }
}

pub fn attainment(
    records: &[Record],
    workload: &Workload,
    counts: impl Fn(&Record) -> bool,
) -> f64 {
    let counted = || records.iter().filter(|record| counts(record));
    counted()
        .filter(|record| record.met(workload.groups()))
        .count() as f64
        / counted().count() as f64
}

/// To 3%.
pub fn goodput(simulator: &Simulator) -> f64 {
    let (mut good, mut bad) = (3.0, 20.0);
    for _ in 0..6 {
        let rate = f64::sqrt(good * bad);
        let workload = traffic(&[chat(rate, simulator.settings.targets)], 100);
        let records = simulator.run(&workload).unwrap().run.records;
        *if attainment(&records, &workload, |_| true) >= 0.9 {
            &mut good
        } else {
            &mut bad
        } = rate;
    }
    good
}
