//! Models that give a vector for each prompt.

use brim_batcher::*;
use brim_step::*;

use crate::rig::*;

fn pooling(method: PoolingMethod, settings: Settings) -> Rig {
    let pooling = Some(Pooling {
        method,
        is_bidirectional: method != PoolingMethod::Last,
        has_classifier: false,
    });
    Rig::of_shape(
        ModelShape { pooling, ..PLAIN },
        capacity(30, CONTEXT, 8),
        settings,
    )
}

#[test]
fn whole_prompts_share_a_step_and_one_over_the_budget_gets_its_own() {
    let settings = Settings {
        policy: Policy::Fixed,
        max_step_tokens: 64,
        ..Settings::default()
    };
    let mut rig = pooling(PoolingMethod::Mean, settings);
    for (id, length) in (0..).zip([30, 20, CONTEXT, 14, 5]) {
        rig.submit(request(id, text(7, length), 1)).unwrap();
    }
    assert_eq!(
        [rig.step(), rig.step(), rig.step()],
        [vec![30, 20, 14], vec![CONTEXT], vec![5]]
    );
    assert!(rig.submit(request(9, text(7, CONTEXT + 1), 1)).is_err());
    assert_eq!(rig.totals.output_tokens, 0.0);
}

#[test]
fn each_prompt_gets_its_own_vector_once_and_the_flops_add_up() {
    for seed in 0..120 {
        let mut random = fastrand::Rng::with_seed(seed);
        let settings = Settings {
            policy: Policy::ALL[random.usize(..3)],
            max_step_tokens: random.usize(8..300),
            ..Settings::default()
        };
        let method = PoolingMethod::ALL[random.usize(..3)];
        let (mut rig, mut requests) = (pooling(method, settings), Vec::new());
        rig.plans_ahead = random.bool();
        for id in 0..25 {
            let mut one = request(id, text(random.u32(..3), random.usize(1..CONTEXT)), 1);
            one.class = Class::ALL[random.usize(..3)];
            rig.submit(one.clone()).unwrap();
            requests.push(one);
            if random.u8(..3) == 0 {
                rig.step();
            }
        }
        rig.submit(request(25, vec![1, POISON], 1)).unwrap();
        rig.finish();
        assert_eq!(rig.ending(25), Ending::Failed);
        for one in &requests {
            let (token, usage) = (expected_output(one, CONTEXT)[0], rig.usage(one.id));
            assert_eq!(rig.ending(one.id), Ending::Pooled);
            assert_eq!(rig.answers[&one.id].vector, [token as f32; PLAIN.hidden]);
            assert_eq!(
                usage.flops - usage.recomputed_flops,
                rig.useful_flops(one),
                "seed {seed}"
            );
            assert!(usage.cached_tokens == 0 || method == PoolingMethod::Last);
        }
        assert_eq!(
            (0..26).map(|id| rig.usage(id).flops).sum::<u64>(),
            rig.flops
        );
    }
}

#[test]
fn no_tpot_target_applies() {
    for tpot_ms in [1, 9] {
        let mut settings = Settings {
            occupancy: Occupancy::Ignored,
            ..Settings::default()
        };
        settings.targets.tpot = std::time::Duration::from_millis(tpot_ms);
        let mut rig = pooling(PoolingMethod::Mean, settings);
        for id in 0..8 {
            let targets = settings.targets;
            rig.submit(Request {
                targets,
                ..request(id, text(7, 3), 1)
            })
            .unwrap();
        }
        assert_eq!((rig.step().len(), rig.batcher.take_impossible()), (8, None));
    }
}
