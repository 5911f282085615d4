//! One step of one element, in static single assignment form.

use std::slice;

use serde::Deserialize;

use super::operations::Operation;
use crate::dtype::DType;
use crate::error::{Result, ensure};

/// The number of an earlier instruction, which stands for its result.
pub type Value = usize;

/// What the kernel around a program gives it. None is a bool.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// What the last step left.
    State(usize),
    /// The same for all elements and steps.
    Scalar(usize),
    Input(usize),
    /// A u32 that depends on a key, this number of a stream, the step and the element alone.
    Random(u32),
}

#[derive(Clone, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Instruction {
    Read(Source),
    /// Its bits.
    Constant(u64),
    Bitcast(Value),
    /// A row of `OPERATIONS`.
    Apply(String, Vec<Value>),
    /// A count of events from its mean, the chance of none, and how far a uniform number lies below
    /// the chance of some. Neighbours share its loop, so it is no plain operation.
    Poisson([Value; 3]),
}

impl Instruction {
    fn operands(&mut self) -> &mut [Value] {
        match self {
            Self::Read(_) | Self::Constant(_) => &mut [],
            Self::Bitcast(operand) => slice::from_mut(operand),
            Self::Apply(_, operands) => operands,
            Self::Poisson(operands) => operands,
        }
    }
}

#[derive(Clone, Deserialize, PartialEq)]
pub struct Program {
    pub scalars: Vec<DType>,
    pub inputs: Vec<DType>,
    pub instructions: Vec<(DType, Instruction)>,
    /// The next state.
    pub updates: Vec<Value>,
    pub outputs: Vec<Value>,
}

/// A Poisson count by itself. Its inputs are rows, and then the words of a stream.
pub struct Count<P = Program> {
    pub program: P,
    pub stream: u32,
    /// Which row.
    pub mean: usize,
}

impl Program {
    pub fn dtype(&self, value: Value) -> DType {
        self.instructions[value].0
    }

    pub fn results(&self) -> impl Iterator<Item = Value> {
        self.updates.iter().chain(&self.outputs).copied()
    }

    pub fn reads(&self, source: Source) -> bool {
        self.instructions.iter().any(|(_, instruction)| *instruction == Instruction::Read(source))
    }

    pub fn draws(&self) -> bool {
        self.instructions.iter().any(|x| matches!(x.1, Instruction::Read(Source::Random(_))))
    }

    /// Where the mean is read from, if the words of a stream go only to a Poisson count.
    pub fn poisson_mean(&self, stream: u32) -> Option<Source> {
        let (mut is_drawn, mut means) = (Vec::new(), Vec::new());
        for (_, instruction) in &self.instructions {
            let follows = instruction.clone().operands().iter().any(|&operand| is_drawn[operand]);
            is_drawn.push(match *instruction {
                Instruction::Poisson([mean, ..]) => {
                    means.extend(follows.then_some(&self.instructions[mean].1));
                    false
                }
                Instruction::Read(source) => source == Source::Random(stream),
                _ => follows,
            });
        }
        let &[&Instruction::Read(source)] = &means[..] else { return None };
        (!self.results().any(|value| is_drawn[value])).then_some(source)
    }

    /// Takes out each Poisson count that follows from one stream, and from the inputs from
    /// `first_row` on, of which one is its mean. The counts become further inputs.
    pub fn split_counts(&self, first_row: usize) -> (Self, Vec<Count>) {
        let (mut rest, mut counts) = (self.clone(), Vec::new());
        for (value, (dtype, instruction)) in rest.instructions.iter_mut().enumerate() {
            if let Some(count) = self.count(value, first_row) {
                *instruction = Instruction::Read(Source::Input(rest.inputs.len()));
                rest.inputs.push(*dtype);
                counts.push(count);
            }
        }
        (rest.with_outputs(&self.outputs), counts)
    }

    fn count(&self, value: Value, first_row: usize) -> Option<Count> {
        let Instruction::Poisson([mean, ..]) = self.instructions[value].1 else { return None };
        let Instruction::Read(Source::Input(mean)) = self.instructions[mean].1 else { return None };
        let (mut inputs, mut stream) = (self.inputs[first_row..].to_vec(), None);
        let mut program = Self { updates: Vec::new(), ..self.clone() }.with_outputs(&[value]);
        for (_, instruction) in &mut program.instructions {
            let Instruction::Read(source) = instruction else { continue };
            *source = match *source {
                Source::Scalar(_) => *source,
                Source::Input(k) => Source::Input(k.checked_sub(first_row)?),
                Source::Random(k) if stream.replace(k).is_none() => Source::Input(inputs.len()),
                _ => return None,
            };
        }
        inputs.push(DType::U32);
        Some(Count { program: Self { inputs, ..program }, stream: stream?, mean: mean - first_row })
    }

    /// With other outputs, and only the instructions that are still needed.
    pub fn with_outputs(&self, outputs: &[Value]) -> Self {
        let mut own = Self { outputs: outputs.to_vec(), ..self.clone() };
        let mut is_needed = vec![false; own.instructions.len()];
        own.results().for_each(|value| is_needed[value] = true);
        for (value, (_, instruction)) in own.instructions.iter_mut().enumerate().rev() {
            if is_needed[value] {
                instruction.operands().iter().for_each(|&operand| is_needed[operand] = true);
            }
        }
        let mut numbers = Vec::new();
        for (value, (dtype, mut instruction)) in
            own.instructions.split_off(0).into_iter().enumerate()
        {
            numbers.push(own.instructions.len());
            if is_needed[value] {
                instruction.operands().iter_mut().for_each(|x| *x = numbers[*x]);
                own.instructions.push((dtype, instruction));
            }
        }
        own.updates.iter_mut().chain(&mut own.outputs).for_each(|x| *x = numbers[*x]);
        own
    }

    /// It updates nothing, and takes its state as further inputs.
    pub fn without_updates(&self) -> Self {
        let mut own = Self { updates: Vec::new(), ..self.clone() };
        own.inputs.extend(self.updates.iter().map(|&value| self.dtype(value)));
        for (_, instruction) in &mut own.instructions {
            if let Instruction::Read(Source::State(k)) = *instruction {
                *instruction = Instruction::Read(Source::Input(self.inputs.len() + k));
            }
        }
        own
    }

    /// Back ends take only programs that pass.
    pub fn check(&self) -> Result<()> {
        let count = self.instructions.len();
        let mut ports = self.results().map(|value| self.dtype(value)).chain(self.scalars.clone());
        ensure!(
            self.results().all(|value| value < count)
                && !ports.any(|dtype| dtype == DType::Bool)
                && !self.inputs.contains(&DType::Bool),
            "a program must read and write numbers that it has"
        );
        let unsound = (0..count).find(|&value| !self.is_sound(value));
        ensure!(unsound.is_none(), "instruction {unsound:?} of the program is not valid");
        Ok(())
    }

    fn is_sound(&self, value: Value) -> bool {
        let (dtype, instruction) = &self.instructions[value];
        let earlier = |&operand: &Value| (operand < value).then(|| self.dtype(operand));
        match instruction {
            Instruction::Read(source) => {
                Some(*dtype)
                    == match *source {
                        Source::State(k) => self.updates.get(k).map(|&next| self.dtype(next)),
                        Source::Scalar(k) => self.scalars.get(k).copied(),
                        Source::Input(k) => self.inputs.get(k).copied(),
                        Source::Random(_) => Some(DType::U32),
                    }
            }
            Instruction::Constant(_) => true,
            Instruction::Bitcast(operand) => earlier(operand).is_some_and(|from| {
                from.size() == dtype.size() && ![from, *dtype].contains(&DType::Bool)
            }),
            Instruction::Apply(name, operands) => {
                let types: Option<Vec<_>> = operands.iter().map(earlier).collect();
                types.and_then(|types| Operation::find(name, &types, *dtype)).is_some()
            }
            Instruction::Poisson(operands) => {
                DType::REALS.contains(dtype) && operands.iter().all(|x| earlier(x) == Some(*dtype))
            }
        }
    }

    /// Of an `Apply`.
    pub fn operation(&self, name: &str, operands: &[Value], result: DType) -> &'static Operation {
        let types: Vec<_> = operands.iter().map(|&operand| self.dtype(operand)).collect();
        Operation::find(name, &types, result).expect("the program has been checked")
    }
}
