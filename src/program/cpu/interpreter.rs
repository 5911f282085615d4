//! Runs a schedule. Each pass is a vectorised loop, unless it is part of a fused one.

use std::{array, iter, slice};

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::fusion::Loops;
use super::random::{self, Counter};
use super::schedule::{Constant, Pass, Place, Schedule, Work};
use super::x86::Vectors;
use crate::error::{Result, ensure};
use crate::program::block::{BLOCK, STRIDE};
use crate::program::ir::{Program, Value};
use crate::simd::vectorized_widely;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

#[repr(transparent)]
struct Address(*mut u8);

// SAFETY: an address is followed only in the call that set it.
unsafe impl Send for Address {}

/// What all threads that run a program share.
pub struct Compiled {
    schedule: Schedule,
    register_bytes: usize,
    loops: Option<Loops>,
}

impl Compiled {
    /// With no vectors, or ones that the processor lacks, it fuses nothing.
    pub fn new(program: &Program, vectors: Option<Vectors>) -> Result<Self> {
        program.check()?;
        let schedule = Schedule::new(program);
        let is_lacking = |pass: &Pass| matches!(pass.work, Work::Apply(x) if x.cpu.is_none());
        ensure!(!schedule.passes.iter().any(is_lacking), "the program is not for a CPU");
        let register_bytes = BLOCK * schedule.widest();
        let vectors = vectors.filter(|vectors| vectors.is_available());
        let loops = vectors.and_then(|vectors| Loops::new(&schedule, register_bytes, vectors));
        Ok(Self { schedule, register_bytes, loops })
    }
}

pub struct Interpreter<'a> {
    compiled: &'a Compiled,
    registers: Vec<Line>,
    /// The current block of each array.
    arrays: Vec<Address>,
}

impl<'a> Interpreter<'a> {
    /// `scalar` gives the bytes of each.
    pub fn new<'b>(compiled: &'a Compiled, scalar: impl Fn(usize) -> &'b [u8]) -> Self {
        let Compiled { schedule, register_bytes, .. } = compiled;
        let mut registers = vec![Line::zeroed(); schedule.registers * register_bytes / 64];
        let each = registers.chunks_exact_mut(register_bytes / 64);
        for (register, &(constant, width)) in iter::zip(each, &schedule.constants) {
            register.fill(Line(match constant {
                Constant::Scalar(k) => array::from_fn(|i| scalar(k)[i % width]),
                Constant::Bits(bits) => array::from_fn(|i| bits.to_le_bytes()[i % width]),
            }));
        }
        Self { compiled, registers, arrays: Vec::new() }
    }

    /// One step of the `wanted` elements. Arrays have whole blocks, the rest of which may get any
    /// values. `written` are the state and then the outputs.
    #[inline]
    pub fn run<'b>(
        &mut self,
        written: impl Iterator<Item = &'b mut [u8]>,
        inputs: impl Iterator<Item = &'b [u8]>,
        counter: Counter,
        wanted: usize,
    ) {
        self.run_between(written, inputs, counter, wanted, |_| ());
    }

    /// The same, which calls `before` with the first element of each block.
    #[inline(always)]
    pub fn run_between<'b>(
        &mut self,
        written: impl Iterator<Item = &'b mut [u8]>,
        inputs: impl Iterator<Item = &'b [u8]>,
        counter: Counter,
        wanted: usize,
        before: impl Fn(usize),
    ) {
        let (schedule, padded) = (&self.compiled.schedule, wanted.next_multiple_of(BLOCK));
        self.arrays.clear();
        let mut add = |start: *mut u8, bytes: usize| {
            assert_eq!(bytes, padded * schedule.widths[self.arrays.len()]);
            self.arrays.push(Address(start));
        };
        let mut count = 0;
        for array in written {
            add(array.as_mut_ptr(), array.len());
            count += 1;
        }
        for array in inputs {
            add(array.as_ptr().cast_mut(), array.len());
        }
        assert_eq!((count, self.arrays.len()), (schedule.written, schedule.arrays));
        for first in (0..wanted).step_by(BLOCK) {
            before(first);
            if first > 0 {
                for (Address(block), width) in iter::zip(&mut self.arrays, &schedule.widths) {
                    *block = block.wrapping_add(BLOCK * width);
                }
            }
            let counter = Counter { first: counter.first + first, ..counter };
            // SAFETY: those are whole blocks of the schedule's arrays, all borrowed for this call.
            unsafe { self.run_passes(counter, (wanted - first).min(BLOCK)) }
        }
    }

    /// # Safety
    /// `arrays` must be the schedule's, with no other use of those that it writes, and `wanted`
    /// at most a block.
    #[inline]
    unsafe fn run_passes(&mut self, counter: Counter, wanted: usize) {
        let Compiled { schedule, register_bytes, loops } = self.compiled;
        let (registers, mut next) = (cast_slice_mut::<_, u8>(&mut self.registers).as_mut_ptr(), 0);
        let address = |value: Value| match schedule.places[value] {
            Place::Constant(k) | Place::Register(k) => registers.wrapping_add(k * register_bytes),
            Place::Array(k) => self.arrays[k].0,
        };
        while let Some(&Pass { work, ref operands, result }) = schedule.passes.get(next) {
            let (arrays, length) = (self.arrays.as_ptr().cast(), wanted * schedule.widths[result]);
            if let Some(loops) = loops
                // SAFETY: the loops were made for these arrays and registers, and this processor.
                && let Some(after) = unsafe { loops.run(next, arrays, registers, length) }
            {
                next = after;
                continue;
            }
            let is_whole = matches!(work, Work::Random(_) | Work::Poisson);
            let count = if is_whole { BLOCK } else { wanted.next_multiple_of(STRIDE) };
            let bytes = |value: Value| count * schedule.widths[value];
            // SAFETY: each place has a block of its value's width. A pass's result has a place
            // apart from its operands, and is no input.
            let (out, read) = unsafe {
                let read = |&value: &Value| slice::from_raw_parts(address(value), bytes(value));
                (slice::from_raw_parts_mut(address(result), bytes(result)), read)
            };
            let operands = array::from_fn(|k| operands.get(k).map_or(&[][..], read));
            match work {
                Work::Apply(operation) => operation.cpu.expect("`new` has checked")(operands, out),
                Work::Copy => out.copy_from_slice(operands[0]),
                _ => vectorized_widely(
                    #[inline(always)]
                    || match (work, schedule.widths[result]) {
                        (Work::Random(stream), _) => random::draw_words(counter, stream, out),
                        (_, 4) => random::poisson::<f32>(operands, out),
                        _ => random::poisson::<f64>(operands, out),
                    },
                ),
            }
            next += 1;
        }
    }
}
