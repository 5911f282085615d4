//! The random numbers of `jax_ops/_program/random.py`.

use std::hint::black_box;
use std::iter;

use bytemuck::{cast_slice, from_bytes, from_bytes_mut};

use crate::program::block::{BLOCK, Block};
use crate::real::Real;
use crate::simd::for_each_bit;
use crate::threefry::threefry;

/// Elements that draw together, until the last of them has its count.
const LANES: usize = 32;
const PARTS: usize = 4;

/// What a block's random numbers depend on.
#[derive(Clone, Copy)]
pub struct Counter {
    pub key: [u32; 2],
    pub step: u64,
    /// The number of its first element, which is even.
    pub first: usize,
}

/// A bit for each of the `PARTS` of a block of Poisson means that is not all zeros.
#[inline(always)]
pub fn driven(means: &[u8]) -> u8 {
    let (pieces, mut parts) = (cast_slice::<_, u32>(means).as_chunks::<{ BLOCK / PARTS }>().0, 0);
    // An f64 has two words.
    let shift = usize::from(pieces.len() > PARTS);
    for (k, piece) in pieces.iter().enumerate() {
        parts |= u8::from(piece.iter().fold(false, |any, &word| any | (word != 0))) << (k >> shift);
    }
    parts
}

/// Outside any `driven` parts, the words may be any.
#[inline(always)]
pub fn words(
    Counter { key, step, first }: Counter,
    stream: u32,
    driven: Option<u8>,
    out: &mut [u8],
) {
    const PAIRS: usize = BLOCK / 2;
    let key = [key[0].wrapping_add((step >> 32) as u32), key[1].wrapping_add(stream)];
    let pairs = from_bytes_mut::<[[u32; 2]; PAIRS]>(out);
    let Some(driven) = driven.filter(|driven| driven.count_ones() < PARTS as u32) else {
        return draw(key, [(first / 2) as u32, step as u32], pairs);
    };
    let parts = pairs.as_chunks_mut::<{ PAIRS / PARTS }>().0;
    for_each_bit(
        driven.into(),
        #[inline(always)]
        |k| draw(key, [(first / 2 + k * PAIRS / PARTS) as u32, step as u32], &mut parts[k]),
    );
}

/// The words stay apart until the end, or their vectors would be half as wide.
#[inline(always)]
fn draw<const N: usize>(key: [u32; 2], [first, step]: [u32; 2], pairs: &mut [[u32; 2]; N]) {
    let [mut even, mut odd] = [[0; N]; 2];
    for i in 0..N {
        [even[i], odd[i]] = threefry(key, [first.wrapping_add(i as u32), step]);
    }
    let (even, odd) = black_box((&even, &odd));
    for i in 0..N {
        pairs[i] = [even[i], odd[i]];
    }
}

/// What `poisson` gives for means of zero.
#[inline(always)]
pub fn no_events<T: Real>(out: &mut [u8]) {
    from_bytes_mut::<Block<T>>(out).fill(-T::zero());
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
