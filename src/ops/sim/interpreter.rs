//! Runs a program on the CPU. Each instruction is a vectorised loop over a tile of neurons, which
//! stays in the first-level cache.

use std::{iter, ops::Range};

use super::plan::TILE;
use super::program::{Binary, Instruction, Program, Unary, Value};
use super::real::Real;
use super::signals::{Recording, Tile, poisson};

#[repr(align(64))]
struct Register<T>(Tile<T>);

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Register(usize),
    Variable(usize),
    Row(usize),
    Arrivals(usize),
}

/// A range of a population's neurons, in whole tiles, and its share of each array.
pub struct Neurons<'a, T> {
    pub range: Range<usize>,
    pub variables: Vec<&'a mut [T]>,
    pub rows: Vec<&'a [T]>,
    /// The slots of each ring.
    pub rings: Vec<Vec<&'a mut [T]>>,
    pub recordings: &'a [Recording<'a, T>],
    pub key: [u32; 2],
}

/// A tile in one step.
#[derive(Clone, Copy)]
pub struct At {
    pub step: u32,
    /// From the start of the `Neurons`.
    pub offset: usize,
}

pub struct Interpreter<'a, T> {
    program: &'a Program,
    /// Of each instruction's result.
    places: Vec<Place>,
    /// The instructions that compute something, and the register of each.
    schedule: Vec<(Instruction, usize)>,
    /// One is taken out while it is written.
    registers: Vec<Option<Box<Register<T>>>>,
}

impl<'a, T: Real> Interpreter<'a, T> {
    pub fn new(program: &'a Program, scalars: &[T]) -> Self {
        let mut last_use = vec![0; program.instructions.len()];
        for (number, instruction) in program.instructions.iter().enumerate() {
            instruction.operands().into_iter().for_each(|operand| last_use[operand] = number);
        }
        program.results().for_each(|value| last_use[value] = usize::MAX);

        let register = |value| Some(Box::new(Register([value; TILE])));
        let mut registers: Vec<_> = scalars.iter().copied().map(register).collect();
        let (mut places, mut schedule, mut free) = (Vec::new(), Vec::new(), Vec::new());
        for (number, &instruction) in program.instructions.iter().enumerate() {
            // Updates are stored one by one, so a variable that moves to another needs a copy.
            let moves =
                |k| program.updates.iter().enumerate().any(|(to, &v)| v == number && to != k);
            places.push(match instruction {
                Instruction::Scalar(k) => Place::Register(k),
                Instruction::Variable(k) if !moves(k) => Place::Variable(k),
                Instruction::Row(k) => Place::Row(k),
                Instruction::Arrivals(k) => Place::Arrivals(k),
                _ => {
                    let index = free.pop().unwrap_or_else(|| {
                        registers.push(register(T::zero()));
                        registers.len() - 1
                    });
                    schedule.push((instruction, index));
                    Place::Register(index)
                }
            });
            for operand in instruction.operands().into_iter().filter(|&x| last_use[x] == number) {
                if let Place::Register(index) = places[operand]
                    && index >= scalars.len()
                    && !free.contains(&index)
                {
                    free.push(index);
                }
            }
        }
        Self { program, places, schedule, registers }
    }

    /// Valid between `evaluate` and `commit`.
    #[inline(always)]
    pub fn read<'b>(&'b self, value: Value, neurons: &'b Neurons<T>, at: At) -> &'b Tile<T> {
        let array: &[T] = match self.places[value] {
            Place::Register(index) => return self.register(index),
            Place::Variable(k) => neurons.variables[k],
            Place::Row(k) => neurons.rows[k],
            Place::Arrivals(k) => neurons.rings[k][at.step as usize & (neurons.rings[k].len() - 1)],
        };
        array[at.offset..].first_chunk().expect("arrays hold whole tiles")
    }

    #[inline(always)]
    fn register(&self, index: usize) -> &Tile<T> {
        &self.registers[index].as_ref().expect("an instruction does not read its own register").0
    }

    #[inline(always)]
    pub fn evaluate(&mut self, neurons: &Neurons<T>, at: At) {
        let first = neurons.range.start + at.offset;
        for &(instruction, index) in &self.schedule {
            let mut register = self.registers[index].take().expect("registers are put back");
            let (out, read) = (
                &mut register.0,
                #[inline(always)]
                |value| self.read(value, neurons, at),
            );
            match instruction {
                Instruction::Unary(op, a) => unary(op, read(a), out),
                Instruction::Binary(op, a, b) => binary(op, read(a), read(b), out),
                Instruction::Select(a, b, c) => select([read(a), read(b), read(c)], out),
                Instruction::Sample(k) => neurons.recordings[k].sample(at.step, first, out),
                Instruction::Poisson(input, a, b, c) => {
                    let key = [neurons.key[0], neurons.key[1].wrapping_add(input)];
                    poisson(key, at.step, first, [read(a), read(b), read(c)], out);
                }
                Instruction::Variable(k) => {
                    out.copy_from_slice(&neurons.variables[k][at.offset..][..TILE]);
                }
                _ => unreachable!("other instructions are read in place"),
            }
            self.registers[index] = Some(register);
        }
    }

    /// Stores the new variables, and clears what has arrived.
    #[inline(always)]
    pub fn commit(&self, neurons: &mut Neurons<T>, at: At) {
        let tile = at.offset..at.offset + TILE;
        for (k, &value) in self.program.updates.iter().enumerate() {
            match self.places[value] {
                Place::Register(index) => {
                    neurons.variables[k][tile.clone()].copy_from_slice(self.register(index));
                }
                _ => {
                    let values = *self.read(value, neurons, at);
                    neurons.variables[k][tile.clone()].copy_from_slice(&values);
                }
            }
        }
        for ring in &mut neurons.rings {
            let slot = at.step as usize & (ring.len() - 1);
            ring[slot][tile.clone()].fill(T::zero());
        }
    }
}

#[inline(always)]
fn map<T: Real>(a: &Tile<T>, b: &Tile<T>, out: &mut Tile<T>, op: impl Fn(T, T) -> T) {
    for (out, (&a, &b)) in iter::zip(out, iter::zip(a, b)) {
        *out = op(a, b);
    }
}

#[inline(always)]
fn unary<T: Real>(op: Unary, a: &Tile<T>, out: &mut Tile<T>) {
    match op {
        Unary::Abs => map(a, a, out, |a, _| a.abs()),
        Unary::Cos => map(a, a, out, |a, _| a.cos()),
        Unary::Exp => map(
            a,
            a,
            out,
            #[inline(always)]
            |a, _| a.exponentials()[0],
        ),
        Unary::Expm1 => map(
            a,
            a,
            out,
            #[inline(always)]
            |a, _| a.exponentials()[1],
        ),
        Unary::Floor => map(a, a, out, |a, _| a.floor()),
        Unary::Log => map(a, a, out, |a, _| a.ln()),
        Unary::Log1p => map(a, a, out, |a, _| a.ln_1p()),
        Unary::Sin => map(a, a, out, |a, _| a.sin()),
        Unary::Sqrt => map(a, a, out, |a, _| a.sqrt()),
        Unary::Tanh => map(a, a, out, |a, _| a.tanh()),
    }
}

#[inline(always)]
fn binary<T: Real>(op: Binary, a: &Tile<T>, b: &Tile<T>, out: &mut Tile<T>) {
    match op {
        Binary::Add => map(a, b, out, |a, b| a + b),
        Binary::Sub => map(a, b, out, |a, b| a - b),
        Binary::Mul => map(a, b, out, |a, b| a * b),
        Binary::Div => map(a, b, out, |a, b| a / b),
        Binary::Pow => map(a, b, out, |a, b| a.powf(b)),
        Binary::Min => map(a, b, out, |a, b| if (a < b) | a.is_nan() { a } else { b }),
        Binary::Max => map(a, b, out, |a, b| if (a > b) | a.is_nan() { a } else { b }),
        Binary::Lt => map(a, b, out, |a, b| T::flag(a < b)),
        Binary::Le => map(a, b, out, |a, b| T::flag(a <= b)),
        Binary::Eq => map(a, b, out, |a, b| T::flag(a == b)),
    }
}

#[inline(always)]
fn select<T: Real>([flags, a, b]: [&Tile<T>; 3], out: &mut Tile<T>) {
    for i in 0..TILE {
        let (a, b) = (a[i], b[i]);
        out[i] = if flags[i] != T::zero() { a } else { b };
    }
}
