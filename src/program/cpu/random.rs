//! The random numbers of `jax_ops/_program/random.py`.

use std::array;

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

#[inline(always)]
pub fn words(Counter { key, step, first }: Counter, stream: u32, out: &mut [u8]) {
    let key = [key[0].wrapping_add((step >> 32) as u32), key[1].wrapping_add(stream)];
    for (pair, words) in from_bytes_mut::<[[u32; 2]; BLOCK / 2]>(out).iter_mut().enumerate() {
        *words = threefry(key, [(first / 2 + pair) as u32, step as u32]);
    }
}

#[inline(always)]
pub fn poisson<T: Real>(operands: [&[u8]; 3], out: &mut [u8]) {
    let tiny: T = 2f32.powi(-32).into();
    let [means, of_none, rests] = operands.map(from_bytes::<Block<T>>);
    let out = from_bytes_mut::<Block<T>>(out).as_chunks_mut::<LANES>().0;
    for (start, out) in (0..BLOCK).step_by(LANES).zip(out) {
        let lanes = |block: &Block<T>| -> [T; LANES] { array::from_fn(|i| block[start + i]) };
        let (means, mut chances, mut rests) = (lanes(means), lanes(of_none), lanes(rests));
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
