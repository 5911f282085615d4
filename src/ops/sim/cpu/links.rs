//! Delivery on the CPU. A thread looks at every spike but handles only its own targets, so that
//! sums have one order however many threads there are.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::activity::Activity;
use super::entries::{Delays, Entries};
use super::neurons::Neurons;
use crate::error::Result;
use crate::ops::sim::arguments::Matrix;
use crate::ops::sim::plan;
use crate::ops::synapse::Draws;
use crate::real::Real;
use crate::simd::{for_each_bit, mask_where, prefetch};
use crate::xla::Host;

/// From this length, a thread searches a sorted row for its own targets.
const SEARCHED_FROM: usize = 256;

/// The delay and the term of an entry whose own delay is not valid.
#[cold]
fn spoiled<T: Real>() -> (usize, T) {
    (1, T::nan())
}

/// One trial's projection.
pub struct Link<'a, T> {
    pub plan: &'a plan::Link,
    rows: Entries<'a>,
    weights: &'a [T],
    /// For each row: 0 until it is known, and then 1 more than whether it is sorted.
    orders: Vec<AtomicU8>,
}

pub struct Spike<T> {
    size: T,
    /// A procedural one starts at its row.
    entries: Range<usize>,
    /// Whether some are likely to be for other threads.
    is_shared: bool,
}

pub type Fired<T> = Vec<Spike<T>>;

/// Spikes on their way to the targets of one thread.
pub struct Delivery<'a, 'b, 'c, T: Real> {
    pub step: u64,
    pub sources: &'a Activity<'c, T>,
    pub neurons: &'a mut Neurons<'b, T>,
    /// Scratch.
    pub fired: &'a mut Fired<T>,
}

impl<'a, T: Real> Link<'a, T> {
    pub fn new(plan: &'a plan::Link, matrix: &Matrix<'a, Host>, trial: usize) -> Result<Self> {
        Ok(Self {
            plan,
            rows: Entries::new(&matrix.rows, trial)?,
            weights: matrix.weights.of(trial)?,
            orders: (0..plan.source.count).map(|_| AtomicU8::new(0)).collect(),
        })
    }

    #[inline(always)]
    pub fn deliver(&self, delivery: Delivery<T>) {
        match self.rows.delays {
            Delays::Narrow(delays) => self.deliver_with(delays, delivery),
            Delays::Wide(delays) => self.deliver_with(delays, delivery),
        }
    }

    #[inline(always)]
    fn deliver_with<D: Copy + Into<usize>>(&self, delays: &[D], delivery: Delivery<T>) {
        let Delivery { step, sources, neurons, fired } = delivery;
        let (&plan::Link { source, target, ring, longest_delay, outdegree }, weights) =
            (self.plan, self.weights);
        let mine = target.within(&neurons.range);
        if mine.is_empty() {
            return;
        }
        let sizes = sources.sizes.map(|channel| sources.channels[channel].slot(step));
        fired.clear();
        sources.for_each_spike(step, source.neurons(), |neuron| {
            let (size, row) =
                (sizes.map_or(T::one(), |x| T::load(&x[neuron])), neuron - source.first);
            fired.push(match outdegree {
                Some(_) => Spike { size, entries: row..row, is_shared: true },
                None => self.spike(size, row, &mine),
            });
        });

        let (ring, offset) = (&mut neurons.rings[ring], mine.start - neurons.range.start);
        let mask = ring.len() - 1;
        // The slot of an entry, and what it adds there.
        let sent = |delay: D, weight: T| {
            let is_valid = delay.into().wrapping_sub(1) < longest_delay;
            let (delay, term) = if is_valid { (delay.into(), weight) } else { spoiled() };
            ((step as usize).wrapping_add(delay) & mask, term)
        };
        if let Some(outdegree) = outdegree {
            let (low, seed) = (weights[0], [0, 1].map(|k| self.rows.others[k] as u32));
            let spread = weights.get(1).map_or(T::zero(), |&high| high - low);
            let draws = Draws { seed, low, spread, columns: target.count as u32, outdegree };
            let sums = &mut ring[sent(delays[0], low).0][offset..][..mine.len()];
            for Spike { size, entries, .. } in fired.iter() {
                draws.for_each_entry(entries.start, |column, weight| {
                    if let Some(sum) =
                        sums.get_mut((target.first + column).wrapping_sub(mine.start))
                    {
                        *sum = *sum + sent(delays[0], *size * weight).1;
                    }
                });
            }
            return;
        }
        // An entry's place in an array that may hold one value for all.
        let place = |entry: usize, count: usize| if count == 1 { 0 } else { entry };
        match delays {
            &[delay] if !sent(delay, T::zero()).1.is_nan() => {
                let sums = &mut ring[sent(delay, T::zero()).0][offset..][..mine.len()];
                self.for_each_entry(
                    fired,
                    &mine,
                    #[inline(always)]
                    |size, entry, target| {
                        sums[target] = sums[target] + size * weights[place(entry, weights.len())];
                    },
                );
            }
            _ => self.for_each_entry(
                fired,
                &mine,
                #[inline(always)]
                |size, entry, target| {
                    let weight = size * weights[place(entry, weights.len())];
                    let (slot, term) = sent(delays[place(entry, delays.len())], weight);
                    let sum = &mut ring[slot][offset + target];
                    *sum = *sum + term;
                },
            ),
        }
    }

    #[inline(always)]
    fn spike(&self, size: T, row: usize, mine: &Range<usize>) -> Spike<T> {
        let (entries, is_shared) = (self.rows.of(row), mine.len() < self.plan.target.count);
        let columns = &self.rows.others[entries.clone()];
        if !is_shared || columns.len() < SEARCHED_FROM || !self.is_sorted(row, columns) {
            return Spike { size, entries, is_shared };
        }
        let [first, end] = [mine.start, mine.end].map(|target| {
            let column = (target - self.plan.target.first) as i32;
            entries.start + columns.partition_point(|&other| other < column)
        });
        Spike { size, entries: first..end, is_shared: false }
    }

    /// Threads may all work it out, which takes less time than waiting for one.
    #[inline(always)]
    fn is_sorted(&self, row: usize, columns: &[i32]) -> bool {
        if self.orders[row].load(Relaxed) == 0 {
            self.orders[row].store(1 + u8::from(columns.is_sorted()), Relaxed);
        }
        self.orders[row].load(Relaxed) == 2
    }

    /// Calls `visit` with the spike's size, the entry, and the target's place within `mine`.
    #[inline(always)]
    fn for_each_entry(
        &self,
        fired: &Fired<T>,
        mine: &Range<usize>,
        mut visit: impl FnMut(T, usize, usize),
    ) {
        const ROWS_AHEAD: usize = 2;
        let (low, count) = ((mine.start - self.plan.target.first) as u32, mine.len() as u32);
        let place = |column: i32| (column as u32).wrapping_sub(low);
        let fetch = |Spike { entries, .. }: &Spike<T>| {
            self.rows.others[entries.clone()].iter().step_by(16).take(8).for_each(prefetch);
            let weights = self.weights.get(entries.clone()).unwrap_or_default();
            weights.iter().step_by(16).take(8).for_each(prefetch);
        };
        fired.iter().take(ROWS_AHEAD).for_each(fetch);
        for (k, Spike { size, entries, is_shared }) in fired.iter().enumerate() {
            fired.get(k + ROWS_AHEAD).into_iter().for_each(fetch);
            let columns = &self.rows.others[entries.clone()];
            if !is_shared {
                for (entry, &column) in entries.clone().zip(columns) {
                    if place(column) < count {
                        visit(*size, entry, place(column) as usize);
                    }
                }
                continue;
            }
            // A branch on each entry would be unpredictable.
            for (first, some) in entries.clone().step_by(64).zip(columns.chunks(64)) {
                for_each_bit(
                    mask_where(some, |column| place(column) < count),
                    #[inline(always)]
                    |i| visit(*size, first + i, place(some[i]) as usize),
                );
            }
        }
    }
}
