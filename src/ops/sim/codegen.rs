//! Turns programs into the CUDA function `advance`, in the terms of `kernels/sim/tile.cuh`.

use super::program::{Instruction, Program};

/// All of a program's code, with the number of rings that it empties.
pub type Routine<'a> = (&'a Program, usize);

pub fn generate(routines: &[Routine]) -> String {
    let case = |(number, routine)| format!("case {number}: {{\n{}}}\n", body(routine));
    let cases: String = routines.iter().copied().enumerate().map(case).collect();
    format!(
        "template <class Real, int Width>\n\
         __device__ inline auto advance(u32 routine, const Tile<Real, Width>& tile) {{\n\
         switch (routine) {{\ndefault:\n{cases}}}\n}}\n"
    )
}

fn body((program, rings): Routine) -> String {
    // Sums come from far, so they are asked for first and used as late as the program allows.
    let mut lines: Vec<_> =
        (0..rings).map(|k| format!("auto &slot{k} = tile.sums({k}), sums{k} = slot{k}")).collect();
    for (number, instruction) in program.instructions.iter().enumerate() {
        let value = match *instruction {
            Instruction::Variable(k) => format!("tile.variable({k})"),
            Instruction::Scalar(k) => format!("tile.scalar({k})"),
            Instruction::Row(k) => format!("tile.row({k})"),
            Instruction::Arrivals(k) => format!("tile.arrivals({k}, sums{k})"),
            Instruction::Sample(k) => format!("tile.sample({k})"),
            Instruction::Poisson(k, a, b, c) => format!("tile.poisson({k}, x{a}, x{b}, x{c})"),
            Instruction::Unary(op, a) => format!("op::{op:?}(x{a})"),
            Instruction::Binary(op, a, b) => format!("op::{op:?}(x{a}, x{b})"),
            Instruction::Select(a, b, c) => format!("op::Select(x{a}, x{b}, x{c})"),
        };
        lines.push(format!("const auto x{number} = {value}"));
    }
    lines.extend((0..rings).map(|k| format!("tile.clear(slot{k}, sums{k})")));
    lines
        .extend(program.updates.iter().enumerate().map(|(k, x)| format!("tile.update({k}, x{x})")));
    if !program.changes.is_empty() {
        let shown = [&program.spike].into_iter().chain(&program.changes);
        lines.extend(shown.enumerate().map(|(k, x)| format!("tile.show({k}, x{x})")));
    }
    lines.push(format!("return x{}", program.spike));
    lines.iter().map(|line| format!("  {line};\n")).collect()
}

/// Uses every instruction, so that compiling it checks them all.
pub fn sample_program() -> Program {
    use super::program::{Binary::*, Unary::*};
    use Instruction::{Arrivals, Poisson, Row, Sample, Scalar, Select, Variable};
    let mut instructions = vec![Variable(0), Scalar(0), Row(0), Arrivals(0), Sample(0)];
    instructions.extend([Poisson(0, 1, 2, 3), Select(0, 4, 5)]);
    for op in [Abs, Cos, Exp, Expm1, Floor, Log, Log1p, Sin, Sqrt, Tanh] {
        instructions.push(Instruction::Unary(op, instructions.len() - 1));
    }
    for op in [Add, Sub, Mul, Div, Pow, Min, Max, Lt, Le, Eq] {
        instructions.push(Instruction::Binary(op, instructions.len() - 1, 0));
    }
    let last = instructions.len() - 1;
    Program { instructions, updates: vec![last], spike: last, changes: vec![last] }
}
