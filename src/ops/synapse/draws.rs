//! The entries of a procedural matrix, as `jax_ops/_synapse/draws.py` describes them.

use crate::real::Real;
use crate::simd::vectorized;
use crate::threefry::threefry;

/// Entries that are drawn at a time.
const LANES: usize = 32;

pub struct Draws<A> {
    pub seed: [u32; 2],
    pub low: A,
    pub spread: A,
    pub columns: u32,
    pub outdegree: usize,
}

impl<A: Real> Draws<A> {
    /// Calls `visit` with the column and the weight of each entry of a row, in order.
    #[inline]
    pub fn for_each_entry(&self, row: usize, mut visit: impl FnMut(usize, A)) {
        let (mut columns, mut weights) = ([0; LANES], [A::zero(); LANES]);
        for first in (0..self.outdegree).step_by(LANES) {
            vectorized(
                #[inline(always)]
                || {
                    for lane in 0..LANES {
                        (columns[lane], weights[lane]) =
                            self.entry(row as u32, (first + lane) as u32);
                    }
                },
            );
            for lane in 0..LANES.min(self.outdegree - first) {
                visit(columns[lane] as usize, weights[lane]);
            }
        }
    }

    #[inline(always)]
    fn entry(&self, row: u32, place: u32) -> (u32, A) {
        let [high, rest] = threefry(self.seed, [row, place]);
        let scaled = |bits: u32| u64::from(bits) * u64::from(self.columns);
        let column = (scaled(high) + (scaled(rest & 0xff00_0000) >> 32)) >> 32;
        let share = (rest & 0xff_ffff) as i32 as f32 / (1 << 24) as f32;
        (column as u32, self.low + self.spread * A::of(share))
    }
}
