//! Runs a hook on a block of edges at a time: it gathers the reads, and scatters the results.

use std::iter;
use std::ops::Range;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};

use super::activity::Channel;
use super::entries::{Delays, Entries};
use super::neurons::Neurons;
use crate::error::Result;
use crate::ops::sim::rule::{Hook, Read, Rule};
use crate::program::cpu::{Counter, Interpreter};
use crate::program::{Aligned, BLOCK, Block};
use crate::real::Real;
use crate::simd::{prefetch, vectorized_widely};

/// What one trial's hooks read and write.
pub struct Arrays<'a, T: Real> {
    pub variables: Vec<&'a [T::Cell]>,
    pub rows: &'a [T],
    pub sources: &'a [Channel<'a, T>],
    pub targets: &'a [Channel<'a, T>],
    /// Of the channels of sources.
    pub slots: usize,
    pub padded: usize,
}

pub struct View<'a> {
    pub entries: Entries<'a>,
    /// Of its entries among the variables. Empty if they are in order.
    pub positions: &'a [i32],
}

/// The end of the step that a hook sees.
#[derive(Clone, Copy)]
pub struct Moment {
    pub step: u64,
    /// The steps of this run so far.
    pub now: usize,
}

/// Edges, each of which is there at most once.
#[repr(C, align(64))]
struct Edges {
    /// Among the variables. Single entries start with their places in the view.
    places: Block<u32>,
    /// In their group, and later in its channels.
    sources: Block<u32>,
    /// In their population.
    targets: Block<u32>,
    delays: Block<u32>,
}

/// It takes either single entries or pieces of columns.
pub struct Batch<'a, T: Real> {
    rule: &'a Rule,
    hook: &'a Hook,
    arrays: &'a Arrays<'a, T>,
    view: &'a View<'a>,
    interpreter: Interpreter<'a>,
    count: usize,
    edges: Box<Edges>,
    /// Where each piece lies among the edges.
    pieces: Vec<Range<usize>>,
    inputs: Vec<Aligned<T>>,
    outputs: Vec<Aligned<T>>,
}

impl<'a, T: Real> Batch<'a, T> {
    pub fn new(
        rule: &'a Rule,
        hook: &'a Hook,
        arrays: &'a Arrays<'a, T>,
        view: &'a View<'a>,
        scalars: &[T],
    ) -> Result<Self> {
        let (program, zeros, none) = (&hook.program, Aligned([T::zero(); BLOCK]), [0; BLOCK]);
        let scalar = |k: usize| bytes_of(&scalars[hook.first_scalar + k]);
        Ok(Self {
            rule,
            hook,
            arrays,
            view,
            interpreter: Interpreter::new(&program.compiled(0)?.0, scalar),
            count: 0,
            edges: Box::new(Edges { places: none, sources: none, targets: none, delays: none }),
            pieces: Vec::new(),
            inputs: vec![zeros; program.inputs.len()],
            outputs: vec![zeros; program.outputs.len()],
        })
    }

    /// Starts loading the first of some entries, and their variables if those are in order.
    #[inline(always)]
    pub fn prefetch(&self, entries: Range<usize>) {
        for entry in entries.step_by(16).take(8) {
            prefetch(&self.view.entries.others[entry]);
            match self.view.positions.get(entry) {
                Some(position) => prefetch(position),
                None => self.arrays.variables.iter().for_each(|cells| prefetch(&cells[entry])),
            }
        }
    }

    /// Adds those of a source's entries whose targets are in `mine`.
    #[inline(always)]
    pub fn add_row(
        &mut self,
        row: u32,
        mut entries: Range<usize>,
        mine: &Range<usize>,
        moment: Moment,
        neurons: &mut Neurons<T>,
    ) {
        let (first, width) = (self.rule.target.first as u32, mine.len() as u32);
        while !entries.is_empty() {
            if self.count == BLOCK {
                self.run(moment, neurons);
            }
            let (edges, mut count) = (&mut *self.edges, self.count);
            let some = entries.start..entries.end.min(entries.start + BLOCK - count);
            entries.start = some.end;
            // All are written and only some are kept, since a branch would be unpredictable.
            for (&other, entry) in iter::zip(&self.view.entries.others[some.clone()], some) {
                let (k, target) = (count % BLOCK, first.wrapping_add(other as u32));
                (edges.places[k], edges.sources[k], edges.targets[k]) = (entry as u32, row, target);
                count += usize::from(target.wrapping_sub(mine.start as u32) < width);
            }
            self.count = count;
        }
    }

    /// Adds all entries of a target. Where they are cut depends on that target alone, so its sum
    /// has the same bits for any number of threads.
    #[inline(always)]
    pub fn add_column(&mut self, target: usize, moment: Moment, neurons: &mut Neurons<T>) {
        let View { entries, positions } = self.view;
        let all = entries.of(target - self.rule.target.first);
        for first in all.clone().step_by(BLOCK) {
            let from = first..all.end.min(first + BLOCK);
            if self.count + from.len() > BLOCK {
                self.run(moment, neurons);
            }
            let (edges, to) = (&mut *self.edges, self.count..self.count + from.len());
            edges.sources[to.clone()].copy_from_slice(cast_slice(&entries.others[from.clone()]));
            match positions.get(from.clone()) {
                Some(own) => edges.places[to.clone()].copy_from_slice(cast_slice(own)),
                None => iter::zip(&mut edges.places[to.clone()], first as u32..)
                    .for_each(|x| *x.0 = x.1),
            }
            match (entries.delays.shared(), entries.delays) {
                (Some(_), _) => {}
                (_, Delays::Narrow(own)) => widen(&mut edges.delays[to.clone()], &own[from]),
                (_, Delays::Wide(own)) => widen(&mut edges.delays[to.clone()], &own[from]),
            }
            edges.targets[to.clone()].fill(target as u32);
            self.count = to.end;
            self.pieces.push(to);
        }
    }

    /// Runs the hook on its edges, and forgets them.
    #[inline(never)]
    pub fn run(&mut self, moment: Moment, neurons: &mut Neurons<T>) {
        if self.count == 0 {
            return;
        }
        vectorized_widely(
            #[inline(always)]
            || {
                let are_valid = self.locate(moment.step);
                self.gather(moment, are_valid);
                self.interpreter.run(
                    self.outputs.iter_mut().map(|block| cast_slice_mut(&mut block.0)),
                    self.inputs.iter().map(|block| cast_slice(&block.0)),
                    Counter { key: [0; 2], step: 0, first: 0 },
                    self.count,
                );
                self.store();
                self.deliver(moment.step, are_valid, neurons);
            },
        );
        self.count = 0;
        self.pieces.clear();
    }

    /// Returns whether all delays are valid.
    #[inline(always)]
    fn locate(&mut self, step: u64) -> bool {
        let (Edges { places, sources, delays, .. }, view) = (&mut *self.edges, self.view);
        let (places, are_single) = (&mut places[..self.count], self.pieces.is_empty());
        match (view.entries.delays.shared(), view.entries.delays) {
            (Some(delay), _) => delays[..self.count].fill(delay as u32),
            (_, Delays::Narrow(all)) if are_single => gather(delays, places, all, |&x| x.into()),
            (_, Delays::Wide(all)) if are_single => gather(delays, places, all, |&x| x.into()),
            _ => {}
        }
        if are_single && !view.positions.is_empty() {
            places.iter_mut().for_each(|place| *place = view.positions[*place as usize] as u32);
        }
        let (longest, oldest) = (self.rule.longest_delay as u32, self.rule.oldest() as u32);
        let (mask, padded) = (self.arrays.slots as u32 - 1, self.arrays.padded as u32);
        let (first, last) = (self.rule.source.first as u32, self.rule.source.count as u32 - 1);
        let mut highest = 0;
        for (&delay, source) in iter::zip(&delays[..self.count], sources) {
            let age = delay.wrapping_sub(1);
            let slot = (step as u32).wrapping_sub(if age <= oldest { age } else { 0 }) & mask;
            *source = slot * padded + first + last.min(*source);
            highest = highest.max(age);
        }
        highest < longest
    }

    #[inline(always)]
    fn gather(&mut self, Moment { step, now }: Moment, are_valid: bool) {
        let (Edges { places, sources, targets, delays }, arrays) = (&*self.edges, self.arrays);
        let mut inputs = self.inputs.iter_mut().map(|block| &mut block.0[..self.count]);
        for (&read, to) in iter::zip(&self.hook.reads, &mut inputs) {
            match read {
                Read::Edge(k) => gather(to, places, arrays.variables[k], T::load),
                Read::Target(k) if self.pieces.is_empty() => {
                    gather(to, targets, arrays.targets[k].slot(step), T::load);
                }
                Read::Target(k) => {
                    for piece in &self.pieces {
                        let cell = &arrays.targets[k].slot(step)[targets[piece.start] as usize];
                        to[piece.clone()].fill(T::load(cell));
                    }
                }
                Read::Source(k) => {
                    gather(to, sources, arrays.sources[k].cells, T::load);
                    if !are_valid {
                        spoil(to, delays, self.rule);
                    }
                }
                Read::Now => {
                    to.fill(pod_read_unaligned(&(now as u64).to_le_bytes()[..size_of::<T>()]))
                }
            }
        }
        let rows = arrays.rows.chunks_exact(arrays.variables[0].len()).skip(self.hook.first_row);
        iter::zip(inputs, rows).for_each(|(to, row)| gather(to, places, row, |&x| x));
    }

    #[inline(always)]
    fn store(&self) {
        for (&variable, Aligned(values)) in iter::zip(&self.hook.writes, &self.outputs) {
            let cells = self.arrays.variables[variable];
            for (&place, value) in iter::zip(&self.edges.places[..self.count], values) {
                cells.get(place as usize).into_iter().for_each(|cell| value.store(cell));
            }
        }
    }

    #[inline(always)]
    fn deliver(&mut self, step: u64, are_valid: bool, neurons: &mut Neurons<T>) {
        let (Some(ring), Some(Aligned(terms))) = (self.hook.ring, self.outputs.last_mut()) else {
            return;
        };
        let (Edges { targets, delays, .. }, terms) = (&*self.edges, &mut terms[..self.count]);
        if !are_valid {
            spoil(terms, delays, self.rule);
        }
        let (ring, first) = (&mut neurons.rings[ring], neurons.range.start);
        let mask = ring.len() - 1;
        let slot = |delay: u32| {
            (step as usize).wrapping_add(if is_valid(delay, self.rule) {
                delay as usize
            } else {
                1
            }) & mask
        };
        let add = |sums: &mut [T], target: u32, term: T| {
            sums[target as usize - first] = sums[target as usize - first] + term;
        };
        if !self.pieces.is_empty() {
            for piece in &self.pieces {
                add(ring[slot(1)], targets[piece.start], total(&terms[piece.clone()]));
            }
        } else if self.rule.waits {
            let sums = &mut *ring[slot(1)];
            iter::zip(targets, terms).for_each(|(&target, &mut term)| add(sums, target, term));
        } else {
            for ((&target, &delay), &mut term) in iter::zip(iter::zip(targets, delays), terms) {
                add(ring[slot(delay)], target, term);
            }
        }
    }
}

/// A place past the end, which only leaves of a matrix that were changed can give, is left out.
#[inline(always)]
fn gather<T, From>(to: &mut [T], places: &[u32], from: &[From], load: impl Fn(&From) -> T) {
    for (to, &place) in iter::zip(to, places) {
        if let Some(value) = from.get(place as usize) {
            *to = load(value);
        }
    }
}

#[inline(always)]
fn widen<From: Copy + Into<u32>>(to: &mut [u32], from: &[From]) {
    iter::zip(to, from).for_each(|(to, &from)| *to = from.into());
}

/// In several chains, since each addition waits for the last.
#[inline(always)]
fn total<T: Real>(terms: &[T]) -> T {
    let (whole, rest) = terms.as_chunks::<8>();
    let add = |sums: [T; 8], more: &[T; 8]| std::array::from_fn(|k| sums[k] + more[k]);
    let [a, b, c, d, e, f, g, h] = whole.iter().fold([T::zero(); 8], add);
    rest.iter().fold(((a + e) + (c + g)) + ((b + f) + (d + h)), |sum, &term| sum + term)
}

#[inline(always)]
fn is_valid(delay: u32, rule: &Rule) -> bool {
    delay.wrapping_sub(1) < rule.longest_delay as u32
}

#[cold]
fn spoil<T: Real>(values: &mut [T], delays: &[u32], rule: &Rule) {
    iter::zip(values, delays).filter(|x| !is_valid(*x.1, rule)).for_each(|x| *x.0 = T::nan());
}
