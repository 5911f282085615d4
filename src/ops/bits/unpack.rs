//! The first bits of each row, as bools.

use std::{array, iter};

use crate::cuda::layout::pack_bits::{DEPTH, THREADS};
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::{Bool, DType};
use crate::error::{Result, ensure};
use crate::simd::vectorized;
use crate::xla::{Call, Device, DevicePointer, Host, Input, Op, Output, Pool};

const TASK_BOOLS: usize = 1 << 18;

pub struct Unpack;

struct Arguments<'a, Memory> {
    words: Input<'a, Memory>,
    bools: Output<'a, Memory>,
    /// Rows that fill their words are taken as one.
    rows: usize,
}

impl<'a, Memory> Arguments<'a, Memory> {
    /// `None` if there is nothing to write.
    fn new(call: Call<'a, Memory>) -> Result<Option<Self>> {
        let ([words], [bools]) = call.buffers(["words"], ["bools"], 0)?;
        words.expect_dtype(&[DType::U32])?;
        bools.expect_dtype(&[DType::Bool])?;
        let ((rows, width), (_, row_words)) = (bools.vectors()?, words.vectors()?);
        words.expect_len(rows * row_words)?;
        ensure!(width <= 32 * row_words, "{row_words} words do not hold {width} bits");
        let rows = if width == 32 * row_words { 1 } else { rows };
        Ok((bools.len() > 0).then_some(Self { words, bools, rows }))
    }
}

#[apply(twin)]
struct Parameters {
    words: DevicePointer,
    bools: DevicePointer,
    rows: usize,
    width: usize,
    row_words: usize,
}

fn kernel() -> Kernel {
    Kernel::new::<Parameters>(source!("bits/unpack.cu"), "unpack_bits", &[])
}

impl Op for Unpack {
    const NAME: &'static str = "unpack_bits";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Some(Arguments { words, bools, rows }) = Arguments::new(call)? else { return Ok(()) };
        let (words, bools) = (words.slice::<u32>()?, bools.into_slice::<Bool>()?);
        pool.for_each_piece(bools, bools.len() / rows, TASK_BOOLS, |row, first, bools| {
            let words = &words[row * (words.len() / rows) + first / 32..];
            let (skipped, head) = (first % 32, bools.len().min(first.wrapping_neg() % 32));
            let (head, bools) = bools.split_at_mut(head);
            head.copy_from_slice(&spread(words[0] >> skipped)[..head.len()]);
            let (words, (whole, rest)) = (&words[skipped.min(1)..], bools.as_chunks_mut());
            if !rest.is_empty() {
                rest.copy_from_slice(&spread(words[whole.len()])[..rest.len()]);
            }
            vectorized(
                #[inline(always)]
                || iter::zip(whole, words).for_each(|(bools, &word)| *bools = spread(word)),
            );
        });
        Ok(())
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Some(Arguments { words, bools, rows }) = Arguments::new(call)? else { return Ok(()) };
        let parameters = Parameters {
            words: words.pointer(),
            bools: bools.pointer(),
            rows,
            width: bools.len() / rows,
            row_words: words.len() / rows,
        };
        gpu.launch(kernel(), Grid::covering(bools.len().div_ceil(DEPTH * 16), THREADS), &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        vec![kernel()]
    }
}

#[inline(always)]
fn spread(word: u32) -> [Bool; 32] {
    let bytes = word.to_le_bytes();
    array::from_fn(|i| Bool(u8::from(bytes[i / 8] & (1 << (i % 8)) != 0)))
}
