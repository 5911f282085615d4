//! Runs a hook on a block of edges at a time: it gathers the reads, and scatters the results.

use std::iter;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};

use super::activity::Channel;
use super::entries::{Delays, Entries};
use super::neurons::Neurons;
use crate::error::Result;
use crate::ops::sim::rule::{Hook, Read, Rule};
use crate::program::cpu::{Counter, Interpreter};
use crate::program::{Aligned, BLOCK, Block};
use crate::real::Real;
use crate::simd::vectorized_widely;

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
struct Edges {
    count: usize,
    /// In the view, and later among the variables.
    places: Block<u32>,
    /// In their population, and later in its channels.
    sources: Block<u32>,
    targets: Block<u32>,
    /// 0 where it is not valid.
    delays: Block<u32>,
}

pub struct Batch<'a, T: Real> {
    rule: &'a Rule,
    hook: &'a Hook,
    arrays: &'a Arrays<'a, T>,
    view: &'a View<'a>,
    /// Whether what it delivers takes the edge's delay.
    is_delayed: bool,
    interpreter: Interpreter<'a>,
    edges: Box<Edges>,
    inputs: Vec<Aligned<T>>,
    outputs: Vec<Aligned<T>>,
}

impl<'a, T: Real> Batch<'a, T> {
    pub fn new(
        (rule, hook): (&'a Rule, &'a Hook),
        arrays: &'a Arrays<'a, T>,
        view: &'a View<'a>,
        scalars: &[T],
        is_delayed: bool,
    ) -> Result<Self> {
        let (program, zeros, none) = (&hook.program, Aligned([T::zero(); BLOCK]), [0; BLOCK]);
        let scalar = |k: usize| bytes_of(&scalars[hook.first_scalar + k]);
        Ok(Self {
            rule,
            hook,
            arrays,
            view,
            is_delayed,
            interpreter: Interpreter::new(program.compiled()?, scalar),
            edges: Box::new(Edges {
                count: 0,
                places: none,
                sources: none,
                targets: none,
                delays: none,
            }),
            inputs: vec![zeros; program.inputs.len()],
            outputs: vec![zeros; program.outputs.len()],
        })
    }

    /// Makes sure that so many more edges fit, which must be a block at most.
    #[inline(always)]
    pub fn make_room(&mut self, count: usize, moment: Moment, neurons: &mut Neurons<T>) {
        if self.edges.count + count > BLOCK {
            self.run(moment, neurons);
        }
    }

    /// Takes a place in the view, and neurons in their populations.
    #[inline(always)]
    pub fn push(&mut self, place: usize, source: usize, target: usize) {
        let (k, edges) = (self.edges.count % BLOCK, &mut *self.edges);
        (edges.places[k], edges.sources[k], edges.targets[k]) =
            (place as u32, source as u32, target as u32);
        edges.count += 1;
    }

    /// The same for all of a target's entries from `first` that fit, and returns how many did.
    #[inline(always)]
    pub fn extend(&mut self, first: usize, sources: &[i32], target: usize) -> usize {
        let (edges, group) = (&mut *self.edges, self.rule.source);
        let (start, count) = (edges.count, sources.len().min(BLOCK - edges.count));
        let last = group.count as u32 - 1;
        for (i, &source) in sources[..count].iter().enumerate() {
            edges.sources[start..][..count][i] = group.first as u32 + last.min(source as u32);
            edges.places[start..][..count][i] = (first + i) as u32;
        }
        edges.targets[start..][..count].fill(target as u32);
        edges.count += count;
        count
    }

    /// Runs the hook on its edges, and forgets them.
    #[inline(never)]
    pub fn run(&mut self, moment: Moment, neurons: &mut Neurons<T>) {
        if self.edges.count == 0 {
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
                    self.edges.count,
                );
                self.scatter(moment.step, are_valid, neurons);
            },
        );
        self.edges.count = 0;
    }

    /// Returns whether all delays are valid.
    #[inline(always)]
    fn locate(&mut self, step: u64) -> bool {
        let Edges { count, places, sources, delays, .. } = &mut *self.edges;
        let (places, delays) = (&mut places[..*count], &mut delays[..*count]);
        match (self.view.entries.delays.shared(), self.view.entries.delays) {
            (Some(delay), _) => delays.fill(delay as u32),
            (_, Delays::Narrow(all)) => gather(delays, places, all, |&x| x.into()),
            (_, Delays::Wide(all)) => gather(delays, places, all, |&x| x.into()),
        }
        let (longest, oldest) = (self.rule.longest_delay as u32, self.rule.oldest() as u32);
        let (mask, padded) = (self.arrays.slots as u32 - 1, self.arrays.padded as u32);
        let mut are_valid = true;
        for (delay, source) in iter::zip(delays, sources) {
            *delay = if *delay <= longest { *delay } else { 0 };
            are_valid &= *delay > 0;
            *source +=
                ((step as u32).wrapping_sub(delay.saturating_sub(1).min(oldest)) & mask) * padded;
        }
        if !self.view.positions.is_empty() {
            places
                .iter_mut()
                .for_each(|place| *place = self.view.positions[*place as usize] as u32);
        }
        are_valid
    }

    #[inline(always)]
    fn gather(&mut self, Moment { step, now }: Moment, are_valid: bool) {
        let (Edges { count, places, sources, targets, delays }, arrays) =
            (&*self.edges, self.arrays);
        let mut inputs = self.inputs.iter_mut().map(|block| &mut block.0[..*count]);
        for (&read, to) in iter::zip(&self.hook.reads, &mut inputs) {
            match read {
                Read::Edge(k) => gather(to, places, arrays.variables[k], T::load),
                Read::Target(k) => gather(to, targets, arrays.targets[k].slot(step), T::load),
                Read::Now => {
                    to.fill(pod_read_unaligned(&(now as u64).to_le_bytes()[..size_of::<T>()]))
                }
                Read::Source(k) => {
                    gather(to, sources, arrays.sources[k].cells, T::load);
                    if !are_valid {
                        spoil(to, delays);
                    }
                }
            }
        }
        let rows = arrays.rows.chunks_exact(arrays.variables[0].len()).skip(self.hook.first_row);
        iter::zip(inputs, rows).for_each(|(to, row)| gather(to, places, row, |&x| x));
    }

    #[inline(always)]
    fn scatter(&mut self, step: u64, are_valid: bool, neurons: &mut Neurons<T>) {
        let Edges { count, places, targets, delays, .. } = &*self.edges;
        for (&variable, Aligned(values)) in iter::zip(&self.hook.writes, &self.outputs) {
            let cells = self.arrays.variables[variable];
            for (&place, value) in iter::zip(&places[..*count], values) {
                value.store(&cells[(place as usize).min(cells.len() - 1)]);
            }
        }
        let (Some(ring), Some(Aligned(terms))) = (self.hook.ring, self.outputs.last_mut()) else {
            return;
        };
        let (ring, first, terms) =
            (&mut neurons.rings[ring], neurons.range.start, &mut terms[..*count]);
        if !are_valid {
            spoil(terms, delays);
        }
        let mask = ring.len() - 1;
        let slot = |delay: u32| (step as usize).wrapping_add(delay.max(1) as usize) & mask;
        if self.is_delayed {
            for ((&target, &delay), &mut term) in iter::zip(iter::zip(targets, delays), terms) {
                let sum = &mut ring[slot(delay)][target as usize - first];
                *sum = *sum + term;
            }
        } else {
            let sums = &mut *ring[slot(1)];
            for (&target, &mut term) in iter::zip(targets, terms) {
                sums[target as usize - first] = sums[target as usize - first] + term;
            }
        }
    }
}

/// A place past the end, which only leaves of a matrix that were changed can give, reads the last.
#[inline(always)]
fn gather<T, From>(to: &mut [T], places: &[u32], from: &[From], load: impl Fn(&From) -> T) {
    let Some(last) = from.len().checked_sub(1) else { return };
    for (to, &place) in iter::zip(to, places) {
        *to = load(&from[(place as usize).min(last)]);
    }
}

#[cold]
fn spoil<T: Real>(values: &mut [T], delays: &[u32]) {
    iter::zip(values, delays).filter(|x| *x.1 == 0).for_each(|(value, _)| *value = T::nan());
}
