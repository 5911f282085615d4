//! The buffers and the shape of the one-bit product.

use crate::cuda::Twin;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Call, Input, MAX_AXIS, Output};

/// Of an operand, over all batches.
const MOST_ROWS: usize = 1 << 30;
const MOST_WORDS: usize = 1 << 26;

/// With `c` bits in common, 0/1 by ±1 is `2c - ones(a)`, and ±1 by ±1 is
/// `4c - 2 ones(a) - 2 ones(b) + k`. So each mode's number is the power of two that `c` takes.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Mode {
    And,
    Spike,
    Xnor,
}

impl Twin for Mode {}

#[derive(Clone, Copy)]
pub struct Shape {
    pub batches: usize,
    /// In one batch of `a`, and of `b`.
    pub rows: usize,
    pub columns: usize,
    /// Words from one row to the next.
    pub stride: usize,
    pub k: usize,
}

pub struct Arguments<'a, Memory> {
    pub a: Input<'a, Memory>,
    pub b: Input<'a, Memory>,
    pub result: Output<'a, Memory>,
    /// Scratch for tensor cores, which are not used without it: one count for each row of both.
    pub ones: Output<'a, Memory>,
    /// For each operand, empty, or room for its rows in whole 16 bytes.
    pub copies: [Output<'a, Memory>; 2],
    pub shape: Shape,
    pub mode: Mode,
    /// 0 for the fastest path, or the number of one, counting from the slowest.
    pub tier: usize,
}

impl<'a, Memory> Arguments<'a, Memory> {
    pub fn new(call: Call<'a, Memory>) -> Result<Self> {
        let (k, batches) = (call.size("k", 1..=MAX_AXIS)?, call.size("batches", 1..=MOST_ROWS)?);
        let mode = [Mode::And, Mode::Spike, Mode::Xnor][call.size("mode", 0..=2)?];
        let tier = call.size("tier", 0..=3)?;
        let ([a, b], [result, ones, copies @ ..]) =
            call.buffers(["a", "b"], ["result", "ones", "copy of a", "copy of b"], 0)?;
        let ((of_a, stride), (of_b, _)) = (a.vectors()?, b.vectors()?);
        ensure!(k <= 32 * stride, "{stride} words do not hold {k} bits");
        ensure!(stride <= MOST_WORDS, "a row may have at most {MOST_WORDS} words, got {stride}");
        for (operand, rows) in [(&a, of_a), (&b, of_b)] {
            ensure!(
                (1..=MOST_ROWS).contains(&rows) && rows % batches == 0,
                "{rows} rows cannot be in {batches} batches"
            );
            operand.expect(DType::U32, rows * stride)?;
        }
        let shape = Shape { batches, rows: of_a / batches, columns: of_b / batches, stride, k };
        result.expect(DType::I32, of_a * shape.columns)?;
        Ok(Self { a, b, result, ones, copies, shape, mode, tier })
    }
}
