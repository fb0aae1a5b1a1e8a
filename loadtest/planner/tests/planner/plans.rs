use brim_batcher::Settings;
use brim_loadtest::{Arrivals, Extent, Source, Trace, Workload};
use brim_meter::{Ownership, Prices, Tokens, Work};
use brim_planner::*;
use brim_step::{CARDS, ModelShape};
use serde_json::Value;

use crate::rig::*;

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn plan(requests: Vec<(f64, Tokens)>, candidates: Vec<Candidate>) -> Plan {
    let workload = Workload {
        extent: Extent::Requests(requests.len()),
        source: Source::Trace(Trace::of_counts("<b>", requests).into(), chat(1.0, LOOSE)),
        arrivals: Arrivals::Replay { speed: 1.0 },
        clients: None,
        seed: 0,
    };
    Plan::new("model", Traffic::of(workload).unwrap(), candidates, drop)
}

fn candidate(name: &str, device: anyhow::Result<Device>) -> Candidate {
    let settings = Settings {
        max_sequences: 256,
        max_step_tokens: 2048,
        targets: LOOSE,
        ..Settings::default()
    };
    Candidate {
        name: name.into(),
        device: device.map_err(|error| error.to_string()),
        settings,
        owned: None,
        in_use: None,
    }
}

const SHORT: Tokens = Tokens {
    prompt: 40,
    cached: 0,
    output: 8,
};

#[test]
fn a_fleet_is_sized_for_the_peak_hour_and_priced_for_all_of_them() {
    // One a second for two hours, then 40 a second for one.
    let times = (0..7200)
        .map(f64::from)
        .chain((0..144_000).map(|i| 7200.0 + f64::from(i) / 40.0));
    let owned = Ownership {
        capital_usd: 438.0,
        lifetime_years: 1.0,
        cost_of_capital: 0.0,
        ops_usd_per_year: 0.0,
        usd_per_kwh: 0.0,
        pue: 1.0,
        host_watts: 0.0,
    };
    let today = Candidate {
        in_use: Some(4),
        owned: Some(Prices::owned(owned, [0.0; 2])),
        ..candidate("cpu", Ok(cpu()))
    };
    let plan = plan(times.map(|at| (at, SHORT)).collect(), vec![today]);
    let (json, rent) = (plan.json(), cpu().prices.usd_per_hour);
    let sizing = &json["devices"][0]["sizing"];
    let (goodput, replicas) = (
        number(&sizing["sustained_rate"]),
        number(&sizing["replicas"]),
    );

    let saturated = fixed(LOOSE, 256, 2048)
        .device
        .step_seconds(std::iter::repeat_n(Work::of_request(SHORT), 16).sum())
        / 16.0;
    assert!(
        (0.8..1.02).contains(&(goodput * saturated)),
        "{goodput} against {}",
        1.0 / saturated
    );
    assert_eq!(replicas, (40.0 / goodput).ceil() + 1.0);
    let per_million = |kind: &str| number(&sizing["usd_per_million_tokens"][kind]);
    for (found, expected) in [
        (number(&json["today"]["growth"]), 4.0 * goodput / 40.0),
        (
            151_200.0 * (40.0 * per_million("prompt") + 8.0 * per_million("output")) / 1e6,
            3.0 * replicas * rent,
        ),
        (number(&sizing["own_above_utilisation"]), 0.05 / rent),
    ] {
        assert!(
            (found / expected - 1.0).abs() < 1e-3,
            "{found} is not {expected}"
        );
    }
    assert!(number(&sizing["mean_kw"]) < number(&sizing["peak_kw"]));
    assert!(
        plan.page()
            .verdict
            .starts_with("Today's 4 × cpu (measured profile) can absorb")
    );
    assert!(plan.page().html().unwrap().contains("&lt;b&gt;"));
}

#[test]
fn a_stray_request_hours_later_does_not_thin_out_a_burst() {
    let times = (0..3000).map(|i| f64::from(i) / 10.0).chain([7200.0]);
    let json = plan(times.map(|at| (at, SHORT)).collect(), Vec::new()).json();
    assert!((number(&json["traffic"]["peak_rate"]) - 10.0).abs() < 1e-6);
}

#[test]
fn no_modelled_card_passes_its_roofline_and_one_that_is_too_small_says_so() {
    let tokens = Tokens {
        prompt: 128,
        cached: 0,
        output: 128,
    };
    let of = |card: usize, shape| {
        candidate(
            CARDS[card].name,
            Device::roofline(&CARDS[card].into(), "model", shape),
        )
    };
    let candidates = (0..CARDS.len()).map(|card| of(card, LLAMA_8B)).chain([of(
        0,
        ModelShape {
            layers: 64,
            ..LLAMA_8B
        },
    )]);
    let json = plan(
        (0..600).map(|i| (f64::from(i), tokens)).collect(),
        candidates.collect(),
    )
    .json();
    for (card, planned) in CARDS.iter().zip(json["devices"].as_array().unwrap()) {
        let (device, peaks) = (
            Device::roofline(&(*card).into(), "model", LLAMA_8B).unwrap(),
            card.ceilings,
        );
        assert_eq!(planned["basis"], "roofline model");
        assert!(
            number(&planned["sizing"]["sustained_rate"])
                * (Work::of_request(tokens).flops(&LLAMA_8B) as f64)
                < peaks.flops_per_second
        );
        for (sequences, context, rows) in [(1, 1, 1), (256, 4000, 1), (1, 0, 8192)] {
            let work: Work = std::iter::repeat_n(
                Work {
                    samples: 1,
                    ..Work::positions(context, rows)
                },
                sequences,
            )
            .sum();
            let roofline = f64::max(
                work.flops(&LLAMA_8B) as f64 / peaks.flops_per_second,
                work.step_bytes(&LLAMA_8B) as f64 / peaks.bytes_per_second,
            );
            assert!(device.step_seconds(work) > roofline);
        }
    }
    let too_small = &json["devices"][CARDS.len()];
    assert!(
        too_small["fits"] == false
            && too_small["problem"]
                .as_str()
                .unwrap()
                .contains("L4 has 23034 MiB")
    );
}

fn on_card(card: usize) -> Candidate {
    candidate(
        CARDS[card].name,
        Device::roofline(&CARDS[card].into(), "model", LLAMA_8B),
    )
}

#[test]
fn one_burst_of_short_requests_gives_no_rate_past_the_cards_peak() {
    let json = plan(
        (0..40).map(|i| (f64::from(i) / 100.0, SHORT)).collect(),
        (0..CARDS.len()).map(on_card).collect(),
    )
    .json();
    for (card, planned) in CARDS.iter().zip(json["devices"].as_array().unwrap()) {
        for rate in ["goodput", "sustained_rate"] {
            let flops =
                number(&planned["sizing"][rate]) * Work::of_request(SHORT).flops(&LLAMA_8B) as f64;
            assert!(flops < card.ceilings.flops_per_second, "{planned}");
        }
    }
}

#[test]
fn a_plan_whose_targets_no_device_meets_says_how_near_each_came() {
    let mut targets = LOOSE;
    targets.tpot = std::time::Duration::from_millis(1);
    let workload = Workload {
        extent: Extent::Requests(50),
        source: Source::Trace(
            Trace::of_counts("", (0..50).map(|i| (f64::from(i), SHORT)).collect()).into(),
            chat(1.0, targets),
        ),
        arrivals: Arrivals::Replay { speed: 1.0 },
        clients: None,
        seed: 0,
    };
    let plan = Plan::new(
        "model",
        Traffic::of(workload).unwrap(),
        vec![on_card(0), on_card(4)],
        drop,
    );
    let (json, page) = (plan.json(), plan.page());
    let [slow, fast] = [0, 1].map(|device| number(&json["devices"][device]["nearest"]["tpot_ms"]));
    assert!(1.0 < fast && fast < slow, "{json}");
    assert!(
        page.verdict
            .contains(&format!("{} comes nearest", CARDS[4].name)),
        "{}",
        page.verdict
    );
    let html = page.html().unwrap();
    assert!(html.contains("TPOT over its target") && !html.contains("$ an hour"));
}
