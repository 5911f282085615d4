//! Lowers a program to passes over a block, and gives each value a place in memory.

use std::iter;

use crate::dtype::DType::{self, Bool, I32, I64};
use crate::program::ir::{Instruction, Program, Source, Value};
use crate::program::operations::Operation;

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// A register that holds one number throughout, and is never written.
    Constant(usize),
    Register(usize),
    /// One of the state, the outputs and the inputs, in that order.
    Array(usize),
}

#[derive(Clone, Copy)]
pub enum Constant {
    Scalar(usize),
    Bits(u64),
}

#[derive(Clone, Copy)]
pub enum Work {
    Apply(&'static Operation),
    Copy,
    Random(u32),
    Poisson,
}

/// Its result has another place than any operand. Only copies write to arrays, and none to an
/// input.
pub struct Pass {
    pub work: Work,
    pub operands: Vec<Value>,
    pub result: Value,
}

/// It numbers values in its own way, starting with the arrays.
#[derive(Default)]
pub struct Schedule {
    pub passes: Vec<Pass>,
    /// For each value, the bytes of an element. A bool is a mask of 4 or 8.
    pub widths: Vec<usize>,
    pub places: Vec<Place>,
    /// The last pass that reads each value.
    pub last_uses: Vec<usize>,
    /// What the first registers hold, with its width.
    pub constants: Vec<(Constant, usize)>,
    pub registers: usize,
    /// How many arrays are written, and how many there are.
    pub written: usize,
    pub arrays: usize,
}

/// The constants that any schedule starts with.
pub const ZERO: Place = Place::Constant(0);
pub const ALL_SET: Place = Place::Constant(1);

/// Until `allocate` has run.
const SOME_REGISTER: Place = Place::Register(usize::MAX);

impl Schedule {
    pub fn new(program: &Program) -> Self {
        let (state, results) = (program.updates.len(), program.results());
        let types = results.map(|value| program.dtype(value)).chain(program.inputs.clone());
        let widths: Vec<_> = types.map(DType::size).collect();
        let (written, arrays) = (state + program.outputs.len(), widths.len());
        let places = (0..arrays).map(Place::Array).collect();
        let constants = vec![(Constant::Bits(0), 4), (Constant::Bits(!0), 4)];
        let mut schedule = Self { widths, places, constants, written, arrays, ..Self::default() };

        let mut lowered: Vec<Value> = Vec::new();
        for (dtype, instruction) in &program.instructions {
            let value = schedule.lower(program, *dtype, instruction, &lowered);
            lowered.push(value);
        }
        // A state that moves to another is set aside before any is overwritten.
        let mut stores = Vec::new();
        for (array, value) in program.results().map(|x| lowered[x]).enumerate() {
            let (is_overwritten, width) = (value < state, schedule.widths[value]);
            if value != array {
                let kept = is_overwritten.then(|| schedule.pass(Work::Copy, vec![value], width));
                let operands = vec![kept.unwrap_or(value)];
                stores.push(Pass { work: Work::Copy, operands, result: array });
            }
        }
        schedule.passes.extend(stores);
        schedule.allocate();
        schedule
    }

    fn lower(
        &mut self,
        program: &Program,
        dtype: DType,
        instruction: &Instruction,
        lowered: &[Value],
    ) -> Value {
        let width = dtype.size();
        match instruction {
            Instruction::Read(Source::State(k)) => *k,
            Instruction::Read(Source::Input(k)) => self.written + k,
            Instruction::Read(Source::Scalar(k)) => self.constant(Constant::Scalar(*k), width),
            Instruction::Read(Source::Random(stream)) => {
                self.pass(Work::Random(*stream), vec![], 4)
            }
            Instruction::Constant(bits) if dtype == Bool => {
                self.value(if *bits == 0 { ZERO } else { ALL_SET }, 4)
            }
            Instruction::Constant(bits) => self.constant(Constant::Bits(*bits), width),
            Instruction::Bitcast(operand) => lowered[*operand],
            Instruction::Poisson(operands) => {
                self.pass(Work::Poisson, operands.map(|x| lowered[x]).to_vec(), width)
            }
            Instruction::Apply(name, operands) => {
                let mut operation = program.operation(name, operands, dtype);
                let mut operands: Vec<_> = operands.iter().map(|&x| lowered[x]).collect();
                // Masks take the width of the numbers beside them.
                let of_masks = match operation.operands.iter().find(|&&dtype| dtype != Bool) {
                    Some(number) => number.size(),
                    None => self.widths[operands[0]].max(self.widths[operands[1]]),
                };
                for (operand, _) in
                    iter::zip(&mut operands, operation.operands).filter(|x| *x.1 == Bool)
                {
                    *operand = self.resized(*operand, of_masks);
                }
                if operation.operands == [Bool; 2] {
                    let mask = mask_type(of_masks);
                    operation =
                        Operation::find(name, &[mask; 2], mask).expect("integers have logic");
                }
                self.pass(
                    Work::Apply(operation),
                    operands,
                    if dtype == Bool { of_masks } else { width },
                )
            }
        }
    }

    fn resized(&mut self, mask: Value, width: usize) -> Value {
        match self.places[mask] {
            _ if self.widths[mask] == width => mask,
            place @ Place::Constant(_) => self.value(place, width),
            _ => {
                let (from, to) = (mask_type(self.widths[mask]), mask_type(width));
                let convert = Operation::find("convert", &[from], to).expect("integers convert");
                self.pass(Work::Apply(convert), vec![mask], width)
            }
        }
    }

    fn value(&mut self, place: Place, width: usize) -> Value {
        self.places.push(place);
        self.widths.push(width);
        self.places.len() - 1
    }

    fn constant(&mut self, constant: Constant, width: usize) -> Value {
        self.constants.push((constant, width));
        self.value(Place::Constant(self.constants.len() - 1), width)
    }

    fn pass(&mut self, work: Work, operands: Vec<Value>, width: usize) -> Value {
        let result = self.value(SOME_REGISTER, width);
        self.passes.push(Pass { work, operands, result });
        result
    }

    fn allocate(&mut self) {
        self.last_uses = vec![0; self.places.len()];
        for (number, pass) in self.passes.iter().enumerate() {
            pass.operands.iter().for_each(|&operand| self.last_uses[operand] = number);
        }
        self.registers = self.constants.len();
        let mut free = Vec::new();
        for (number, pass) in self.passes.iter().enumerate() {
            if self.places[pass.result] == SOME_REGISTER {
                let register = free.pop().unwrap_or(self.registers);
                self.registers = self.registers.max(register + 1);
                self.places[pass.result] = Place::Register(register);
            }
            for &operand in pass.operands.iter().filter(|&&x| self.last_uses[x] == number) {
                if let Place::Register(k) = self.places[operand]
                    && !free.contains(&k)
                {
                    free.push(k);
                }
            }
        }
    }

    /// Of the widest value, which decides the size of a register.
    pub fn widest(&self) -> usize {
        self.widths.iter().copied().fold(4, usize::max)
    }
}

fn mask_type(width: usize) -> DType {
    if width == 8 { I64 } else { I32 }
}
