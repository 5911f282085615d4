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
                // A rehearsal shows which vectors are left over for constants.
                let mut scratch = Assembler { bytes: vec![], ..assembler };
                let claimed =
                    Body::new(schedule, &mut scratch, register_bytes).emit(passes.clone());
                let mut body = Body::new(schedule, &mut assembler, register_bytes);
                body.hold_constants(run, claimed);
                let start = body.assembler.start_loop();
                body.emit(passes);
                assembler.end_loop(start);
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
    /// The places that a vector stands for throughout.
    constants: Vec<(Operand, u8)>,
    /// What each mask register holds, with AVX-512.
    masks: [Option<Value>; MASKS],
    /// Whether that is not yet in its vector, which few comparisons ever need.
    is_unkept: [bool; MASKS],
    /// The first vector that has never been claimed.
    unclaimed: usize,
}

impl<'a> Body<'a> {
    fn new(schedule: &'a Schedule, assembler: &'a mut Assembler, register_bytes: usize) -> Self {
        let (held, constants, masks, is_unkept) = Default::default();
        Self {
            schedule,
            assembler,
            register_bytes,
            held,
            constants,
            masks,
            is_unkept,
            unclaimed: 0,
        }
    }

    /// Loads some into the vectors from this one on, which `emit` must not claim.
    fn hold_constants(&mut self, passes: &[Pass], first: usize) {
        let vectors = self.assembler.vectors;
        let mut free = (first as u8..SPARE[0]).flat_map(|vector| vectors.halves(vector));
        for &value in passes.iter().flat_map(|pass| &pass.operands) {
            if let place @ Operand::Fixed(_) = self.operand(value)
                && let Some(vector) = free.next()
            {
                self.assembler.load(vector, place);
                self.constants.push((place, vector));
            }
        }
    }

    /// Returns the first vector that it has not claimed.
    fn emit(mut self, passes: Range<usize>) -> usize {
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
                self.keep(pass.operands[0]);
                let vector = self.in_vector(pass.operands[0]);
                self.assembler.store(place, vector);
            } else {
                let own = self.claim(pass.result);
                self.compute(pass, own.unwrap_or(SPARE[1]));
                if own.is_none() || last_uses[pass.result] >= passes.end {
                    self.keep(pass.result);
                    self.assembler.store(place, own.unwrap_or(SPARE[1]));
                }
            }
            for slot in self.held.iter_mut().chain(&mut self.masks) {
                slot.take_if(|value| last_uses[*value] <= number);
            }
        }
        self.unclaimed
    }

    /// `to` holds none of the operands.
    fn compute(&mut self, pass: &Pass, to: u8) {
        let (plain, operands) = (plain(pass).expect("only plain passes are fused"), &pass.operands);
        if let Plain::Arithmetic(op @ (Arithmetic::And | Arithmetic::Or | Arithmetic::Xor)) = plain
            && let (Some(a), Some(b)) = (self.mask_of(operands[0]), self.mask_of(operands[1]))
        {
            self.claim_mask(Some(pass.result), true);
            return self.assembler.combine_masks(op, a, b);
        }
        let condition = matches!(plain, Plain::Select) && self.mask_of(operands[0]).is_some();
        operands[condition.into()..].iter().for_each(|&value| self.keep(value));
        if let Plain::Copy = plain {
            return self.assembler.load(to, self.operand(operands[0]));
        }
        let (a, b) = (self.in_vector(operands[0]), self.operand(operands[1]));
        match plain {
            Plain::Arithmetic(op) => {
                self.assembler.arithmetic(op, to, a, b);
                if let Arithmetic::Min | Arithmetic::Max = op {
                    self.claim_mask(None, false);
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
                self.claim_mask(Some(pass.result), true);
                self.assembler.compare(comparison, to, a, b);
            }
            _ => {
                let is_usable = self.assembler.vectors == Vectors::Avx && a != SPARE[0];
                let mask = if is_usable { a } else { MASK_VECTOR };
                if let Some(known) = self.mask_of(operands[0]) {
                    self.assembler.mask = known;
                } else if !is_usable {
                    self.claim_mask(Some(operands[0]), false);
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
        self.unclaimed = self.unclaimed.max(vector + 1);
        Some(vector as u8)
    }

    fn claim_mask(&mut self, value: Option<Value>, is_unkept: bool) {
        if self.assembler.vectors == Vectors::Avx512 {
            let free = self.masks.iter().position(Option::is_none);
            let mask = free.unwrap_or((self.assembler.mask + 1) % MASKS);
            self.masks[mask].into_iter().for_each(|evicted| self.keep(evicted));
            (self.assembler.mask, self.masks[mask], self.is_unkept[mask]) =
                (mask, value, is_unkept);
        }
    }

    fn mask_of(&self, value: Value) -> Option<usize> {
        self.masks.iter().position(|&held| held == Some(value))
    }

    /// Puts a value in its vector, if only a mask register has it. A result may have the spare one.
    fn keep(&mut self, value: Value) {
        if let Some(mask) = self.mask_of(value)
            && mem::take(&mut self.is_unkept[mask])
        {
            let to = if let Operand::Vector(own) = self.operand(value) { own } else { SPARE[1] };
            self.assembler.keep_mask(mask, to, self.at(ALL_SET));
        }
    }

    fn at(&self, place: Place) -> Operand {
        match place {
            Place::Constant(k) => {
                let place = Operand::Fixed(k * self.register_bytes);
                let held = self.constants.iter().find(|&&(own, _)| own == place);
                held.map_or(place, |&(_, vector)| Operand::Vector(vector))
            }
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
