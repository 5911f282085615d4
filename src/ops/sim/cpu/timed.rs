//! Timed inputs on the CPU.

use crate::ops::sim::plan::Timed;
use crate::program::{BLOCK, Block};
use crate::real::Real;

pub struct Recording<'a, T> {
    pub layout: Timed,
    pub start: u64,
    pub values: &'a [T],
}

/// The recordings' neurons must be apart and in order.
#[inline(always)]
pub fn sample<T: Real>(recordings: &[Recording<T>], step: u64, first: usize, out: &mut Block<T>) {
    out.fill(T::zero());
    let passed = recordings.partition_point(|each| each.layout.first + each.layout.count <= first);
    for each in recordings[passed..].iter().take_while(|each| each.layout.first < first + BLOCK) {
        let Timed { first: offset, count, is_shared, hold } = each.layout;
        let since = usize::try_from(step.wrapping_sub(each.start) as i64).ok();
        let mut rows = each.values.chunks_exact(each.layout.width());
        let (low, high) = (first.max(offset), (first + BLOCK).min(offset + count));
        if let Some(row) = since.and_then(|since| rows.nth(since / hold as usize))
            && low < high
        {
            let out = &mut out[low - first..high - first];
            match is_shared {
                true => out.fill(row[0]),
                false => out.copy_from_slice(&row[low - offset..high - offset]),
            }
        }
    }
}
