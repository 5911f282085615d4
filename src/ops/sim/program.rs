//! One step of one neuron, as `jax_ops/_sim/program.py` compiles it.

use serde::Deserialize;

/// The number of an earlier instruction, which stands for its result.
pub type Value = usize;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Unary {
    Abs,
    Cos,
    Exp,
    Expm1,
    Floor,
    Log,
    Log1p,
    Sin,
    Sqrt,
    Tanh,
}

/// Comparisons give 0 or 1. `Min` and `Max` keep a NaN.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Min,
    Max,
    Lt,
    Le,
    Eq,
}

/// The first five read one of their population's arrays of that kind.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Instruction {
    Variable(usize),
    Scalar(usize),
    Row(usize),
    Arrivals(usize),
    Sample(usize),
    /// The input's number, its mean, and the chances of no event and of some.
    Poisson(u32, Value, Value, Value),
    Unary(Unary, Value),
    Binary(Binary, Value, Value),
    /// The second where the first is not zero, and otherwise the third.
    Select(Value, Value, Value),
}

impl Instruction {
    pub fn operands(self) -> Vec<Value> {
        match self {
            Self::Unary(_, a) => vec![a],
            Self::Binary(_, a, b) => vec![a, b],
            Self::Poisson(_, a, b, c) | Self::Select(a, b, c) => vec![a, b, c],
            _ => vec![],
        }
    }
}

#[derive(Deserialize, PartialEq)]
pub struct Program {
    pub instructions: Vec<Instruction>,
    /// The new value of each variable.
    pub updates: Vec<Value>,
    pub spike: Value,
    /// For each end of a plastic projection, what a spike at the other end adds to a weight.
    pub changes: Vec<Value>,
}

impl Program {
    pub fn results(&self) -> impl Iterator<Item = Value> {
        self.updates.iter().chain(&self.changes).copied().chain([self.spike])
    }
}
