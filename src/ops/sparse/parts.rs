//! Shares a scatter among CPU threads, in ways that do not depend on how many there are.

use std::iter;
use std::ops::Range;

use super::number::{Sum, count_active};
use crate::dtype::Element;
use crate::xla::Pool;

/// Entries that make a task worth handing to another thread.
const TASK_ENTRIES: usize = 1 << 15;

pub const MOST_PARTS: usize = 8;

/// Calls `deliver` with the number, the spikes and the sums of each vector. `entries` is the work
/// if all its `sources` are active.
pub fn for_each_vector<S: Element, A: Send>(
    spikes: &[S],
    sources: usize,
    entries: usize,
    sums: &mut [A],
    pool: &Pool,
    deliver: impl Fn(usize, &[S], &mut [A]) + Sync,
) {
    let width = sums.len() / (spikes.len() / sources);
    // A guess at a tenth active, since counting would cost a second pass over the spikes.
    let per_task = TASK_ENTRIES.div_ceil(sources / 8 + entries / 10 + 1);
    let tasks = iter::zip(spikes.chunks(per_task * sources), sums.chunks_mut(per_task * width));
    pool.for_each(tasks.enumerate(), |(task, (spikes, sums))| {
        for (i, (spikes, sums)) in
            iter::zip(spikes.chunks(sources), sums.chunks_mut(width)).enumerate()
        {
            deliver(task * per_task + i, spikes, sums);
        }
    });
}

/// How many parts the `active` entries of one vector are worth, given room for `spare` more sums.
pub fn count_parts(active: usize, targets: usize, spare: usize) -> usize {
    // A part must also repay clearing and merging its copy of the sums.
    let worthwhile = active / (TASK_ENTRIES + targets / 2);
    // A power of two spreads evenly over the usual core counts.
    1 << worthwhile.min(1 + spare / targets).clamp(1, MOST_PARTS).ilog2()
}

/// Has `deliver` add each part to a copy of the sums in `scratch`, and adds those up in order.
pub fn sum_in_parts<A: Sum>(
    parts: usize,
    sums: &mut [A],
    scratch: &mut [A],
    pool: &Pool,
    deliver: impl Fn(usize, &mut [A]) + Sync,
) {
    let targets = sums.len();
    let scratch = &mut scratch[..(parts - 1) * targets];
    let mut copies = iter::once(&mut *sums).chain(scratch.chunks_mut(targets));
    let tasks = (0..parts).map(|part| (part, copies.next().expect("each part has a copy")));
    pool.for_each(tasks, |(part, copy)| {
        if part > 0 {
            copy.fill(A::default());
        }
        deliver(part, copy);
    });
    for copy in scratch.chunks(targets) {
        iter::zip(&mut *sums, copy).for_each(|(sum, &term)| *sum = sum.plus(term));
    }
}

/// Threads take vectors, or equal shares of the sources of a lone one. `deliver` gets all the spikes
/// of a vector, and the sources to look at.
pub fn share_sources<S: Element, A: Sum>(
    spikes: &[S],
    sources: usize,
    entries: usize,
    [sums, scratch]: [&mut [A]; 2],
    pool: &Pool,
    deliver: impl Fn(&[S], Range<usize>, &mut [A]) + Sync,
) {
    if spikes.len() > sources || scratch.is_empty() {
        let whole = |_, spikes: &[S], sums: &mut [A]| deliver(spikes, 0..sources, sums);
        return for_each_vector(spikes, sources, entries, sums, pool, whole);
    }
    let active = count_active(spikes) * entries.div_ceil(sources);
    let parts = count_parts(active, sums.len(), scratch.len());
    sum_in_parts(parts, sums, scratch, pool, |part, copy| {
        deliver(spikes, sources * part / parts..sources * (part + 1) / parts, copy);
    });
}
