//! The entries of a projection on the CPU.

use std::ops::Range;

use crate::dtype::DType;
use crate::error::Result;
use crate::ops::sim::arguments;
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
}
