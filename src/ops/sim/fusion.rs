//! Compiles each run of plain arithmetic in a schedule to one loop of machine code, which keeps its
//! values in vectors. It gives the same bits as the passes do.

use std::{iter, mem, ops::Range};

use memmap2::{Mmap, MmapMut};

use super::assembler::{Arithmetic, Assembler, Comparison, MASK_VECTOR, Operand, Vectors};
use super::program::{Binary, Instruction, Value};
use super::schedule::{Pass, Place, Schedule, Work};
use super::signals::Tile;

/// For an operand, and for a result, that has no vector of its own.
const SPARE: [u8; 2] = [MASK_VECTOR - 2, MASK_VECTOR - 1];

pub struct Loops {
    code: Mmap,
    /// For each pass that starts a loop: where its code starts, and the first pass after it.
    starts: Vec<Option<(usize, usize)>>,
}

impl Loops {
    /// There are none where the system forbids making code.
    pub fn new<T>(schedule: &Schedule, vectors: Vectors) -> Option<Self> {
        let mut assembler = Assembler { bytes: vec![], vectors, is_double: size_of::<T>() == 8 };
        let (mut starts, mut first) = (vec![None; schedule.passes.len()], 0);
        for run in schedule.passes.chunk_by(|a, b| is_plain(a) == is_plain(b)) {
            let (passes, tile_bytes) = (first..first + run.len(), size_of::<Tile<T>>());
            if is_plain(&run[0]) {
                starts[first] = Some((assembler.bytes.len(), passes.end));
                assembler.function(tile_bytes, |assembler| {
                    Body { schedule, assembler, tile_bytes, held: Default::default() }.emit(passes);
                });
            }
            first += run.len();
        }
        let mut memory = MmapMut::map_anon(assembler.bytes.len()).ok()?;
        memory.copy_from_slice(&assembler.bytes);
        Some(Self { code: memory.make_exec().ok()?, starts })
    }

    /// If a loop starts at this pass, runs it, and returns the first pass after it.
    ///
    /// # Safety
    /// The pointers must be to the schedule's arrays and registers, as tiles of the type that it was
    /// compiled for, with no other use of those that it writes. The processor must have the vectors.
    #[inline(always)]
    pub unsafe fn run<T>(
        &self,
        pass: usize,
        arrays: *const *mut T,
        registers: *mut T,
    ) -> Option<usize> {
        #[cfg(x86_features)]
        type Function<T> = unsafe extern "sysv64" fn(*const *mut T, *mut T);
        #[cfg(not(x86_features))]
        type Function<T> = unsafe extern "C" fn(*const *mut T, *mut T);
        let (start, next) = self.starts[pass]?;
        // SAFETY: a function starts there, which takes these arguments, changes only registers that
        // its caller saves, and touches one tile at each of the schedule's places.
        unsafe {
            mem::transmute::<*const u8, Function<T>>(self.code[start..].as_ptr())(arrays, registers)
        };
        Some(next)
    }
}

fn is_plain(pass: &Pass) -> bool {
    match pass.work {
        Work::Compute(Instruction::Binary(op, ..)) => op != Binary::Pow,
        Work::Compute(Instruction::Select(..)) | Work::Copy(_) => true,
        Work::Compute(_) => false,
    }
}

struct Body<'a> {
    schedule: &'a Schedule,
    assembler: &'a mut Assembler,
    tile_bytes: usize,
    /// What each vector holds. Other values are in their places.
    held: [Option<Value>; SPARE[0] as usize],
}

impl Body<'_> {
    fn emit(mut self, passes: Range<usize>) {
        let Schedule { places, last_uses, .. } = self.schedule;
        for (number, pass) in iter::zip(passes.clone(), &self.schedule.passes[passes.clone()]) {
            for value in pass.operands() {
                if let Operand::Array(k) = self.operand(value)
                    && let Some(vector) = self.claim(value)
                {
                    self.assembler.load(vector, Operand::Array(k));
                }
            }
            let place = self.place(pass.result);
            if let (Work::Copy(value), Place::Array(_)) = (pass.work, places[pass.result]) {
                let vector = self.in_vector(value);
                self.assembler.store(place, vector);
            } else {
                let own = self.claim(pass.result);
                self.compute(pass.work, own.unwrap_or(SPARE[1]));
                if own.is_none() || last_uses[pass.result] >= passes.end {
                    self.assembler.store(place, own.unwrap_or(SPARE[1]));
                }
            }
            for slot in &mut self.held {
                slot.take_if(|value| last_uses[*value] <= number);
            }
        }
    }

    /// `to` holds none of the operands.
    fn compute(&mut self, work: Work, to: u8) {
        match work {
            Work::Copy(value) => self.assembler.load(to, self.operand(value)),
            Work::Compute(Instruction::Binary(op, a, b)) => {
                let (a, b) = (self.in_vector(a), self.operand(b));
                self.binary(op, to, a, b);
            }
            Work::Compute(Instruction::Select(flag, a, b)) => {
                let flag = self.in_vector(flag);
                self.assembler.compare(Comparison::Unequal, flag, self.place(self.schedule.zero));
                let b = self.in_vector(b);
                self.assembler.blend(to, b, self.operand(a));
            }
            Work::Compute(_) => unreachable!("only plain passes are fused"),
        }
    }

    fn binary(&mut self, op: Binary, to: u8, a: u8, b: Operand) {
        let one = self.place(self.schedule.one);
        match op {
            Binary::Add => self.assembler.arithmetic(Arithmetic::Add, to, a, b),
            Binary::Sub => self.assembler.arithmetic(Arithmetic::Sub, to, a, b),
            Binary::Mul => self.assembler.arithmetic(Arithmetic::Mul, to, a, b),
            Binary::Div => self.assembler.arithmetic(Arithmetic::Div, to, a, b),
            Binary::Min | Binary::Max => {
                let op = if op == Binary::Min { Arithmetic::Min } else { Arithmetic::Max };
                self.assembler.arithmetic(op, to, a, b);
                self.assembler.compare(Comparison::Unordered, a, Operand::Vector(a));
                self.assembler.blend(to, to, Operand::Vector(a));
            }
            Binary::Lt | Binary::Le | Binary::Eq => {
                let comparison = match op {
                    Binary::Lt => Comparison::Less,
                    Binary::Le => Comparison::AtMost,
                    _ => Comparison::Equal,
                };
                self.assembler.compare(comparison, a, b);
                self.assembler.load_where(to, one);
            }
            Binary::Pow => unreachable!("only plain passes are fused"),
        }
    }

    fn claim(&mut self, value: Value) -> Option<u8> {
        let vector = self.held.iter().position(Option::is_none)?;
        self.held[vector] = Some(value);
        Some(vector as u8)
    }

    fn place(&self, value: Value) -> Operand {
        match self.schedule.places[value] {
            Place::Constant(k) => Operand::Fixed(k * self.tile_bytes),
            Place::Register(k) => Operand::Moving(k * self.tile_bytes),
            Place::Array(k) => Operand::Array(k),
        }
    }

    fn operand(&self, value: Value) -> Operand {
        let vector = self.held.iter().position(|&held| held == Some(value));
        vector.map_or(self.place(value), |vector| Operand::Vector(vector as u8))
    }

    fn in_vector(&mut self, value: Value) -> u8 {
        match self.operand(value) {
            Operand::Vector(vector) => vector,
            place => {
                self.assembler.load(SPARE[0], place);
                SPARE[0]
            }
        }
    }
}
