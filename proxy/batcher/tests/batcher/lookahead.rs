use brim_batcher::*;

use crate::rig::*;

fn rig(kv_blocks: usize, settings: Settings, plans_ahead: bool) -> Rig {
    Rig {
        plans_ahead,
        ..Rig::new(capacity(kv_blocks, 32, 4), settings)
    }
}

#[test]
fn steps_that_are_planned_ahead_are_those_that_would_be_planned_in_turn() {
    for policy in Policy::ALL {
        let [in_turn, ahead] = [false, true].map(|plans_ahead| {
            let mut rig = rig(100, Settings { policy, ..SETTINGS }, plans_ahead);
            for id in 0..9 {
                let prompt = vec![id as u32 + 1; 5 + 7 * id as usize];
                rig.submit(request(id, prompt, 3 + id as usize)).unwrap();
            }
            Vec::from_iter(
                std::iter::repeat_with(|| rig.step()).take_while(|step| !step.is_empty()),
            )
        });
        assert_eq!(in_turn, ahead, "{policy:?}");
    }
}

#[test]
fn the_next_prompt_is_admitted_while_a_step_runs_and_is_not_planned_again() {
    let mut rig = rig(100, SETTINGS, true);
    rig.submit(request(0, vec![1; 32], 5)).unwrap();
    rig.submit(request(1, vec![2; 40], 5)).unwrap();
    assert_eq!((rig.step(), rig.batcher.load().running), (vec![32], 2));
    // Planned in turn, the second would get the row that the first has given up.
    rig.cancel(0);
    assert_eq!(rig.step(), [31]);
}

#[test]
fn a_newcomer_joins_the_very_next_step_if_that_has_room() {
    let mut rig = rig(100, SETTINGS, true);
    rig.submit(request(0, vec![1; 8], 5)).unwrap();
    rig.step();
    rig.submit(request(1, vec![2; 6], 5)).unwrap();
    assert_eq!(rig.step(), [1, 6]);
}

#[test]
fn a_step_that_needs_a_preemption_is_planned_in_its_turn() {
    let preemptions = [false, true].map(|plans_ahead| {
        let mut rig = rig(5, SETTINGS, plans_ahead);
        for id in 0..2 {
            rig.submit(request(id, vec![id as u32 + 1; 10], 60))
                .unwrap();
        }
        rig.finish();
        rig.batcher.load().preemptions
    });
    assert!(
        preemptions[0] > 0 && preemptions[0] == preemptions[1],
        "{preemptions:?}"
    );
}
