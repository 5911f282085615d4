//! Lays the vectors of a batch side by side on CPU, in slabs, so that SIMD works across them.

use std::iter;

use super::number::{Spike, Sum};
use crate::xla::Pool;

/// Neurons that are turned at a time. Their values share a cache line in each vector.
pub const BLOCK: usize = 16;
const TASK_NEURONS: usize = 256 * BLOCK;

/// Fills `turned`, which is `[slabs, size]`, from vectors of `size`. Missing vectors are silent.
pub fn turn<S: Spike<A>, A: Sum, const L: usize>(
    spikes: &[S],
    size: usize,
    turned: &mut [[A; L]],
    pool: &Pool,
) {
    pool.for_each_piece(turned, size, TASK_NEURONS, |slab, first, turned| {
        for (first, block) in iter::zip((first..).step_by(BLOCK), turned.chunks_mut(BLOCK)) {
            block.fill([A::default(); L]);
            for (lane, vector) in iter::zip(0..L, spikes[slab * L * size..].chunks(size)) {
                for (lanes, spike) in iter::zip(&mut *block, &vector[first..]) {
                    lanes[lane] = spike.scale_or_zero(A::from(1));
                }
            }
        }
    });
}
