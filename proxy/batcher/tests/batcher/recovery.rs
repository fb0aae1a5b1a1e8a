//! An engine that dies.

use brim_batcher::*;

use crate::rig::*;

#[test]
fn a_request_that_crashes_the_engine_fails_alone_and_the_rest_get_their_answers() {
    for policy in Policy::ALL {
        let mut rig = Rig::new(capacity(60, 32, 8), Settings { policy, ..SETTINGS });
        let mut requests: Vec<_> = (0..6)
            .map(|id| request(id, vec![id as u32 + 1; 9], 30))
            .collect();
        requests[3].prompt = [vec![5; 70], vec![DEADLY, 5]].concat();
        requests
            .iter()
            .for_each(|request| rig.submit(request.clone()).unwrap());
        rig.finish();

        assert_eq!(rig.ending(3), Ending::Crashed);
        assert_eq!(rig.crashes.iter().filter(|&&chunks| chunks == 1).count(), 2);
        assert!(rig.crashes.len() <= 4, "{policy:?}: {:?}", rig.crashes);
        for request in requests.iter().filter(|request| request.id != 3) {
            assert_eq!(
                rig.answers[&request.id].tokens,
                expected_output(request, CONTEXT)
            );
        }
    }
}

#[test]
fn crashes_with_progress_between_them_are_not_held_against_a_request() {
    let (mut rig, request) = (
        Rig::new(capacity(60, 32, 8), SETTINGS),
        request(0, vec![7; 20], 12),
    );
    rig.submit(request.clone()).unwrap();
    for _ in 0..10 {
        rig.step();
        rig.dies = true;
        rig.step();
    }
    rig.finish();
    assert_eq!(rig.answers[&0].tokens, expected_output(&request, CONTEXT));
    assert_eq!(
        rig.usage(0).flops,
        rig.useful_flops(&request) + rig.usage(0).recomputed_flops
    );
    assert!(rig.usage(0).recomputed_flops > 5 * rig.useful_flops(&request));
}
