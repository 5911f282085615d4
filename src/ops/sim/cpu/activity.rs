//! What a population shows the others.

use std::iter;
use std::ops::Range;
use std::sync::atomic::AtomicU64;

use crate::ops::sim::population::Population;
use crate::program::BLOCK;
use crate::real::Real;
use crate::simd::for_each_bit;
use crate::xla::Relaxed;

pub struct Channel<'a, T: Real> {
    pub cells: &'a [T::Cell],
    padded: usize,
    mask: usize,
    pub is_read_at_spikes: bool,
}

impl<'a, T: Real> Channel<'a, T> {
    #[inline(always)]
    pub fn slot(&self, step: u64) -> &'a [T::Cell] {
        &self.cells[(step as usize & self.mask) * self.padded..][..self.padded]
    }

    /// # Safety
    /// No other thread may use these neurons in this step's slot during the call.
    #[inline(always)]
    pub unsafe fn write(&self, step: u64, first: usize, values: &[T]) {
        const { assert!(size_of::<T>() == size_of::<T::Cell>()) };
        let cells = &self.slot(step)[first..][..values.len()];
        // SAFETY: cells are atomics, which a shared reference may write, of the values' size. The
        // caller has them to itself. Storing each atomically would not vectorise.
        unsafe {
            cells
                .as_ptr()
                .cast::<T>()
                .cast_mut()
                .copy_from_nonoverlapping(values.as_ptr(), values.len())
        }
    }
}

pub struct Activity<'a, T: Real> {
    /// For the steps of two windows or more, which are a power of two.
    spikes: Vec<Vec<AtomicU64>>,
    pub channels: Vec<Channel<'a, T>>,
    pub sizes: Option<usize>,
}

impl<'a, T: Real> Activity<'a, T> {
    pub fn new(population: &Population, shown: &'a [T::Cell], window: usize) -> Self {
        let padded = population.padded();
        let channel = |(k, &slots): (usize, &usize)| {
            let cells = &shown[population.channel_start(k)..][..slots * padded];
            Channel {
                cells,
                padded,
                mask: slots - 1,
                is_read_at_spikes: population.at_spikes.contains(&k),
            }
        };
        Self {
            spikes: (0..(2 * window).next_power_of_two())
                .map(|_| (0..padded / 64).map(|_| AtomicU64::new(0)).collect())
                .collect(),
            channels: population.shown.iter().enumerate().map(channel).collect(),
            sizes: population.sizes,
        }
    }

    #[inline(always)]
    pub fn spikes(&self, step: u64) -> &[AtomicU64] {
        &self.spikes[step as usize & (self.spikes.len() - 1)]
    }

    #[inline(always)]
    pub fn for_each_spike(&self, step: u64, neurons: Range<usize>, mut visit: impl FnMut(usize)) {
        const AT_ONCE: usize = BLOCK / 64;
        let blocks = &self.spikes(step).as_chunks::<AT_ONCE>().0[..neurons.end.div_ceil(BLOCK)];
        for (block, words) in blocks.iter().enumerate().skip(neurons.start / BLOCK) {
            if words.iter().fold(0, |any, word| any | u64::load(word)) == 0 {
                continue;
            }
            for (first, bits) in iter::zip((block * BLOCK..).step_by(64), words) {
                for_each_bit(
                    u64::load(bits),
                    #[inline(always)]
                    |bit| {
                        if neurons.contains(&(first + bit)) {
                            visit(first + bit);
                        }
                    },
                );
            }
        }
    }
}
