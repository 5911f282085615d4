//! Poisson counts whose mean differs by neuron. Where few neurons are driven, only those draw.

use std::iter;
use std::ops::Range;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};

use super::tile::{TILE, Tile};
use crate::program::cpu::{Compiled, Counter, Interpreter, draw_words, draw_words_of};
use crate::program::{Aligned, BLOCK, Count};
use crate::real::Real;

/// With so many driven neurons, a whole block draws.
const DENSE_FROM: usize = BLOCK / 4;

/// For one thread's share of a population.
pub struct Events<'a, T> {
    interpreter: Interpreter<'a>,
    stream: u32,
    /// For each block, its part of `listed`, unless it is dense.
    blocks: Vec<Option<Range<usize>>>,
    /// Places in the share.
    listed: Vec<u32>,
    /// The rows of those neurons, and their counts in each step of a window, all in whole blocks.
    rows: Vec<Vec<T>>,
    drawn: Vec<T>,
    first_step: u64,
    words: Vec<u32>,
    /// Of the last tile, and where that starts.
    pub counts: Tile<T>,
    tile: Option<usize>,
}

impl<'a, T: Real> Events<'a, T> {
    pub fn new(count: &'a Count<Compiled>, scalars: &[T], rows: &[&[T]]) -> Self {
        let (mut blocks, mut listed) = (Vec::new(), Vec::new());
        for (first, means) in iter::zip((0..).step_by(BLOCK), rows[count.mean].chunks(BLOCK)) {
            let (start, is_driven) = (listed.len(), |mean: &T| *mean != T::zero());
            let driven = means.iter().filter(|mean| is_driven(mean)).count();
            if (1..DENSE_FROM).contains(&driven) {
                listed.extend(iter::zip(first.., means).filter(|x| is_driven(x.1)).map(|x| x.0));
            }
            blocks.push((driven < DENSE_FROM).then_some(start..listed.len()));
        }
        let padded = listed.len().next_multiple_of(BLOCK);
        let gathered = |row: &&[T]| {
            let own = listed.iter().map(|&place| row[place as usize]);
            own.chain(iter::repeat(T::zero())).take(padded).collect()
        };
        Self {
            interpreter: Interpreter::new(&count.program, |k| bytes_of(&scalars[k])),
            stream: count.stream,
            blocks,
            rows: rows.iter().map(gathered).collect(),
            listed,
            drawn: Vec::new(),
            first_step: 0,
            words: vec![0; padded.max(BLOCK)],
            counts: Aligned([T::zero(); TILE]),
            tile: None,
        }
    }

    /// For the listed neurons. `start` is that of the share, in the first of so many steps.
    #[inline(always)]
    pub fn draw_window(&mut self, start: Counter, steps: usize) {
        let (count, padded) = (self.listed.len(), self.listed.len().next_multiple_of(BLOCK));
        self.first_step = start.step;
        self.drawn.resize(steps * padded, T::zero());
        for (done, counts) in iter::zip(0.., self.drawn.chunks_exact_mut(padded.max(1))) {
            let counter = Counter { step: start.step.wrapping_add(done), ..start };
            draw_words_of(counter, self.stream, &self.listed, &mut self.words);
            let rows = self.rows.iter().map(|row| cast_slice(row));
            let inputs = rows.chain([cast_slice(&self.words[..padded])]);
            self.interpreter.run(iter::once(cast_slice_mut(counts)), inputs, counter, count);
        }
    }

    /// Sets `counts` for a tile of the share, whose counter this is, in a step of the window.
    #[inline(always)]
    pub fn sample(&mut self, rows: &[&[T]], tile: Range<usize>, counter: Counter) {
        let is_new = self.tile.replace(tile.start) != Some(tile.start);
        let done = counter.step.wrapping_sub(self.first_step) as usize;
        let drawn = &self.drawn[done * self.listed.len().next_multiple_of(BLOCK)..];
        let blocks = &self.blocks[tile.start / BLOCK..tile.end / BLOCK];
        for (k, (block, counts)) in
            iter::zip(blocks, self.counts.0.as_chunks_mut::<BLOCK>().0).enumerate()
        {
            if let Some(own) = block {
                if is_new {
                    // What the instruction gives for a mean of zero.
                    counts.fill(-T::zero());
                }
                own.clone().for_each(|k| counts[self.listed[k] as usize % BLOCK] = drawn[k]);
                continue;
            }
            let (words, first) = (cast_slice_mut(&mut self.words[..BLOCK]), k * BLOCK);
            draw_words(Counter { first: counter.first + first, ..counter }, self.stream, words);
            let rows = rows.iter().map(|row| cast_slice(&row[tile.start + first..][..BLOCK]));
            let inputs = rows.chain([&*words]);
            self.interpreter.run(iter::once(cast_slice_mut(counts)), inputs, counter, BLOCK);
        }
    }
}
