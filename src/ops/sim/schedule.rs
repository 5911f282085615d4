//! Lowers a program to passes over a tile, and gives each value a place in memory.

use std::iter;

use super::program::{Instruction, Program, Value};

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// A register that holds one number throughout, and is never written.
    Constant(usize),
    Register(usize),
    /// One of the variables, the rows and the current slots of the rings, in that order.
    Array(usize),
}

#[derive(Clone, Copy)]
pub enum Work {
    Compute(Instruction),
    Copy(Value),
}

/// Its result has another place than any operand. Only copies write to arrays, and none to a row.
#[derive(Clone, Copy)]
pub struct Pass {
    pub work: Work,
    pub result: Value,
}

impl Pass {
    pub fn operands(self) -> Vec<Value> {
        match self.work {
            Work::Compute(instruction) => instruction.operands(),
            Work::Copy(value) => vec![value],
        }
    }
}

pub struct Schedule {
    /// They end by storing the variables and clearing what has arrived.
    pub passes: Vec<Pass>,
    /// Of each value: the program's, then zero and one, then the arrays.
    pub places: Vec<Place>,
    /// The last pass that reads each value. For the spike and the changes, it is past the end.
    pub last_uses: Vec<usize>,
    /// The first are the scalars, zero and one.
    pub registers: usize,
    pub arrays: usize,
    pub zero: Value,
    pub one: Value,
}

impl Schedule {
    pub fn new(program: &Program, scalars: usize, rows: usize, rings: usize) -> Self {
        let (zero, variables) = (program.instructions.len(), program.updates.len());
        let (first_array, arrays) = (zero + 2, variables + rows + rings);
        let (mut passes, mut places) = (Vec::new(), vec![None; zero]);
        places.extend([scalars, scalars + 1].map(Place::Constant).map(Some));
        places.extend((0..arrays).map(Place::Array).map(Some));
        for (result, &instruction) in program.instructions.iter().enumerate() {
            let array = match instruction {
                Instruction::Variable(k) => k,
                Instruction::Row(k) => variables + k,
                Instruction::Arrivals(k) => variables + rows + k,
                Instruction::Scalar(k) => {
                    places[result] = Some(Place::Constant(k));
                    continue;
                }
                _ => {
                    passes.push(Pass { work: Work::Compute(instruction), result });
                    continue;
                }
            };
            // A result is read after arrays have changed.
            if program.results().any(|value| value == result) {
                passes.push(Pass { work: Work::Copy(first_array + array), result });
            } else {
                places[result] = Some(Place::Array(array));
            }
        }
        let stores = iter::zip(0.., program.updates.iter().copied());
        for (array, value) in stores.chain((arrays - rings..arrays).map(|array| (array, zero))) {
            passes.push(Pass { work: Work::Copy(value), result: first_array + array });
        }

        let mut last_uses = vec![0; places.len()];
        for (number, pass) in passes.iter().enumerate() {
            pass.operands().into_iter().for_each(|operand| last_uses[operand] = number);
        }
        for &value in program.changes.iter().chain([&program.spike]) {
            last_uses[value] = usize::MAX;
        }

        let (mut registers, mut free) = (scalars + 2, Vec::new());
        for (number, pass) in passes.iter().enumerate() {
            places[pass.result].get_or_insert_with(|| {
                Place::Register(free.pop().unwrap_or_else(|| {
                    registers += 1;
                    registers - 1
                }))
            });
            for operand in pass.operands().into_iter().filter(|&x| last_uses[x] == number) {
                if let Some(Place::Register(k)) = places[operand]
                    && !free.contains(&k)
                {
                    free.push(k);
                }
            }
        }
        let places = places.into_iter().map(|x| x.expect("a pass gives the others")).collect();
        Self { passes, places, last_uses, registers, arrays, zero, one: zero + 1 }
    }
}
