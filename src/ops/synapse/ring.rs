//! A ring of future input, `[vectors, slots, targets]`, and the delays that choose its slots.

use std::iter;
use std::ops::Range;

use crate::cuda::{apply, twin};
use crate::dtype::{DType, with_type};
use crate::error::{Result, ensure};
use crate::xla::{Call, Device, DevicePointer, Host, Input, MAX_AXIS, Output};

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

#[apply(twin)]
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

/// What the attributes say of delays.
#[derive(Clone, Copy)]
pub struct Timing {
    /// Of those that are valid, which stay below the limit.
    pub least: u32,
    pub limit: u32,
    /// For delays in ms, whose products with it are rounded to steps. Otherwise 0.
    steps_per_ms: f32,
}

impl Timing {
    pub fn new<Memory>(call: &Call<Memory>, slots: usize) -> Result<Self> {
        let least = call.size("least", 0..=slots - 1)?;
        let limit = call.size("most", least..=slots - 1)? + 1;
        let steps_per_ms = f32::from_bits(call.size("steps_per_ms", 0..=MAX_AXIS)? as u32);
        Ok(Self { least: least as u32, limit: limit as u32, steps_per_ms })
    }
}

/// Integers of any type, read as unsigned, or f32 times in ms: one for each entry, or one for all.
#[derive(Clone, Copy)]
pub struct Delays<'a, Memory> {
    buffer: Input<'a, Memory>,
    pub timing: Timing,
}

impl<'a, Memory> Delays<'a, Memory> {
    pub fn new(buffer: Input<'a, Memory>, entries: usize, timing: Timing) -> Result<Self> {
        use DType::*;
        let is_in_ms = timing.steps_per_ms != 0.0;
        buffer.expect_dtype(if is_in_ms {
            &[F32]
        } else {
            &[I8, U8, I16, U16, I32, U32, I64, U64]
        })?;
        buffer.expect_either_len(1, entries)?;
        // A GPU reads a negative time as no steps.
        ensure!(!is_in_ms || timing.least > 0, "delays in ms must be at least a step");
        let negative_from = match buffer.dtype() {
            I8 => 1 << 7,
            I16 => 1 << 15,
            _ => 1 << 31,
        };
        Ok(Self { buffer, timing: Timing { limit: timing.limit.min(negative_from), ..timing } })
    }
}

#[apply(twin)]
pub struct DeviceDelays {
    data: DevicePointer,
    bytes: u32,
    least: u32,
    limit: u32,
    steps_per_ms: f32,
    shared: bool,
}

impl Delays<'_, Device> {
    pub fn on_device(&self) -> DeviceDelays {
        DeviceDelays {
            data: self.buffer.pointer(),
            bytes: self.buffer.dtype().size() as u32,
            least: self.timing.least,
            limit: self.timing.limit,
            steps_per_ms: self.timing.steps_per_ms,
            shared: self.buffer.len() == 1,
        }
    }
}

/// Fills a slice with the steps of some entries' delays. What does not fit becomes an invalid one.
pub type ReadDelays<'a> = Box<dyn Fn(Range<usize>, &mut [u32]) + Sync + 'a>;

impl<'a> Delays<'a, Host> {
    /// Boxed, so that kernels are not compiled again for each type of delay.
    pub fn reader(&self) -> Result<ReadDelays<'a>> {
        fn of<'a, T: Copy + Sync>(
            all: &'a [T],
            steps: impl Fn(T) -> u32 + Sync + 'a,
        ) -> ReadDelays<'a> {
            Box::new(move |entries, delays| match all {
                &[shared] => delays.fill(steps(shared)),
                _ => iter::zip(delays, &all[entries]).for_each(|(to, &from)| *to = steps(from)),
            })
        }
        fn widened(delay: impl TryInto<u32>) -> u32 {
            delay.try_into().unwrap_or(u32::MAX)
        }
        let (buffer, scale) = (self.buffer, self.timing.steps_per_ms);
        if scale != 0.0 {
            return Ok(of(buffer.slice()?, move |ms: f32| (ms * scale).round_ties_even() as u32));
        }
        with_type!(buffer.dtype(), T in [i8, u8, i16, u16, i32, u32, i64, u64] => Ok(of(buffer.slice::<T>()?, widened)))
    }
}
