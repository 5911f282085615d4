//! One thread's share of a population.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::timed::{Recording, sample};
use crate::program::cpu::{Counter, Interpreter};
use crate::program::{Aligned, BLOCK};
use crate::real::Real;
use crate::simd::prefetch;

/// A range of its neurons, in whole blocks, and their part of each array.
pub struct Neurons<'a, T> {
    pub range: Range<usize>,
    pub variables: Vec<&'a mut [T]>,
    pub rows: Vec<&'a [T]>,
    /// The slots of each ring.
    pub rings: Vec<Vec<&'a mut [T]>>,
    /// With the last block's values.
    pub layers: Vec<(&'a [Recording<'a, T>], Aligned<T>)>,
    /// Of the last block.
    pub outputs: Vec<Aligned<T>>,
    pub key: [u32; 2],
    /// The neurons of its population that earlier devices have.
    pub before: usize,
    pub interpreter: Interpreter<'a>,
}

impl<T: Real> Neurons<'_, T> {
    /// Updates the variables of the block at `offset` in the range, and clears what has arrived.
    #[inline(always)]
    pub fn advance(&mut self, step: u64, offset: usize) {
        let (own, first) = (offset..offset + BLOCK, self.range.start + offset);
        let slot = |slots: usize| step as usize & (slots - 1);
        for (recordings, values) in &mut self.layers {
            sample(recordings, step, first, &mut values.0);
        }
        // A long ring is out of the cache, and its slots are read in runs too short to be foreseen.
        for ring in self.rings.iter().filter(|ring| ring.len() > 2) {
            let next = &ring[(slot(ring.len()) + 1) & (ring.len() - 1)][own.clone()];
            next.iter().step_by(64 / size_of::<T>()).for_each(prefetch);
        }
        let state = self.variables.iter_mut().map(|variable| &mut variable[own.clone()]);
        let written = state.chain(self.outputs.iter_mut().map(|x| &mut x.0[..]));
        let arrivals = self.rings.iter().map(|ring| &ring[slot(ring.len())][own.clone()]);
        let layers = self.layers.iter().map(|(_, values)| &values.0[..]);
        let inputs = arrivals.chain(layers).chain(self.rows.iter().map(|row| &row[own.clone()]));
        let counter = Counter { key: self.key, step, first: self.before + first };
        self.interpreter.run(written.map(cast_slice_mut), inputs.map(cast_slice), counter, BLOCK);
        for ring in &mut self.rings {
            let slot = slot(ring.len());
            ring[slot][own.clone()].fill(T::zero());
        }
    }
}
