//! One thread's share of a population.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::events::Events;
use super::tile::Tile;
use super::timed::{Recording, sample};
use crate::program::BLOCK;
use crate::program::cpu::{Counter, Interpreter};
use crate::real::Real;
use crate::simd::prefetch;

/// A range of its neurons, in whole blocks, and their part of each array.
pub struct Neurons<'a, T> {
    pub range: Range<usize>,
    pub variables: Vec<&'a mut [T]>,
    pub rows: Vec<&'a [T]>,
    /// The slots of each ring.
    pub rings: Vec<Vec<&'a mut [T]>>,
    /// With the last tile's values.
    pub layers: Vec<(&'a [Recording<'a, T>], Tile<T>)>,
    pub events: Vec<Events<'a, T>>,
    /// Of the last tile.
    pub outputs: Vec<Tile<T>>,
    pub key: [u32; 2],
    /// The neurons of its population that earlier devices have.
    pub before: usize,
    pub interpreter: Interpreter<'a>,
}

impl<T: Real> Neurons<'_, T> {
    #[inline(always)]
    fn counter(&self, step: u64, offset: usize) -> Counter {
        Counter { key: self.key, step, first: self.before + self.range.start + offset }
    }

    /// Before it advances through so many steps from this one.
    #[inline(always)]
    pub fn start_window(&mut self, step: u64, steps: usize) {
        let start = self.counter(step, 0);
        for events in &mut self.events {
            events.draw_window(start, steps);
        }
    }

    /// Updates the variables of at most a tile of neurons, and clears what has arrived.
    #[inline(always)]
    pub fn advance(&mut self, step: u64, some: Range<usize>) {
        let (own, count) = (some.start - self.range.start..some.end - self.range.start, some.len());
        let slot = |slots: usize| step as usize & (slots - 1);
        for (recordings, values) in &mut self.layers {
            sample(recordings, step, some.start, &mut values.0[..count]);
        }
        let counter = self.counter(step, own.start);
        for events in &mut self.events {
            events.sample(&self.rows, own.clone(), counter);
        }
        // A long ring is out of the cache, and its slots are read in runs too short to be foreseen.
        // Asked for a whole tile at once, the processor drops most lines.
        let fetch = |first: usize| {
            for ring in self.rings.iter().filter(|ring| ring.len() > 2) {
                let next = &ring[(slot(ring.len()) + 1) & (ring.len() - 1)][own.start + first..];
                let block = &next[..BLOCK];
                (0..BLOCK).step_by(64 / size_of::<T>()).for_each(|k| prefetch(&block[k]));
            }
        };
        let state = self.variables.iter_mut().map(|variable| &mut variable[own.clone()]);
        let written = state.chain(self.outputs.iter_mut().map(|x| &mut x.0[..count]));
        let arrivals = self.rings.iter().map(|ring| &ring[slot(ring.len())][own.clone()]);
        let layers = self.layers.iter().map(|(_, values)| &values.0[..count]);
        let inputs = arrivals.chain(layers).chain(self.rows.iter().map(|row| &row[own.clone()]));
        let inputs = inputs.chain(self.events.iter().map(|events| &events.counts.0[..count]));
        let (written, inputs) = (written.map(cast_slice_mut), inputs.map(cast_slice));
        self.interpreter.run_between(written, inputs, counter, count, fetch);
        for ring in &mut self.rings {
            let slot = slot(ring.len());
            ring[slot][own.clone()].fill(T::zero());
        }
    }
}
