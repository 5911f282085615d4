//! `words = x > 0` along the last axis, padded with zeros.
//!
//! Values are compared by their bits, so that a subnormal number is positive on every device.

use std::iter;

use half::{bf16, f16};

use crate::cuda::layout::pack_bits::{DEPTH, THREADS};
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::{Bool, DType, Element};
use crate::error::Result;
use crate::simd::{mask_where, vectorized};
use crate::xla::{Call, Device, DevicePointer, Host, Input, Op, Output, Pool};

const TASK_WORDS: usize = 1 << 12;

pub struct Pack;

struct Arguments<'a, Memory> {
    x: Input<'a, Memory>,
    words: Output<'a, Memory>,
    /// Rows that fill their words are taken as one.
    rows: usize,
    width: usize,
}

impl<'a, Memory> Arguments<'a, Memory> {
    /// `None` if there is nothing to write.
    fn new(call: Call<'a, Memory>) -> Result<Option<Self>> {
        let ([x], [words]) = call.buffers(["x"], ["words"], 0)?;
        let (rows, width) = x.vectors()?;
        words.expect(DType::U32, rows * width.div_ceil(32))?;
        let (rows, width) = if width % 32 == 0 { (1, x.len()) } else { (rows, width) };
        Ok((x.len() > 0).then_some(Self { x, words, rows, width }))
    }
}

#[apply(twin)]
struct Parameters {
    x: DevicePointer,
    words: DevicePointer,
    rows: usize,
    width: usize,
    row_words: usize,
    greatest: u64,
}

fn kernel(unsigned: DType, is_ragged: bool) -> Kernel {
    Kernel::new::<Parameters>(source!("bits/pack.cu"), "pack_bits", &[unsigned])
        .with_sizes(&[is_ragged.into()])
}

/// The bits of the greatest value. Those from 1 to this are positive.
fn greatest(dtype: DType) -> u64 {
    match dtype {
        DType::F16 => f16::INFINITY.to_bits() as u64,
        DType::BF16 => bf16::INFINITY.to_bits() as u64,
        DType::F32 => f32::INFINITY.to_bits() as u64,
        DType::F64 => f64::INFINITY.to_bits(),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => u64::MAX >> (65 - 8 * dtype.size()),
        _ => u64::MAX >> (64 - 8 * dtype.size()),
    }
}

impl Op for Pack {
    const NAME: &'static str = "pack_bits";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Some(arguments) = Arguments::new(call)? else { return Ok(()) };
        macro_rules! by_type {
            ($($integer:ty),+; $($float:ty),+) => {
                match arguments.x.dtype() {
                    $(<$integer>::DTYPE => arguments.pack(|x: $integer| x > 0, pool),)+
                    $(<$float>::DTYPE => {
                        let test = |x: $float| x.to_bits().wrapping_sub(1) < <$float>::INFINITY.to_bits();
                        arguments.pack(test, pool)
                    })+
                    DType::Bool => arguments.pack(|x: Bool| x.0 > 0, pool),
                }
            };
        }
        by_type!(i8, i16, i32, i64, u8, u16, u32, u64; f16, bf16, f32, f64)
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Some(Arguments { x, words, rows, width }) = Arguments::new(call)? else {
            return Ok(());
        };
        let size = x.dtype().size();
        let parameters = Parameters {
            x: x.pointer(),
            words: words.pointer(),
            rows,
            width,
            row_words: width.div_ceil(32),
            greatest: greatest(x.dtype()),
        };
        let block_words = THREADS * DEPTH * 16 / size / 32 - usize::from(rows > 1);
        let grid = Grid::new(words.len().div_ceil(block_words), THREADS);
        gpu.launch(kernel(x.dtype().unsigned(), rows > 1), grid, &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        DType::UNSIGNED
            .into_iter()
            .flat_map(|dtype| [kernel(dtype, false), kernel(dtype, true)])
            .collect()
    }
}

impl Arguments<'_, Host> {
    fn pack<T: Element>(
        self,
        is_positive: impl Fn(T) -> bool + Copy + Sync,
        pool: &Pool,
    ) -> Result<()> {
        let (x, width) = (self.x.slice::<T>()?, self.width);
        let words = self.words.into_slice::<u32>()?;
        pool.for_each_piece(words, width.div_ceil(32), TASK_WORDS, |row, first, words| {
            let values = &x[row * width..][32 * first..width.min(32 * (first + words.len()))];
            vectorized(
                #[inline(always)]
                || {
                    let (whole, rest) = values.as_chunks::<32>();
                    for (word, values) in iter::zip(&mut *words, whole) {
                        *word = mask_where(values, is_positive) as u32;
                    }
                    if let Some(last) = words.get_mut(whole.len()) {
                        *last = mask_where(rest, is_positive) as u32;
                    }
                },
            );
        });
        Ok(())
    }
}
