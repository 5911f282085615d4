//! The random numbers of `jax_ops/_program/random.py`.

use bytemuck::{from_bytes, from_bytes_mut};

use crate::program::block::{BLOCK, Block};
use crate::real::Real;
use crate::threefry::threefry;

/// Elements that draw together, until the last of them has its count.
const LANES: usize = 32;

/// What a block's random numbers depend on.
#[derive(Clone, Copy)]
pub struct Counter {
    pub key: [u32; 2],
    pub step: u64,
    /// The number of its first element, which is even.
    pub first: usize,
}

/// If they are for Poisson counts of these `means`, words that cannot matter may be any.
#[inline(always)]
pub fn words(
    Counter { key, step, first }: Counter,
    stream: u32,
    means: Option<&[u8]>,
    out: &mut [u8],
) {
    const PARTS: usize = 4;
    let key = [key[0].wrapping_add((step >> 32) as u32), key[1].wrapping_add(stream)];
    for (k, part) in
        from_bytes_mut::<[[[u32; 2]; BLOCK / 2 / PARTS]; PARTS]>(out).iter_mut().enumerate()
    {
        let means = means.map(|all| &all[k * all.len() / PARTS..][..all.len() / PARTS]);
        if means.is_some_and(|own| own.iter().fold(0, |any, &byte| any | byte) == 0) {
            continue;
        }
        for (words, pair) in part.iter_mut().zip(first / 2 + k * BLOCK / 2 / PARTS..) {
            *words = threefry(key, [pair as u32, step as u32]);
        }
    }
}

#[inline(always)]
pub fn poisson<T: Real>(operands: [&[u8]; 3], out: &mut [u8]) {
    let tiny: T = 2f32.powi(-32).into();
    let [means, of_none, rests] =
        operands.map(|bytes| from_bytes::<Block<T>>(bytes).as_chunks::<LANES>().0);
    let out = from_bytes_mut::<Block<T>>(out).as_chunks_mut::<LANES>().0;
    for (part, out) in out.iter_mut().enumerate() {
        let (means, mut chances, mut rests) = (&means[part], of_none[part], rests[part]);
        let mut counts = [T::zero(); LANES];
        for i in 0..LANES {
            counts[i] = rests[i] * T::zero();
        }
        let mut k = T::one();
        while rests.iter().fold(false, |any, &rest| any | (rest > T::zero())) {
            let share = k.recip();
            for i in 0..LANES {
                counts[i] = counts[i] + if rests[i] > T::zero() { T::one() } else { T::zero() };
                chances[i] = chances[i] * (means[i] * share);
                let is_open = (chances[i] > tiny) | (k <= means[i]);
                rests[i] = if is_open { rests[i] - chances[i] } else { T::zero() };
            }
            // No valid mean gets this far, but a bad one must not loop for ever.
            k = if k < 255f32.into() { k + T::one() } else { break };
        }
        *out = counts;
    }
}
