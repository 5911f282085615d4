//! The moments of windows of rows, by segment.

mod cpu;
mod launch;
mod sums;

use half::{bf16, f16};

use crate::cuda::{Gpu, Kernel};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Call, Device, Host, Input, Op, Output, Pool};

const SAMPLES: [DType; 6] =
    [DType::F32, DType::F64, DType::F16, DType::BF16, DType::I16, DType::U16];
/// Of a resampling filter. Also in `jax_ops/_templates/alignment.py`.
const TAPS: usize = 9;
const MOST: usize = i32::MAX as usize;

fn real_of(sample: DType) -> DType {
    if sample == DType::F64 { DType::F64 } else { DType::F32 }
}

pub struct Moments;

/// Python has dropped the windows that leave the data. For a GPU, it has also sorted them.
struct Arguments<'a, Memory> {
    data: Input<'a, Memory>,
    segments: Input<'a, Memory>,
    starts: Input<'a, Memory>,
    /// Empty for all, as `taps` is for no resampling.
    channels: Input<'a, Memory>,
    taps: Input<'a, Memory>,
    /// The mean, what rounding took from it, and m2.
    results: [Output<'a, Memory>; 3],
    /// These two are only for a GPU.
    offsets: Input<'a, Memory>,
    parts: Output<'a, Memory>,
    shape: Shape,
}

#[derive(Clone, Copy)]
struct Shape {
    segments: usize,
    /// Of the data.
    width: usize,
    /// Of a window, and its values in all.
    columns: usize,
    features: usize,
}

impl<'a, Memory> Arguments<'a, Memory> {
    fn new(call: Call<'a, Memory>) -> Result<Self> {
        let (count, length) = (call.size("segments", 1..=MOST)?, call.size("length", 1..=MOST)?);
        let ([data, segments, starts, channels, taps, offsets], [mean, remainder, m2, parts]) =
            call.buffers(
                ["data", "segments", "starts", "channels", "taps", "offsets"],
                ["mean", "remainder", "m2", "parts"],
                0,
            )?;
        data.expect_dtype(&SAMPLES)?;
        let ((_, width), real) = (data.vectors()?, [real_of(data.dtype())]);
        for integers in [&segments, &starts, &channels, &offsets] {
            integers.expect_dtype(&[DType::I32])?;
        }
        starts.expect_len(segments.len())?;
        taps.expect_dtype(&real)?;
        taps.expect_len(if taps.len() == 0 { 0 } else { TAPS * segments.len() })?;
        let columns = if channels.len() == 0 { width } else { channels.len() / count };
        let features = length.saturating_mul(columns);
        ensure!((1..=MOST).contains(&features), "a window must have 1 to {MOST} values");
        ensure!(width.max(segments.len()) <= MOST, "there are too many channels or windows");
        for result in [&mean, &remainder, &m2] {
            result.expect_dtype(&real)?;
            result.expect_len(count * features)?;
        }
        parts.expect_dtype(&real)?;
        let (results, shape) =
            ([mean, remainder, m2], Shape { segments: count, width, columns, features });
        Ok(Self { data, segments, starts, channels, taps, results, offsets, parts, shape })
    }
}

impl Op for Moments {
    const NAME: &'static str = "moments";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let arguments = Arguments::new(call)?;
        match arguments.data.dtype() {
            DType::F64 => cpu::run::<f64, f64>(arguments, pool),
            DType::F16 => cpu::run::<f16, f32>(arguments, pool),
            DType::BF16 => cpu::run::<bf16, f32>(arguments, pool),
            DType::I16 => cpu::run::<i16, f32>(arguments, pool),
            DType::U16 => cpu::run::<u16, f32>(arguments, pool),
            _ => cpu::run::<f32, f32>(arguments, pool),
        }
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let chunk = call.size("chunk", 1..=1 << 20)?;
        launch::run(&Arguments::new(call)?, chunk, gpu)
    }

    fn kernels() -> Vec<Kernel> {
        launch::kernels()
    }
}
