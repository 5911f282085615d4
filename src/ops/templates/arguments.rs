//! The buffers and the shape of the moments.

use crate::cuda::layout::moments::TAPS;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Call, Input, MAX_AXIS, Output};

pub const SAMPLES: [DType; 6] =
    [DType::F32, DType::F64, DType::F16, DType::BF16, DType::I16, DType::U16];

/// Python has dropped the windows that leave the data. For a GPU, it has also sorted them.
pub struct Arguments<'a, Memory> {
    pub data: Input<'a, Memory>,
    pub segments: Input<'a, Memory>,
    pub starts: Input<'a, Memory>,
    /// Empty for all, as `taps` is for no resampling.
    pub channels: Input<'a, Memory>,
    pub taps: Input<'a, Memory>,
    /// The mean, what rounding took from it, and m2.
    pub results: [Output<'a, Memory>; 3],
    /// These two are only for a GPU.
    pub offsets: Input<'a, Memory>,
    pub parts: Output<'a, Memory>,
    pub shape: Shape,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub segments: usize,
    /// Of the data.
    pub width: usize,
    /// Of a window, and its values in all.
    pub columns: usize,
    pub features: usize,
}

impl<'a, Memory> Arguments<'a, Memory> {
    pub fn new(call: Call<'a, Memory>) -> Result<Self> {
        let (count, length) =
            (call.size("segments", 1..=MAX_AXIS)?, call.size("length", 1..=MAX_AXIS)?);
        let ([data, segments, starts, channels, taps, offsets], [mean, remainder, m2, parts]) =
            call.buffers(
                ["data", "segments", "starts", "channels", "taps", "offsets"],
                ["mean", "remainder", "m2", "parts"],
                0,
            )?;
        data.expect_dtype(&SAMPLES)?;
        let ((_, width), real) = (data.vectors()?, data.dtype().real());
        for integers in [&segments, &starts, &channels, &offsets] {
            integers.expect_dtype(&[DType::I32])?;
        }
        starts.expect_len(segments.len())?;
        taps.expect_dtype(&[real])?;
        taps.expect_either_len(0, TAPS * segments.len())?;
        let columns = if channels.len() == 0 { width } else { channels.len() / count };
        let features = length.saturating_mul(columns);
        ensure!((1..=MAX_AXIS).contains(&features), "a window must have 1 to {MAX_AXIS} values");
        ensure!(width.max(segments.len()) <= MAX_AXIS, "there are too many channels or windows");
        for result in [&mean, &remainder, &m2] {
            result.expect(real, count * features)?;
        }
        parts.expect_dtype(&[real])?;
        let (results, shape) =
            ([mean, remainder, m2], Shape { segments: count, width, columns, features });
        Ok(Self { data, segments, starts, channels, taps, results, offsets, parts, shape })
    }
}
