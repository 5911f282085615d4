//! Compiles each run of plain arithmetic of one width in a schedule to one loop of machine code,
//! which keeps its values in vectors. It gives the same bits as the passes do.

use std::{iter, mem, ops::Range};

use memmap2::{Mmap, MmapMut};

use super::schedule::{ALL_SET, Pass, Place, Schedule, Work, ZERO};
use super::x86::{Arithmetic, Assembler, Comparison, MASK_VECTOR, MASKS, Operand, Vectors};
use crate::dtype::DType;
use crate::program::ir::Value;

/// For an operand, and for a result, that has no vector of its own.
const SPARE: [u8; 2] = [MASK_VECTOR - 2, MASK_VECTOR - 1];

pub struct Loops {
    code: Mmap,
    /// For each pass that starts a loop: where its code starts, and the first pass after it.
    starts: Vec<Option<(usize, usize)>>,
}

impl Loops {
    /// There are none where the system forbids making code.
    pub fn new(schedule: &Schedule, register_bytes: usize, vectors: Vectors) -> Option<Self> {
        let mut assembler = Assembler { bytes: vec![], vectors, is_double: false, mask: 0 };
        let (mut starts, mut first) = (vec![None; schedule.passes.len()], 0);
        let width = |pass: &Pass| {
            Some(schedule.widths[pass.result]).filter(|&width| width >= 4 && plain(pass).is_some())
        };
        for run in schedule.passes.chunk_by(|a, b| width(a) == width(b)) {
            let passes = first..first + run.len();
            if let Some(width) = width(&run[0]) {
                starts[first] = Some((assembler.bytes.len(), passes.end));
                assembler.is_double = width == 8;
                assembler.function(|assembler| {
                    let (held, masks) = Default::default();
                    Body { schedule, assembler, register_bytes, held, masks }.emit(passes);
                });
            }
            first += run.len();
        }
        let mut memory = MmapMut::map_anon(assembler.bytes.len()).ok()?;
        memory.copy_from_slice(&assembler.bytes);
        Some(Self { code: memory.make_exec().ok()?, starts })
    }

    /// If a loop starts at this pass, runs it on at least `bytes` of each place, and returns the
    /// first pass after it.
    ///
    /// # Safety
    /// The pointers must be to the schedule's arrays and registers, with no other use of those that
    /// it writes. The processor must have the vectors, and `bytes` must be within a block.
    #[inline(always)]
    pub unsafe fn run(
        &self,
        pass: usize,
        arrays: *const *mut u8,
        registers: *mut u8,
        bytes: usize,
    ) -> Option<usize> {
        #[cfg(target_arch = "x86_64")]
        type Function = unsafe extern "sysv64" fn(*const *mut u8, *mut u8, usize);
        #[cfg(not(target_arch = "x86_64"))]
        type Function = unsafe extern "C" fn(*const *mut u8, *mut u8, usize);
        let (start, next) = self.starts[pass]?;
        // SAFETY: a function starts there, which takes these arguments, changes only registers that
        // its caller saves, and touches at most one block at each of the schedule's places.
        unsafe {
            mem::transmute::<*const u8, Function>(self.code[start..].as_ptr())(
                arrays, registers, bytes,
            )
        };
        Some(next)
    }
}

/// What a loop can do.
#[derive(Clone, Copy)]
enum Plain {
    Arithmetic(Arithmetic),
    Comparison(Comparison),
    Select,
    Copy,
}

fn plain(pass: &Pass) -> Option<Plain> {
    let operation = match pass.work {
        Work::Apply(operation) => operation,
        Work::Copy => return Some(Plain::Copy),
        _ => return None,
    };
    Some(match operation.name {
        "select" => Plain::Select,
        "and" => Plain::Arithmetic(Arithmetic::And),
        "or" => Plain::Arithmetic(Arithmetic::Or),
        "xor" => Plain::Arithmetic(Arithmetic::Xor),
        _ if !DType::REALS.contains(&operation.operands[0]) => return None,
        "add" => Plain::Arithmetic(Arithmetic::Add),
        "sub" => Plain::Arithmetic(Arithmetic::Sub),
        "mul" => Plain::Arithmetic(Arithmetic::Mul),
        "div" => Plain::Arithmetic(Arithmetic::Div),
        "min" => Plain::Arithmetic(Arithmetic::Min),
        "max" => Plain::Arithmetic(Arithmetic::Max),
        "lt" => Plain::Comparison(Comparison::Less),
        "le" => Plain::Comparison(Comparison::AtMost),
        "eq" => Plain::Comparison(Comparison::Equal),
        "ne" => Plain::Comparison(Comparison::Unequal),
        _ => return None,
    })
}

struct Body<'a> {
    schedule: &'a Schedule,
    assembler: &'a mut Assembler,
    register_bytes: usize,
    /// What each vector holds. Other values are in their places.
    held: [Option<Value>; SPARE[0] as usize],
    /// And what each mask register holds, with AVX-512.
    masks: [Option<Value>; MASKS],
}

impl Body<'_> {
    fn emit(mut self, passes: Range<usize>) {
        let Schedule { places, last_uses, .. } = self.schedule;
        for (number, pass) in iter::zip(passes.clone(), &self.schedule.passes[passes.clone()]) {
            for &value in &pass.operands {
                if let Operand::Array(k) = self.operand(value)
                    && let Some(vector) = self.claim(value)
                {
                    self.assembler.load(vector, Operand::Array(k));
                }
            }
            let place = self.at(places[pass.result]);
            if let Place::Array(_) = places[pass.result] {
                let vector = self.in_vector(pass.operands[0]);
                self.assembler.store(place, vector);
            } else {
                let own = self.claim(pass.result);
                self.compute(pass, own.unwrap_or(SPARE[1]));
                if own.is_none() || last_uses[pass.result] >= passes.end {
                    self.assembler.store(place, own.unwrap_or(SPARE[1]));
                }
            }
            for slot in self.held.iter_mut().chain(&mut self.masks) {
                slot.take_if(|value| last_uses[*value] <= number);
            }
        }
    }

    /// `to` holds none of the operands.
    fn compute(&mut self, pass: &Pass, to: u8) {
        let (plain, operands) = (plain(pass).expect("only plain passes are fused"), &pass.operands);
        if let Plain::Copy = plain {
            return self.assembler.load(to, self.operand(operands[0]));
        }
        let (a, b) = (self.in_vector(operands[0]), self.operand(operands[1]));
        match plain {
            Plain::Arithmetic(op) => {
                self.assembler.arithmetic(op, to, a, b);
                if let Arithmetic::Min | Arithmetic::Max = op {
                    self.claim_mask(None);
                    self.assembler.compare(
                        Comparison::Unordered,
                        MASK_VECTOR,
                        a,
                        Operand::Vector(a),
                    );
                    self.assembler.blend(to, MASK_VECTOR, to, Operand::Vector(a));
                }
            }
            Plain::Comparison(comparison) => {
                self.claim_mask(Some(pass.result));
                self.assembler.compare(comparison, to, a, b);
                self.assembler.keep_comparison(to, self.at(ALL_SET));
            }
            _ => {
                let is_usable = self.assembler.vectors == Vectors::Avx && a != SPARE[0];
                let mask = if is_usable { a } else { MASK_VECTOR };
                let known = self.masks.iter().position(|&held| held == Some(operands[0]));
                if let Some(known) = known {
                    self.assembler.mask = known;
                } else if !is_usable {
                    self.claim_mask(Some(operands[0]));
                    // As a float, a mask is zero or NaN.
                    self.assembler.compare(Comparison::Unequal, mask, a, self.at(ZERO));
                }
                let otherwise = self.in_vector(operands[2]);
                self.assembler.blend(to, mask, otherwise, b);
            }
        }
    }

    fn claim(&mut self, value: Value) -> Option<u8> {
        let vector = self.held.iter().position(Option::is_none)?;
        self.held[vector] = Some(value);
        Some(vector as u8)
    }

    fn claim_mask(&mut self, value: Option<Value>) {
        if self.assembler.vectors == Vectors::Avx512 {
            let free = self.masks.iter().position(Option::is_none);
            self.assembler.mask = free.unwrap_or((self.assembler.mask + 1) % MASKS);
            self.masks[self.assembler.mask] = value;
        }
    }

    fn at(&self, place: Place) -> Operand {
        match place {
            Place::Constant(k) => Operand::Fixed(k * self.register_bytes),
            Place::Register(k) => Operand::Moving(k * self.register_bytes),
            Place::Array(k) => Operand::Array(k),
        }
    }

    fn operand(&self, value: Value) -> Operand {
        let vector = self.held.iter().position(|&held| held == Some(value));
        vector.map_or(self.at(self.schedule.places[value]), |vector| Operand::Vector(vector as u8))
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
