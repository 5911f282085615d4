//! The random numbers of `jax_ops/_program/random.py`.

use std::hint::black_box;
use std::iter;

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

impl Counter {
    #[inline(always)]
    fn pair(self, stream: u32, pair: u32) -> [u32; 2] {
        let Self { key, step, .. } = self;
        let key = [key[0].wrapping_add((step >> 32) as u32), key[1].wrapping_add(stream)];
        threefry(key, [pair, step as u32])
    }
}

/// For a block.
#[inline(always)]
pub fn draw_words(counter: Counter, stream: u32, out: &mut [u8]) {
    const PAIRS: usize = BLOCK / 2;
    // The words stay apart until the end, or their vectors would be half as wide.
    let [mut even, mut odd] = [[0; PAIRS]; 2];
    for i in 0..PAIRS {
        [even[i], odd[i]] = counter.pair(stream, (counter.first / 2 + i) as u32);
    }
    let (even, odd) = black_box((&even, &odd));
    for (i, pair) in from_bytes_mut::<[[u32; 2]; PAIRS]>(out).iter_mut().enumerate() {
        *pair = [even[i], odd[i]];
    }
}

/// For the elements at these places after the counter's first.
#[inline(always)]
pub fn draw_words_of(counter: Counter, stream: u32, places: &[u32], out: &mut [u32]) {
    for (word, &place) in iter::zip(out, places) {
        let [even, odd] =
            counter.pair(stream, ((counter.first / 2) as u32).wrapping_add(place / 2));
        *word = if place % 2 == 0 { even } else { odd };
    }
}

#[inline(always)]
pub fn poisson<T: Real>(operands: [&[u8]; 3], out: &mut [u8]) {
    let tiny: T = 2f32.powi(-32).into();
    let [means, of_none, rests] =
        operands.map(|bytes| from_bytes::<Block<T>>(bytes).as_chunks::<LANES>().0);
    let out = from_bytes_mut::<Block<T>>(out).as_chunks_mut::<LANES>().0;
    for (part, out) in out.iter_mut().enumerate() {
        if !rests[part].iter().fold(false, |any, &rest| any | (rest > T::zero())) {
            iter::zip(out, rests[part]).for_each(|(count, rest)| *count = rest * T::zero());
            continue;
        }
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
