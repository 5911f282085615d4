//! The buffers and the shape of the INT8 layer.

use crate::cuda::Tier;
use crate::cuda::layout::int8::SECTION;
use crate::dtype::DType::{self, BF16, F16, F32, F64, I8, I16, I32};
use crate::error::{Result, ensure};
use crate::xla::{Call, Input, Output};

/// These keep a kernel's positions and tile numbers within 32 bits.
const MOST_ROWS: usize = 1 << 30;
const MOST_SIDE: usize = 1 << 28;

pub const INPUTS: [DType; 7] = [I8, I16, I32, F16, BF16, F32, F64];

#[derive(Clone, Copy)]
pub struct Shape {
    pub rows: usize,
    pub outputs: usize,
    pub width: usize,
    pub group: usize,
    pub groups: usize,
}

pub struct Arguments<'a, Memory> {
    pub shape: Shape,
    /// On the size of a count.
    pub limit: usize,
    /// So that one machine can test every path. On CPU, `Plain` is portable code.
    pub forced: Option<Tier>,
    pub input: Input<'a, Memory>,
    pub k: Input<'a, Memory>,
    pub values: Input<'a, Memory>,
    pub scales: Input<'a, Memory>,
    pub bias: Input<'a, Memory>,
    pub result: Output<'a, Memory>,
    /// Scratch, where there is a `k`.
    pub thresholds: Output<'a, Memory>,
    /// Scratch, where the input `needs_narrowing`: two bytes for each count, and the flags.
    pub counts: Output<'a, Memory>,
    pub flags: Output<'a, Memory>,
}

impl<'a, Memory> Arguments<'a, Memory> {
    /// `None` if there are no results.
    pub fn new(call: Call<'a, Memory>) -> Result<Option<Self>> {
        let (group, limit) = (call.size("group", 1..=MOST_SIDE)?, call.size("limit", 1..=1 << 31)?);
        let forced = Tier::FORCED[call.size("tier", 0..=3)?];
        let ([input, k, values, scales, bias], [result, thresholds, counts, flags]) = call
            .buffers(
                ["input", "k", "values", "scales", "bias"],
                ["result", "thresholds", "counts", "flags"],
                0,
            )?;
        let ((rows, width), (outputs, given)) = (input.vectors()?, values.vectors()?);
        ensure!(given == width && width > 0, "input and values must share a width above 0");
        ensure!(rows <= MOST_ROWS && outputs.max(width) <= MOST_SIDE, "the layer is too large");
        let shape = Shape { rows, outputs, width, group, groups: width.div_ceil(group) };

        let real = input.dtype().real();
        input.expect_dtype(if k.len() > 0 { &DType::FLOATS } else { &INPUTS })?;
        values.expect_dtype(&[I8])?;
        scales.expect(real, outputs * shape.groups)?;
        for (optional, len) in [(&k, 1), (&bias, outputs)] {
            optional.expect_dtype(&[real])?;
            optional.expect_either_len(0, len)?;
        }
        thresholds.expect(real, k.len() * rows)?;
        result.expect_dtype(if real == F64 { &[F64] } else { &[F16, BF16, F32] })?;
        result.expect_len(rows * outputs)?;

        let arguments = Self {
            shape,
            limit,
            forced,
            input,
            k,
            thresholds,
            values,
            scales,
            bias,
            result,
            counts,
            flags,
        };
        let narrowed = if arguments.needs_narrowing() { rows } else { 0 };
        arguments.counts.expect(I16, narrowed * width)?;
        arguments.flags.expect(I8, narrowed.next_multiple_of(4) * width.div_ceil(SECTION))?;
        Ok((rows * outputs > 0).then_some(arguments))
    }

    /// Whether the input gives counts that may not fit a byte, for a product in f32.
    pub fn needs_narrowing(&self) -> bool {
        match self.input.dtype() {
            I8 | F64 => false,
            I16 | I32 => true,
            _ => self.k.len() > 0,
        }
    }
}
