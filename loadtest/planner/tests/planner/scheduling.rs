use std::time::Duration;

use brim_batcher::{Overload, Tenant};
use brim_loadtest::{Arrivals, Group, Length, Record, Workload};

use crate::rig::*;

#[test]
fn adaptive_needs_no_tuning_to_match_the_best_fixed_setting() {
    for targets in [TIGHT, LOOSE] {
        let best =
            [(8, 16), (16, 32), (32, 64), (256, 2048)].map(|(s, t)| goodput(&fixed(targets, s, t)));
        let found = goodput(&adaptive(targets));
        assert!(
            best.iter().all(|&best| found > best),
            "{found} against {best:?}"
        );
        let records = adaptive(targets)
            .run(&traffic(&[chat(found, targets)], 100))
            .unwrap()
            .run
            .records;
        assert!(
            records
                .iter()
                .all(|record| record.pace.longest_gap() < 4 * targets.tpot)
        );
    }
}

#[test]
fn refuse_keeps_accepted_requests_on_time_at_twice_goodput() {
    for targets in [TIGHT, LOOSE] {
        let mut simulator = adaptive(targets);
        let goodput = goodput(&simulator);
        simulator.settings.overload = Overload::Refuse;
        let workload = traffic(&[chat(2.0 * goodput, targets)], 100);
        let records = simulator.run(&workload).unwrap().run.records;
        let accepted = attainment(&records, &workload, |record| record.outcome.is_ok());
        let met_a_second = 2.0 * goodput * attainment(&records, &workload, |_| true);
        assert!(
            accepted >= 0.9 && met_a_second >= 0.85 * 0.9 * goodput,
            "{accepted} and {met_a_second} at {goodput}"
        );
    }
}

#[test]
fn flex_fills_the_device_and_interactive_requests_stay_on_time() {
    for targets in [TIGHT, LOOSE] {
        let tokens_in_a_minute = |records: &[Record]| -> usize {
            let ended = records
                .iter()
                .filter(|record| record.ended < Duration::from_secs(60));
            ended
                .flat_map(|record| &record.outcome)
                .map(|usage| usage.completion_tokens)
                .sum()
        };
        let saturated = fixed(targets, 64, 256)
            .run(&traffic(&[chat(15.0, targets)], 60))
            .unwrap()
            .run
            .records;
        let flex = Group {
            service_tier: Some("flex".into()),
            ..chat(15.0, targets)
        };
        let workload = traffic(
            &[chat(0.3 * goodput(&adaptive(targets)), targets), flex],
            60,
        );
        let records = adaptive(targets).run(&workload).unwrap().run.records;
        let share = tokens_in_a_minute(&records) as f64 / tokens_in_a_minute(&saturated) as f64;
        let interactive = attainment(&records, &workload, |record| record.group == 0);
        assert!(
            share >= 0.8 && interactive >= 0.9,
            "{share} and {interactive}"
        );
    }
}

fn keyed(key: &str, group: Group) -> Group {
    Group {
        api_key: Some(key.into()),
        ..group
    }
}

#[test]
fn no_kind_of_flood_makes_another_tenant_late() {
    for targets in [TIGHT, LOOSE] {
        let flood = keyed("flood", chat(40.0, targets));
        for flood in [
            flood.clone(),
            Group {
                prompt_tokens: Length::fixed(2000),
                ..flood.clone()
            },
            Group {
                prompt_tokens: Length::fixed(4),
                output_tokens: Length::fixed(500),
                ..flood.clone()
            },
            Group {
                service_tier: Some("priority".into()),
                ..flood.clone()
            },
        ] {
            let workload = traffic(&[keyed("quiet", chat(2.5, targets)), flood.clone()], 100);
            let records = adaptive(targets).run(&workload).unwrap().run.records;
            let quiet = attainment(&records, &workload, |record| record.group == 0);
            assert!(quiet >= 0.9, "{quiet} beside {flood:?}");
        }
    }
}

#[test]
fn busy_tenants_share_device_time_by_weight() {
    let mut simulator = adaptive(LOOSE);
    simulator.tenants.insert(
        "heavy".into(),
        Tenant {
            name: "heavy".into(),
            weight: 3.0,
        },
    );
    // The lighter one asks more often, and for more.
    let light = Group {
        prompt_tokens: Length::fixed(200),
        ..chat(20.0, LOOSE)
    };
    let records = simulator
        .run(&traffic(
            &[keyed("heavy", chat(12.0, LOOSE)), keyed("light", light)],
            200,
        ))
        .unwrap()
        .run
        .records;
    let seconds = |group| -> f64 {
        let ended = records
            .iter()
            .filter(|record| record.group == group && record.ended < Duration::from_secs(200));
        ended
            .flat_map(|record| &record.outcome)
            .map(|usage| usage.receipt.as_ref().unwrap().device_seconds)
            .sum()
    };
    let ratio = seconds(0) / seconds(1);
    assert!((2.7..3.3).contains(&ratio), "{ratio}");
}

#[test]
fn clients_that_are_always_refused_still_let_time_pass() {
    let too_long = Group {
        prompt_tokens: Length::fixed(9000),
        ..chat(1.0, LOOSE)
    };
    let workload = Workload {
        arrivals: Arrivals::Closed,
        clients: Some(2),
        ..traffic(&[too_long], 1)
    };
    let records = adaptive(LOOSE).run(&workload).unwrap().run.records;
    assert!(
        (999..=1001).contains(&records.len())
            && records.iter().all(|record| record.outcome.is_err())
    );
}

#[test]
fn a_flood_is_held_back_from_its_first_seconds() {
    let attainments = (0..6).map(|seed| {
        let groups = [
            keyed("quiet", chat(2.5, TIGHT)),
            keyed("flood", chat(18.0, TIGHT)),
        ];
        let workload = Workload {
            seed,
            ..traffic(&groups, 5)
        };
        let records = adaptive(TIGHT).run(&workload).unwrap().run.records;
        attainment(&records, &workload, |record| record.group == 0)
    });
    assert!(attainments.sum::<f64>() / 6.0 >= 0.9);
}
