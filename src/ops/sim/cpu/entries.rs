//! The entries of a projection on the CPU.

use std::ops::Range;

use crate::dtype::DType;
use crate::error::Result;
use crate::ops::sim::arguments;
use crate::simd::{for_each_bit, mask_where};
use crate::xla::Host;

/// One for all entries, or one for each.
#[derive(Clone, Copy)]
pub enum Delays<'a> {
    Narrow(&'a [u8]),
    Wide(&'a [u16]),
}

impl Delays<'_> {
    /// That of all entries, if they have one.
    pub fn shared(self) -> Option<usize> {
        match self {
            Self::Narrow(&[delay]) => Some(delay.into()),
            Self::Wide(&[delay]) => Some(delay.into()),
            _ => None,
        }
    }
}

/// Grouped by the neuron at one end.
pub struct Entries<'a> {
    indptr: &'a [i32],
    pub others: &'a [i32],
    pub delays: Delays<'a>,
}

impl<'a> Entries<'a> {
    pub fn new(entries: &arguments::Entries<'a, Host>, trial: usize) -> Result<Self> {
        let delays = match entries.delays.buffer.dtype() {
            DType::U8 => Delays::Narrow(entries.delays.of(trial)?),
            _ => Delays::Wide(entries.delays.of(trial)?),
        };
        Ok(Self { indptr: entries.indptr.of(trial)?, others: entries.others.of(trial)?, delays })
    }

    /// Traced offsets are unchecked, so they are clamped.
    #[inline(always)]
    pub fn of(&self, group: usize) -> Range<usize> {
        let offset = |group: usize| (self.indptr[group].max(0) as usize).min(self.others.len());
        offset(group)..offset(group + 1).max(offset(group))
    }

    /// Calls `visit` with each of these entries whose other end is `wanted`, and that end's place
    /// among those. `all` is how many there are at that end.
    #[inline(always)]
    pub fn for_each_among(
        &self,
        entries: Range<usize>,
        wanted: &Range<usize>,
        all: usize,
        mut visit: impl FnMut(usize, usize),
    ) {
        let (others, count) = (&self.others[entries.clone()], wanted.len() as u32);
        let place = |other: i32| (other as u32).wrapping_sub(wanted.start as u32);
        if wanted.len() == all || others.len() < 4 {
            for (entry, &other) in entries.zip(others) {
                if place(other) < count {
                    visit(entry, place(other) as usize);
                }
            }
            return;
        }
        // A branch on each entry would be unpredictable.
        for (first, some) in entries.step_by(64).zip(others.chunks(64)) {
            for_each_bit(
                mask_where(some, |other| place(other) < count),
                #[inline(always)]
                |i| visit(first + i, place(some[i]) as usize),
            );
        }
    }
}
