//! A program as CUDA statements, for a thread that has `Width` elements.

use std::iter;

use super::ir::{Instruction, Program, Source};
use super::operations::OPERATIONS;
use crate::dtype::DType;

/// They leave each value in a `Vector` named `x` and its number. `read` gives one for each source.
pub fn statements(program: &Program, read: impl Fn(Source, &str) -> String) -> String {
    let statement = |(value, (dtype, instruction)): (usize, &(DType, Instruction))| {
        let name = if *dtype == DType::Bool { "bool" } else { dtype.cuda_name() };
        let each = |operands: &[usize], expression: &str| {
            let named = iter::zip('a'.., operands).map(|(x, k)| format!("auto {x} = x{k}[i]; "));
            let named: String = named.collect();
            format!("; EACH_ELEMENT {{ using R = {name}; {named}x{value}[i] = R({expression}); }}")
        };
        let definition = match instruction {
            Instruction::Read(source) => format!(" = {};", read(*source, name)),
            Instruction::Constant(bits) => each(&[], &format!("reinterpreted<R>({bits:#x}ull)")),
            Instruction::Bitcast(operand) => each(&[*operand], "reinterpreted<R>(a)"),
            Instruction::Apply(name, operands) => {
                each(operands, program.operation(name, operands, *dtype).cuda)
            }
            Instruction::Poisson([a, b, c]) => format!(" = poisson(x{a}, x{b}, x{c});"),
        };
        format!("  Vector<{name}, Width> x{value}{definition}\n")
    };
    program.instructions.iter().enumerate().map(statement).collect()
}

/// Uses every operation, so that compiling it checks them all.
pub fn sample_program() -> Program {
    let mut inputs = Vec::new();
    let mut instructions = vec![(DType::U32, Instruction::Read(Source::Random(0)))];
    instructions.push((DType::F32, Instruction::Bitcast(0)));
    instructions.push((DType::F32, Instruction::Poisson([1; 3])));
    for operation in OPERATIONS.iter() {
        let first = instructions.len();
        for &dtype in operation.operands {
            let read = Instruction::Read(Source::Input(inputs.len()));
            let is_new = dtype != DType::Bool && !inputs.contains(&dtype);
            instructions.push((dtype, if is_new { read } else { Instruction::Constant(1) }));
            inputs.extend(is_new.then_some(dtype));
        }
        let apply =
            Instruction::Apply(operation.name.into(), (first..instructions.len()).collect());
        instructions.push((operation.result, apply));
    }
    let outputs = vec![2, instructions.len() - 1];
    Program { scalars: vec![], inputs, instructions, updates: vec![], outputs }
}
