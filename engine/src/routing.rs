//! Which experts a row goes to.

use crate::model::Experts;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pick {
    pub expert: usize,
    /// Its share of the row's output.
    pub weight: f32,
}

/// Fills `picks` with the experts that score highest, best first. Of equals, the lower index wins.
/// A score that is NaN makes the weights NaN, so that it reaches the logits.
pub fn route(experts: &Experts, scores: &[f32], picks: &mut [Pick]) {
    let ranks_before = |a: usize, b: usize| scores[a].total_cmp(&scores[b]).is_gt();
    for expert in 0..scores.len() {
        let filled = expert.min(picks.len());
        if filled == picks.len() && !ranks_before(expert, picks[filled - 1].expert) {
            continue;
        }
        let place = picks[..filled].partition_point(|pick| !ranks_before(expert, pick.expert));
        let last = picks.len() - 1;
        picks.copy_within(place..filled.min(last), place + 1);
        picks[place].expert = expert;
    }
    let highest = scores[picks[0].expert];
    let weight = |expert: usize| (scores[expert] - highest).exp();
    let total: f32 = match experts.is_renormalised {
        true => picks.iter().map(|pick| weight(pick.expert)).sum(),
        false => (0..scores.len()).map(weight).sum(),
    };
    for pick in picks {
        pick.weight = weight(pick.expert) / total;
    }
}

#[test]
fn picks_are_the_start_of_a_stable_sort() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let count = random.usize(1..40);
        let experts = Experts::plain(count, random.usize(1..=count), 16);
        let scores = Vec::from_iter((0..count).map(|_| f32::from(random.i8(-4..4))));
        let mut picks = vec![Pick::default(); experts.active];
        route(&experts, &scores, &mut picks);
        let mut sorted = Vec::from_iter(0..count);
        sorted.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        assert!(
            picks
                .iter()
                .map(|pick| &pick.expert)
                .eq(&sorted[..experts.active])
        );
        assert!((picks.iter().map(|pick| pick.weight).sum::<f32>() - 1.0).abs() < 1e-5);
    }
}
