//! Inputs over time on the CPU.

use std::ops::Range;

use crate::ops::sim::population::Timed;
use crate::real::Real;

pub struct Recording<'a, T> {
    pub layout: Timed,
    pub start: u64,
    pub values: &'a [T],
    /// Of all selections.
    pub columns: &'a [i32],
}

/// The recordings' neurons must be apart and in order.
#[inline(always)]
pub fn sample<T: Real>(recordings: &[Recording<T>], step: u64, first: usize, out: &mut [T]) {
    out.fill(T::zero());
    let end = first + out.len();
    let range = |each: &Recording<T>| each.layout.targets.group.neurons();
    let passed = recordings.partition_point(|each| range(each).end <= first);
    for each in recordings[passed..].iter().take_while(|each| range(each).start < end) {
        let Timed { targets, is_shared, hold } = each.layout;
        let since = usize::try_from(step.wrapping_sub(each.start) as i64).ok();
        let mut rows = each.values.chunks_exact(each.layout.width());
        let own = targets.group.within(&(first..end));
        if let Some(row) = since.and_then(|since| rows.nth(since / hold as usize))
            && !own.is_empty()
        {
            let out = &mut out[own.start - first..own.end - first];
            match (targets.columns, is_shared) {
                (None, true) => out.fill(row[0]),
                (None, false) => {
                    out.copy_from_slice(&row[own.start - targets.group.first..][..own.len()])
                }
                _ => own.zip(out).for_each(|(neuron, out)| {
                    if let Some(column) = targets.column(neuron, each.columns) {
                        *out = row[column.min(row.len() - 1)];
                    }
                }),
            }
        }
    }
}

/// Spikes in the order of their steps.
#[derive(Clone, Copy, Default)]
pub struct Schedule<'a> {
    pub steps: &'a [i32],
    pub ids: &'a [i32],
}

impl Schedule<'_> {
    /// Adds 1 for each spike of a step to the sums of some neurons.
    pub fn add<T: Real>(&self, step: u64, neurons: &Range<usize>, sums: &mut [T]) {
        let Ok(step) = i32::try_from(step) else { return };
        let first = self.steps.partition_point(|&own| own < step);
        for k in (first..self.steps.len()).take_while(|&k| self.steps[k] == step) {
            if let Some(sum) = sums.get_mut((self.ids[k] as usize).wrapping_sub(neurons.start)) {
                *sum = *sum + T::one();
            }
        }
    }
}
