//! Delivery and plasticity on the CPU. A thread looks at every spike but handles only its own
//! targets, so that sums have one order however many threads there are.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use super::neurons::Neurons;
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::sim::arguments::{Entries, Matrix, Weights};
use crate::ops::sim::plan::{self, Group, Population};
use crate::real::Real;
use crate::simd::{for_each_bit, mask_where, prefetch};
use crate::xla::{Host, Relaxed};

/// What a population shows the others of one step.
pub struct Activity<T: Real> {
    pub spikes: Vec<AtomicU64>,
    pub changes: Vec<Vec<T::Cell>>,
}

impl<T: Real> Activity<T> {
    pub fn new(population: &Population) -> Self {
        fn zeros<Cell: Default>(count: usize) -> Vec<Cell> {
            (0..count).map(|_| Cell::default()).collect()
        }
        let changes = (0..population.changes()).map(|_| zeros(population.padded()));
        Self { spikes: zeros(population.padded() / 64), changes: changes.collect() }
    }

    #[inline(always)]
    fn has_fired(&self, neuron: usize) -> bool {
        u64::load(&self.spikes[neuron / 64]) >> (neuron % 64) & 1 != 0
    }

    #[inline(always)]
    pub fn for_each_spike(&self, neurons: Range<usize>, mut visit: impl FnMut(usize)) {
        for word in neurons.start / 64..neurons.end.div_ceil(64) {
            for_each_bit(u64::load(&self.spikes[word]), |bit| {
                if neurons.contains(&(word * 64 + bit)) {
                    visit(word * 64 + bit);
                }
            });
        }
    }
}

struct Rows<'a> {
    indptr: &'a [i32],
    indices: &'a [i32],
}

impl<'a> Rows<'a> {
    fn new(entries: &Entries<'a, Host>, trial: usize) -> Result<Self> {
        Ok(Self { indptr: entries.indptr.of(trial)?, indices: entries.indices.of(trial)? })
    }

    /// Traced offsets are unchecked, so they are clamped.
    #[inline(always)]
    fn entries(&self, row: usize) -> Range<usize> {
        let offset = |row: usize| (self.indptr[row].max(0) as usize).min(self.indices.len());
        offset(row)..offset(row + 1).max(offset(row))
    }
}

enum Delays<'a> {
    Narrow(&'a [u8]),
    Wide(&'a [u16]),
}

/// The delay and the term of an entry whose own delay is not valid.
#[cold]
fn spoiled<T: Real>() -> (usize, T) {
    (1, T::nan())
}

struct Learning<'a, T: Real> {
    weights: &'a [T::Cell],
    columns: Rows<'a>,
    positions: &'a [i32],
    bounds: [T; 2],
    changes: [usize; 2],
}

impl<T: Real> Learning<'_, T> {
    #[inline(always)]
    fn changed(&self, weight: T, change: &T::Cell) -> T {
        (weight + T::load(change)).clipped(self.bounds)
    }
}

enum Strengths<'a, T: Real> {
    Fixed(&'a [T]),
    Plastic(Learning<'a, T>),
}

/// One trial's projection.
pub struct Link<'a, T: Real> {
    source: Group,
    pub target: Group,
    ring: usize,
    longest_delay: usize,
    rows: Rows<'a>,
    delays: Delays<'a>,
    strengths: Strengths<'a, T>,
}

/// Spikes on their way to the targets of one thread.
pub struct Delivery<'a, 'b, T: Real> {
    pub step: u64,
    pub activities: &'a [Activity<T>],
    pub neurons: &'a mut Neurons<'b, T>,
    /// Scratch for the rows that fired, and their entries.
    pub fired: &'a mut Vec<(usize, Range<usize>)>,
}

impl<'a, T: Real> Link<'a, T> {
    /// Takes the next of `plastic` if the projection is.
    pub fn new(
        projection: &plan::Link,
        matrix: &Matrix<'a, Host>,
        trial: usize,
        plastic: &mut impl Iterator<Item = &'a [T::Cell]>,
    ) -> Result<Self> {
        let strengths = match &matrix.weights {
            Weights::Fixed(weights) => Strengths::Fixed(weights.of(trial)?),
            Weights::Plastic(rule) => Strengths::Plastic(Learning {
                weights: plastic.next().expect("each plastic projection has weights"),
                columns: Rows::new(&rule.columns, trial)?,
                positions: rule.positions.of(trial)?,
                bounds: [rule.bounds[0].of(trial)?[0], rule.bounds[1].of(trial)?[0]],
                changes: projection.changes.expect("it is plastic"),
            }),
        };
        let delays = match matrix.delays.buffer.dtype() {
            DType::U8 => Delays::Narrow(matrix.delays.of(trial)?),
            _ => Delays::Wide(matrix.delays.of(trial)?),
        };
        let plan::Link { source, target, ring, longest_delay, .. } = *projection;
        Ok(Self {
            source,
            target,
            ring,
            longest_delay,
            rows: Rows::new(&matrix.rows, trial)?,
            delays,
            strengths,
        })
    }

    #[inline(always)]
    pub fn deliver(&self, delivery: Delivery<T>) {
        match self.delays {
            Delays::Narrow(delays) => self.deliver_with(delays, delivery),
            Delays::Wide(delays) => self.deliver_with(delays, delivery),
        }
    }

    #[inline(always)]
    fn deliver_with<D: Copy + Into<usize>>(&self, delays: &[D], delivery: Delivery<T>) {
        let Delivery { step, activities, neurons, fired } = delivery;
        let mine = self.target.within(&neurons.range);
        if mine.is_empty() {
            return;
        }
        let (sources, targets) =
            (&activities[self.source.population], &activities[self.target.population]);
        fired.clear();
        sources.for_each_spike(self.source.within(&(0..usize::MAX)), |neuron| {
            fired.push((neuron, self.rows.entries(neuron - self.source.first)));
        });

        let (ring, offset) = (&mut neurons.rings[self.ring], mine.start - neurons.range.start);
        let mask = ring.len() - 1;
        // The slot of an entry, and what it adds there.
        let sent = |delay: D, weight: T| {
            let is_valid = delay.into().wrapping_sub(1) < self.longest_delay;
            let (delay, term) = if is_valid { (delay.into(), weight) } else { spoiled() };
            ((step as usize).wrapping_add(delay) & mask, term)
        };
        // An entry's place in an array that may hold one value for all.
        let place = |entry: usize, count: usize| if count == 1 { 0 } else { entry };
        match (&self.strengths, delays) {
            (Strengths::Fixed(weights), &[delay]) if !sent(delay, T::zero()).1.is_nan() => {
                let sums = &mut ring[sent(delay, T::zero()).0][offset..][..mine.len()];
                self.for_each_entry(
                    fired,
                    &mine,
                    #[inline(always)]
                    |_, entry, target| {
                        sums[target] = sums[target] + weights[place(entry, weights.len())];
                    },
                );
            }
            (Strengths::Fixed(weights), _) => {
                self.for_each_entry(
                    fired,
                    &mine,
                    #[inline(always)]
                    |_, entry, target| {
                        let weight = weights[place(entry, weights.len())];
                        let (slot, term) = sent(delays[place(entry, delays.len())], weight);
                        let sum = &mut ring[slot][offset + target];
                        *sum = *sum + term;
                    },
                );
            }
            (Strengths::Plastic(rule), _) => {
                let on_post = &sources.changes[rule.changes[0]];
                let on_pre = &targets.changes[rule.changes[1]];
                self.for_each_entry(
                    fired,
                    &mine,
                    #[inline(always)]
                    |source, entry, target| {
                        let mut weight = T::load(&rule.weights[entry]);
                        let (slot, term) = sent(delays[place(entry, delays.len())], weight);
                        let sum = &mut ring[slot][offset + target];
                        *sum = *sum + term;
                        weight = rule.changed(weight, &on_pre[mine.start + target]);
                        if targets.has_fired(mine.start + target) {
                            weight = rule.changed(weight, &on_post[source]);
                        }
                        weight.store(&rule.weights[entry]);
                    },
                );
                targets.for_each_spike(mine, |target| self.reward(rule, sources, target));
            }
        }
    }

    /// Changes the weights into a target that fired, from the sources that did not.
    fn reward(&self, rule: &Learning<T>, sources: &Activity<T>, target: usize) {
        for entry in rule.columns.entries(target - self.target.first) {
            let row = rule.columns.indices[entry] as usize;
            if let Some(weight) = rule.weights.get(rule.positions[entry] as usize)
                && row < self.source.count
                && !sources.has_fired(self.source.first + row)
            {
                let change = &sources.changes[rule.changes[0]][self.source.first + row];
                rule.changed(T::load(weight), change).store(weight);
            }
        }
    }

    /// Calls `visit` with the source, the entry, and the target's place within `mine`.
    #[inline(always)]
    fn for_each_entry(
        &self,
        fired: &[(usize, Range<usize>)],
        mine: &Range<usize>,
        mut visit: impl FnMut(usize, usize, usize),
    ) {
        const ROWS_AHEAD: usize = 2;
        let (low, count) = ((mine.start - self.target.first) as u32, mine.len() as u32);
        let place = |column: i32| (column as u32).wrapping_sub(low);
        let fetch = |(_, entries): &(usize, Range<usize>)| {
            self.rows.indices[entries.clone()].iter().step_by(16).take(8).for_each(prefetch);
        };
        fired.iter().take(ROWS_AHEAD).for_each(fetch);
        for (k, (source, entries)) in fired.iter().enumerate() {
            fired.get(k + ROWS_AHEAD).into_iter().for_each(fetch);
            let columns = &self.rows.indices[entries.clone()];
            if mine.len() == self.target.count {
                for (entry, &column) in entries.clone().zip(columns) {
                    if place(column) < count {
                        visit(*source, entry, place(column) as usize);
                    }
                }
                continue;
            }
            // A branch on each entry would be unpredictable.
            for (first, some) in entries.clone().step_by(64).zip(columns.chunks(64)) {
                for_each_bit(
                    mask_where(some, |column| place(column) < count),
                    #[inline(always)]
                    |i| {
                        visit(*source, first + i, place(some[i]) as usize);
                    },
                );
            }
        }
    }
}
