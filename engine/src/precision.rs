//! How the tuned kernels round weights to whole numbers of eight or four bits.

/// Weights, or a product's inputs, that share one scale.
pub const GROUP: usize = 32;
const LARGEST: f32 = 127.0;
/// Scales that are tried for a group, each a little coarser than the last.
const TRIES: usize = 8;

/// Adding this rounds to a whole number, and leaves it in the low bits.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// Gives the scale and whole numbers from -127 to 127. `stored` rounds a scale as the device will keep it.
///
/// Of several scales, one happens to fit the group best, which takes about a quarter off the squared error.
#[inline(always)]
pub fn quantise(weights: &[f32; GROUP], stored: impl Fn(f32) -> f32) -> (f32, [i8; GROUP]) {
    let largest = f32::from_bits(
        weights
            .iter()
            .map(|weight| weight.abs().to_bits())
            .max()
            .unwrap_or(0),
    );
    let whole = |scale: f32| {
        let inverse = if scale > 0.0 { scale.recip() } else { 0.0 };
        move |weight: f32| ((weight * inverse).clamp(-LARGEST, LARGEST) + ROUNDER) - ROUNDER
    };
    let mut best = (f32::INFINITY, stored(largest / LARGEST));
    for attempt in 0..TRIES {
        let scale = stored(largest / (LARGEST - attempt as f32));
        let (whole, mut errors) = (whole(scale), [0.0; 8]);
        for weights in weights.as_chunks::<8>().0 {
            for (error, &weight) in errors.iter_mut().zip(weights) {
                *error += (whole(weight) * scale - weight).powi(2);
            }
        }
        let error = errors.iter().sum();
        if error < best.0 {
            best = (error, scale);
        }
    }
    (best.1, weights.map(whole(best.1)).map(|whole| whole as i8))
}

/// Gives the scale and whole numbers from -8 to 7.
///
/// The largest weight goes to the negative side, which is the longer. Each try puts it a little
/// further out, and is judged with the scale that fits its whole numbers best.
#[inline(always)]
pub fn quantise_to_four_bits(
    weights: &[f32; GROUP],
    stored: impl Fn(f32) -> f32,
) -> (f32, [i8; GROUP]) {
    // With the sign in the lowest bit, the largest number is the largest weight, or a NaN.
    let sizes = weights.iter().map(|weight| weight.to_bits().rotate_left(1));
    let largest = f32::from_bits(sizes.max().unwrap_or(0).rotate_right(1));
    let whole = |scale: f32| {
        let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
        move |weight: f32| ((weight * inverse).clamp(-8.0, 7.0) + ROUNDER) - ROUNDER
    };
    let mut best = (0.0, largest / -8.0);
    for attempt in 0..TRIES {
        let whole = whole(largest / (-6.9 - 0.3 * attempt as f32));
        let (mut products, mut squares) = ([0.0; 8], [0.0; 8]);
        for weights in weights.as_chunks::<8>().0 {
            for (lane, &weight) in weights.iter().enumerate() {
                products[lane] += whole(weight) * weight;
                squares[lane] += whole(weight) * whole(weight);
            }
        }
        let product: f32 = products.iter().sum();
        let scale = product / squares.iter().sum::<f32>();
        // What that scale takes off the squared error.
        if scale * product > best.0 {
            best = (scale * product, scale);
        }
    }
    let scale = stored(best.1);
    (scale, weights.map(whole(scale)).map(|whole| whole as i8))
}

/// A row's groups, the last filled with zeros.
pub fn groups<W: Copy + Into<f32>>(row: &[W]) -> impl Iterator<Item = [f32; GROUP]> {
    row.chunks(GROUP).map(|weights| {
        let mut group = [0.0; GROUP];
        group
            .iter_mut()
            .zip(weights)
            .for_each(|(to, &weight)| *to = weight.into());
        group
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn four_bits_beat_the_plain_scale_and_hide_no_bad_weight() {
        let (mut random, mut errors) = (fastrand::Rng::with_seed(8), [0.0; 2]);
        let round = |weights: &[f32; GROUP]| quantise_to_four_bits(weights, |scale| scale);
        for _ in 0..500 {
            let weights: [f32; GROUP] = std::array::from_fn(|_| random.f32() + random.f32() - 1.0);
            let (scale, whole) = round(&weights);
            let plain = weights.iter().fold(0.0, |a, b| b.abs().max(a)) / 7.0;
            for (weight, whole) in weights.into_iter().zip(whole) {
                assert!((-8..8).contains(&whole));
                errors[0] += (f32::from(whole) * scale - weight).powi(2);
                errors[1] += ((weight / plain).round() * plain - weight).powi(2);
            }
        }
        assert!(errors[0] < 0.8 * errors[1], "{errors:?}");
        assert_eq!(round(&[0.0; GROUP]), (0.0, [0; GROUP]));
        let bad = std::array::from_fn(|i| if i == 5 { f32::NAN } else { 1.0 });
        assert!(round(&bad).0.is_nan());
    }

    #[test]
    fn rounding_beats_the_plain_scale_and_hides_no_bad_weight() {
        let (mut random, mut errors) = (fastrand::Rng::with_seed(8), [0.0; 2]);
        for _ in 0..500 {
            let weights: [f32; GROUP] = std::array::from_fn(|_| random.f32() + random.f32() - 1.0);
            let ((scale, whole), plain) = (
                quantise(&weights, |scale| scale),
                weights.iter().fold(0.0, |a, b| b.abs().max(a)) / 127.0,
            );
            for (weight, whole) in weights.into_iter().zip(whole) {
                errors[0] += (f32::from(whole) * scale - weight).powi(2);
                errors[1] += ((weight / plain).round() * plain - weight).powi(2);
            }
        }
        assert!(errors[0] < 0.85 * errors[1], "{errors:?}");
        assert_eq!(quantise(&[0.0; GROUP], |scale| scale), (0.0, [0; GROUP]));
        assert!(
            quantise(
                &std::array::from_fn(|i| if i == 5 { f32::NAN } else { 1.0 }),
                |scale| scale
            )
            .0
            .is_nan()
        );
    }
}
