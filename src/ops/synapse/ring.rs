//! A ring of future input, `[vectors, slots, targets]`, and the delays that choose its slots.

use std::iter;
use std::ops::Range;

use crate::dtype::{DType, with_type};
use crate::error::{Result, ensure};
use crate::xla::{Device, DevicePointer, Host, Input, MAX_AXIS, Output};

#[derive(Clone, Copy)]
pub struct Ring<'a, Memory> {
    /// One for each vector, or one for all.
    steps: Input<'a, Memory>,
    pub vectors: usize,
    pub slots: usize,
    pub targets: usize,
}

impl<'a, Memory> Ring<'a, Memory> {
    pub fn new(sums: &Output<Memory>, steps: Input<'a, Memory>, slots: usize) -> Result<Self> {
        let (rows, targets) = sums.vectors()?;
        ensure!(sums.len() > 0 && rows.is_multiple_of(slots), "the ring must have {slots} slots");
        let (vectors, size) = (rows / slots, slots * targets);
        ensure!(vectors.max(size) <= MAX_AXIS, "the ring is too large: {vectors} of {size}");
        steps.expect_dtype(&[DType::I32, DType::I64])?;
        steps.expect_either_len(1, vectors)?;
        Ok(Self { steps, vectors, slots, targets })
    }
}

impl Ring<'_, Host> {
    /// Gives the slot of each vector's step, which may be negative.
    pub fn clock(&self) -> Result<impl Fn(usize) -> usize + Sync> {
        let (narrow, wide): (&[i32], &[i64]) = match self.steps.dtype() {
            DType::I64 => (&[], self.steps.slice()?),
            _ => (self.steps.slice()?, &[]),
        };
        let (last, slots) = (self.steps.len() - 1, self.slots as i64);
        Ok(move |vector: usize| {
            let i = vector.min(last);
            let step = narrow.get(i).map_or_else(|| wide[i], |&step| step.into());
            step.rem_euclid(slots) as usize
        })
    }
}

/// `Ring` in `kernels/synapse/ring.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DeviceRing {
    sums: DevicePointer,
    steps: DevicePointer,
    slots: u32,
    targets: u32,
    wide_steps: bool,
    shared_step: bool,
}

impl Ring<'_, Device> {
    pub fn on_device(&self, sums: &Output<Device>) -> DeviceRing {
        DeviceRing {
            sums: sums.pointer(),
            steps: self.steps.pointer(),
            slots: self.slots as u32,
            targets: self.targets as u32,
            wide_steps: self.steps.dtype() == DType::I64,
            shared_step: self.steps.len() == 1,
        }
    }
}

/// Integers of any type, read as unsigned: one for each entry, or one for all.
#[derive(Clone, Copy)]
pub struct Delays<'a, Memory> {
    buffer: Input<'a, Memory>,
    /// From which a delay is negative or beyond the ring.
    limit: u32,
}

impl<'a, Memory> Delays<'a, Memory> {
    pub fn new(buffer: Input<'a, Memory>, entries: usize, slots: usize) -> Result<Self> {
        use DType::*;
        buffer.expect_dtype(&[I8, U8, I16, U16, I32, U32, I64, U64])?;
        buffer.expect_either_len(1, entries)?;
        let negative_from = match buffer.dtype() {
            I8 => 1 << 7,
            I16 => 1 << 15,
            _ => 1 << 31,
        };
        Ok(Self { buffer, limit: slots.min(negative_from) as u32 })
    }
}

/// `Delays` in the same header.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DeviceDelays {
    data: DevicePointer,
    bytes: u32,
    limit: u32,
    shared: bool,
}

impl Delays<'_, Device> {
    pub fn on_device(&self) -> DeviceDelays {
        DeviceDelays {
            data: self.buffer.pointer(),
            bytes: self.buffer.dtype().size() as u32,
            limit: self.limit,
            shared: self.buffer.len() == 1,
        }
    }
}

/// Fills a slice with the delays of some entries. One that does not fit becomes `u32::MAX`.
pub type ReadDelays<'a> = Box<dyn Fn(Range<usize>, &mut [u32]) + Sync + 'a>;

impl<'a> Delays<'a, Host> {
    /// Boxed, so that kernels are not compiled again for each type of delay.
    pub fn reader(&self) -> Result<ReadDelays<'a>> {
        fn of<T: Copy + Sync + TryInto<u32>>(all: &[T]) -> ReadDelays<'_> {
            let widened = |delay: T| delay.try_into().unwrap_or(u32::MAX);
            Box::new(move |entries, delays| match all {
                &[shared] => delays.fill(widened(shared)),
                _ => iter::zip(delays, &all[entries]).for_each(|(to, &from)| *to = widened(from)),
            })
        }
        let buffer = self.buffer;
        with_type!(buffer.dtype(), T in [i8, u8, i16, u16, i32, u32, i64, u64] => buffer.slice::<T>().map(of))
    }
}
