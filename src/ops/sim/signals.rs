//! A tile's input from outside the network, on the CPU. `jax_ops/_sim/inputs.py` defines both kinds.

use std::array;

use super::plan::{TILE, Timed};
use crate::ops::threefry::threefry;
use crate::real::Real;

pub type Tile<T> = [T; TILE];

/// Neurons that draw together, until the last of them has its count.
const LANES: usize = 32;

pub struct Recording<'a, T> {
    pub layout: Timed,
    pub start: i32,
    pub values: &'a [T],
}

impl<T: Real> Recording<'_, T> {
    #[inline(always)]
    pub fn sample(&self, step: u32, first: usize, out: &mut Tile<T>) {
        out.fill(T::zero());
        let Timed { first: offset, count, is_shared, hold } = self.layout;
        let since = u32::try_from((step as i32).wrapping_sub(self.start)).ok();
        let mut rows = self.values.chunks_exact(self.layout.width());
        let (low, high) = (first.max(offset), (first + TILE).min(offset + count));
        if let Some(row) = since.and_then(|since| rows.nth((since / hold) as usize))
            && low < high
        {
            let out = &mut out[low - first..high - first];
            match is_shared {
                true => out.fill(row[0]),
                false => out.copy_from_slice(&row[low - offset..high - offset]),
            }
        }
    }
}

#[inline(always)]
pub fn poisson<T: Real>(
    key: [u32; 2],
    step: u32,
    first: usize,
    [means, of_none, of_some]: [&Tile<T>; 3],
    out: &mut Tile<T>,
) {
    let tiny: T = 2f32.powi(-32).into();
    let mut words = [[0; 2]; TILE / 2];
    for (pair, words) in words.iter_mut().enumerate() {
        *words = threefry(key, [(first / 2 + pair) as u32, step]);
    }
    let words = words.as_flattened();
    for (start, out) in (0..TILE).step_by(LANES).zip(out.as_chunks_mut::<LANES>().0) {
        let lanes = |tile: &Tile<T>| -> [T; LANES] { array::from_fn(|i| tile[start + i]) };
        let (means, mut chances, mut rests) = (lanes(means), lanes(of_none), lanes(of_some));
        for i in 0..LANES {
            rests[i] = rests[i] - T::of(words[start + i]) * tiny;
            out[i] = rests[i] * T::zero();
        }
        let mut k = T::one();
        while rests.iter().fold(false, |any, &rest| any | (rest > T::zero())) {
            let share = k.recip();
            for i in 0..LANES {
                out[i] = out[i] + T::flag(rests[i] > T::zero());
                chances[i] = chances[i] * (means[i] * share);
                let is_open = (chances[i] > tiny) | (k <= means[i]);
                rests[i] = if is_open { rests[i] - chances[i] } else { T::zero() };
            }
            // No valid mean gets this far, but a bad one must not loop for ever.
            k = if k < 255f32.into() { k + T::one() } else { break };
        }
    }
}
