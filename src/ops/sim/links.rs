//! Delivery and plasticity on the CPU. A thread looks at every spike but handles only its own
//! targets, so that sums have one order however many threads there are.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use super::arguments::{Entries, Matrix, Weights};
use super::interpreter::Neurons;
use super::plan::{Group, Population, Projection};
use crate::dtype::DType;
use crate::error::Result;
use crate::real::Real;
use crate::simd::{for_each_bit, mask_where, prefetch};
use crate::xla::{Host, Relaxed};

/// What a population shows the others of one step.
pub struct Board<T: Real> {
    pub spikes: Vec<AtomicU64>,
    pub changes: Vec<Vec<T::Cell>>,
}

impl<T: Real> Board<T> {
    pub fn new(population: &Population) -> Self {
        fn zeros<Cell: Default>(count: usize) -> Vec<Cell> {
            (0..count).map(|_| Cell::default()).collect()
        }
        let changes = population.program.changes.iter().map(|_| zeros(population.padded()));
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
    fn new(entries: &Entries<'a, Host>, member: usize) -> Result<Self> {
        Ok(Self { indptr: entries.indptr.of(member)?, indices: entries.indices.of(member)? })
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

/// One member's projection.
pub struct Link<'a, T: Real> {
    source: Group,
    pub target: Group,
    ring: usize,
    rows: Rows<'a>,
    delays: Delays<'a>,
    strengths: Strengths<'a, T>,
}

/// Spikes on their way to the targets of one thread.
pub struct Delivery<'a, 'b, T: Real> {
    pub step: u32,
    pub boards: &'a [Board<T>],
    pub neurons: &'a mut Neurons<'b, T>,
    /// Scratch for the rows that fired, and their entries.
    pub fired: &'a mut Vec<(usize, Range<usize>)>,
}

impl<'a, T: Real> Link<'a, T> {
    /// Takes the next of `plastic` if the projection is.
    pub fn new(
        projection: &Projection,
        matrix: &Matrix<'a, Host>,
        member: usize,
        plastic: &mut impl Iterator<Item = &'a [T::Cell]>,
    ) -> Result<Self> {
        let strengths = match &matrix.weights {
            Weights::Fixed(weights) => Strengths::Fixed(weights.of(member)?),
            Weights::Plastic(rule) => Strengths::Plastic(Learning {
                weights: plastic.next().expect("each plastic projection has weights"),
                columns: Rows::new(&rule.columns, member)?,
                positions: rule.positions.of(member)?,
                bounds: [rule.bounds[0].of(member)?[0], rule.bounds[1].of(member)?[0]],
                changes: projection.changes.expect("it is plastic"),
            }),
        };
        let delays = match matrix.delays.buffer.dtype() {
            DType::U8 => Delays::Narrow(matrix.delays.of(member)?),
            _ => Delays::Wide(matrix.delays.of(member)?),
        };
        let Projection { source, target, ring, .. } = *projection;
        Ok(Self { source, target, ring, rows: Rows::new(&matrix.rows, member)?, delays, strengths })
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
        let Delivery { step, boards, neurons, fired } = delivery;
        let mine = self.target.within(&neurons.range);
        if mine.is_empty() {
            return;
        }
        let (sources, targets) = (&boards[self.source.population], &boards[self.target.population]);
        fired.clear();
        sources.for_each_spike(self.source.within(&(0..usize::MAX)), |neuron| {
            fired.push((neuron, self.rows.entries(neuron - self.source.first)));
        });

        let (ring, offset) = (&mut neurons.rings[self.ring], mine.start - neurons.range.start);
        let mask = ring.len() - 1;
        let slot = |delay: D| {
            (delay.into().wrapping_sub(1) < mask).then(|| (step as usize + delay.into()) & mask)
        };
        // An entry's place in an array that may hold one value for all.
        let place = |entry: usize, count: usize| if count == 1 { 0 } else { entry };
        match (&self.strengths, delays) {
            (Strengths::Fixed(weights), &[delay]) => {
                let Some(slot) = slot(delay) else { return };
                let sums = &mut ring[slot][offset..][..mine.len()];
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
                        if let Some(slot) = slot(delays[entry]) {
                            let sum = &mut ring[slot][offset + target];
                            *sum = *sum + weights[place(entry, weights.len())];
                        }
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
                        if let Some(slot) = slot(delays[place(entry, delays.len())]) {
                            let sum = &mut ring[slot][offset + target];
                            *sum = *sum + weight;
                        }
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
    fn reward(&self, rule: &Learning<T>, sources: &Board<T>, target: usize) {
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
