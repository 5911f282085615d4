//! Runs a program on the CPU, a tile of neurons at a time. Each pass is a vectorised loop, unless it
//! is part of a fused one.

use std::marker::PhantomData;
use std::{iter, ops::Range, ptr};

use super::assembler::Vectors;
use super::fusion::Loops;
use super::plan::TILE;
use super::program::{Binary, Instruction, Program, Unary, Value};
use super::schedule::{Pass, Place, Schedule, Work};
use super::signals::{Recording, Tile, poisson};
use crate::real::Real;

#[repr(C, align(64))]
struct Register<T>(Tile<T>);

#[repr(transparent)]
struct Address<T>(*mut Tile<T>);

// SAFETY: an address is followed only in the call that set it.
unsafe impl<T> Send for Address<T> {}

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

/// What all the threads and members of a population share.
pub struct Compiled<T> {
    schedule: Schedule,
    loops: Option<Loops>,
    /// How many scalars, variables and rows there are.
    counts: [usize; 3],
    real: PhantomData<T>,
}

impl<T: Real> Compiled<T> {
    /// The program must be valid for so many scalars, rows and rings.
    pub fn new(program: &Program, counts: [usize; 3]) -> Self {
        Self::with_vectors(program, counts, Vectors::available().first().copied())
    }

    fn with_vectors(
        program: &Program,
        [scalars, rows, rings]: [usize; 3],
        vectors: Option<Vectors>,
    ) -> Self {
        let schedule = Schedule::new(program, scalars, rows, rings);
        let loops = vectors.and_then(|vectors| Loops::new::<T>(&schedule, vectors));
        Self { schedule, loops, counts: [scalars, program.updates.len(), rows], real: PhantomData }
    }
}

pub struct Interpreter<'a, T> {
    compiled: &'a Compiled<T>,
    registers: Vec<Register<T>>,
    /// The current tile of each array.
    arrays: Vec<Address<T>>,
}

impl<'a, T: Real> Interpreter<'a, T> {
    pub fn new(compiled: &'a Compiled<T>, scalars: &[T]) -> Self {
        assert_eq!(scalars.len(), compiled.counts[0]);
        let values = scalars.iter().copied().chain([T::zero()]).chain(iter::repeat(T::one()));
        let registers = values.map(|value| Register([value; TILE]));
        let registers = registers.take(compiled.schedule.registers).collect();
        Self { compiled, registers, arrays: Vec::new() }
    }

    /// The spike or one of the changes, of the last tile.
    #[inline(always)]
    pub fn result(&self, value: Value) -> &Tile<T> {
        match self.compiled.schedule.places[value] {
            Place::Constant(k) | Place::Register(k) => &self.registers[k].0,
            Place::Array(_) => unreachable!("results are copied out of arrays"),
        }
    }

    /// Updates a tile's variables, and clears what has arrived for it.
    #[inline(always)]
    pub fn advance(&mut self, neurons: &mut Neurons<T>, at: At) {
        let Compiled { schedule, loops, counts, .. } = self.compiled;
        let tile = at.offset..at.offset + TILE;
        let writable = |array: &mut [T]| Address(array[tile.clone()].as_mut_ptr().cast());
        self.arrays.clear();
        for variable in &mut neurons.variables {
            self.arrays.push(writable(variable));
        }
        for row in &neurons.rows {
            self.arrays.push(Address(ptr::from_ref(&row[tile.clone()]).cast_mut().cast()));
        }
        for ring in &mut neurons.rings {
            let slot = at.step as usize & (ring.len() - 1);
            self.arrays.push(writable(ring[slot]));
        }
        assert!([neurons.variables.len(), neurons.rows.len()] == counts[1..]);
        assert!(self.arrays.len() == schedule.arrays);

        let (registers, mut next) = (self.registers.as_mut_ptr().cast::<Tile<T>>(), 0);
        let address = |value: Value| match schedule.places[value] {
            Place::Constant(k) | Place::Register(k) => registers.wrapping_add(k),
            Place::Array(k) => self.arrays[k].0,
        };
        while let Some(&Pass { work, result }) = schedule.passes.get(next) {
            if let Some(loops) = loops
                // SAFETY: these are the schedule's registers and arrays, all borrowed here, and it
                // writes to no row. The loops were compiled for `T` and for this processor.
                && let Some(after) = unsafe { loops.run(next, self.arrays.as_ptr().cast(), registers) }
            {
                next = after;
                continue;
            }
            // SAFETY: the same, and a pass's result has a place apart from its operands.
            let (out, read) = unsafe { (&mut *address(result), |value| &*address(value)) };
            let first = neurons.range.start + at.offset;
            match work {
                Work::Copy(value) => *out = *read(value),
                Work::Compute(Instruction::Unary(op, a)) => unary(op, read(a), out),
                Work::Compute(Instruction::Binary(op, a, b)) => binary(op, read(a), read(b), out),
                Work::Compute(Instruction::Select(a, b, c)) => {
                    select([read(a), read(b), read(c)], out)
                }
                Work::Compute(Instruction::Sample(k)) => {
                    neurons.recordings[k].sample(at.step, first, out)
                }
                Work::Compute(Instruction::Poisson(input, a, b, c)) => {
                    let key = [neurons.key[0], neurons.key[1].wrapping_add(input)];
                    poisson(key, at.step, first, [read(a), read(b), read(c)], out);
                }
                Work::Compute(_) => unreachable!("other instructions are read in place"),
            }
            next += 1;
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::threefry::threefry;

    /// With two scalars, three variables, a row and a ring. Long ones run out of vectors.
    fn random_program(seed: u32, below: &mut impl FnMut(usize) -> usize) -> Program {
        use Binary::*;
        use Instruction::{Arrivals, Row, Scalar, Select, Variable};
        let mut instructions = vec![Scalar(0), Scalar(1), Row(0), Arrivals(0)];
        instructions.extend((0..3).map(Variable));
        for _ in 0..seed % 100 {
            let [a, b, c] = [(); 3].map(|()| below(instructions.len()));
            instructions.push(match below(50) {
                0 => Instruction::Unary(Unary::Floor, a),
                1..8 => Select(a, b, c),
                k => Instruction::Binary([Add, Sub, Mul, Div, Min, Max, Lt, Le, Eq][k % 9], a, b),
            });
        }
        let mut some = |count| (0..count).map(|_| below(instructions.len())).collect::<Vec<_>>();
        let (updates, changes, spike) = (some(3), some(seed as usize % 20), some(1)[0]);
        Program { instructions, updates, changes, spike }
    }

    /// All values of the second tile, each computed by itself.
    fn plainly<T: Real>(program: &Program, scalars: &[T], arrays: &[Vec<T>]) -> Vec<Tile<T>> {
        let mut values: Vec<Tile<T>> = Vec::new();
        for &instruction in &program.instructions {
            let mut out = [T::zero(); TILE];
            match instruction {
                Instruction::Scalar(k) => out.fill(scalars[k]),
                Instruction::Variable(k) => out.copy_from_slice(&arrays[k][TILE..]),
                Instruction::Row(_) => out.copy_from_slice(&arrays[3][TILE..]),
                Instruction::Arrivals(_) => out.copy_from_slice(&arrays[4][TILE..]),
                Instruction::Unary(op, a) => unary(op, &values[a], &mut out),
                Instruction::Binary(op, a, b) => binary(op, &values[a], &values[b], &mut out),
                Instruction::Select(a, b, c) => select([a, b, c].map(|k| &values[k]), &mut out),
                _ => unreachable!(),
            }
            values.push(out);
        }
        values
    }

    fn check<T: Real>(seed: u32, vectors: Option<Vectors>) {
        let mut draws = (0..).map(|k| threefry([seed, 0], [k, 0])[0] as usize);
        let mut below = |limit: usize| draws.next().unwrap() % limit;
        let program = random_program(seed, &mut below);
        let numbers = [0.0, -0.0, 1.0, -1.0, 0.3, 2.7, -5.1, 1e-3, f32::INFINITY, f32::NAN];
        let mut number = |_| -> T { numbers[below(numbers.len())].into() };
        let scalars = [0, 1].map(&mut number);
        let mut arrays = [(); 5].map(|()| (0..2 * TILE).map(&mut number).collect::<Vec<_>>());
        let (values, mut expected) = (plainly(&program, &scalars, &arrays), arrays.clone());
        for (array, &value) in iter::zip(&mut expected, &program.updates) {
            array[TILE..].copy_from_slice(&values[value]);
        }
        expected[4][TILE..].fill(T::zero());

        let compiled = Compiled::with_vectors(&program, [2, 1, 1], vectors);
        assert_eq!(compiled.loops.is_some(), vectors.is_some());
        let mut interpreter = Interpreter::new(&compiled, &scalars);
        let [variables @ .., row, slot] = &mut arrays;
        let mut neurons = Neurons {
            range: 0..2 * TILE,
            variables: variables.iter_mut().map(Vec::as_mut_slice).collect(),
            rows: vec![row],
            rings: vec![vec![slot]],
            recordings: &[],
            key: [0; 2],
        };
        interpreter.advance(&mut neurons, At { step: 0, offset: TILE });

        let bits = |values: &[T]| -> Vec<_> {
            values.iter().map(|x| (!x.is_nan()).then(|| x.integer_decode())).collect()
        };
        assert!(bits(&arrays.concat()) == bits(&expected.concat()), "{seed}, {vectors:?}");
        for &value in program.changes.iter().chain([&program.spike]) {
            assert!(bits(interpreter.result(value)) == bits(&values[value]), "{seed}, {vectors:?}");
        }
    }

    #[test]
    fn fused_loops_and_passes_give_the_bits_of_plain_evaluation() {
        for vectors in Vectors::available().into_iter().map(Some).chain([None]) {
            for seed in 0..300 {
                check::<f32>(seed, vectors);
                check::<f64>(seed, vectors);
            }
        }
    }
}
