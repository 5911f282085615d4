//! Spike trains to counts, by Horner's rule. Counts beyond int32 saturate.

use std::{iter, ops::Range};

use super::train::{TASK_COUNTS, Train};
use crate::cuda::{Gpu, Kernel, source};
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::pieces::pieces;
use crate::simd::vectorized;
use crate::xla::{Call, Device, DevicePointer, Host, Input, Op, Output, Pool, tiles};

const UNIT: usize = 8;

/// Counts that stay in the first cache while a CPU thread takes them through all the steps.
const BLOCK: usize = 4096;
/// As many as 16 bits can sum.
const STEPS_AT_ONCE: usize = 15;

/// The bits of every byte, lowest first.
static BITS: [[u8; 8]; 256] = {
    let (mut bits, mut i) = ([[0; 8]; 256], 0);
    while i < 256 * 8 {
        bits[i / 8][i % 8] = ((i / 8) >> (i % 8) & 1) as u8;
        i += 1;
    }
    bits
};

pub struct Decode;

struct Arguments<'a, Memory> {
    train: Train,
    spikes: Input<'a, Memory>,
    counts: Output<'a, Memory>,
}

impl<'a, Memory> Arguments<'a, Memory> {
    /// `None` if there are no counts.
    fn new(call: Call<'a, Memory>) -> Result<Option<Self>> {
        let train = Train::coded(&call)?;
        let ([spikes], [counts]) = call.buffers(["spikes"], ["counts"], 0)?;
        counts.expect_dtype(&[DType::I32])?;
        Ok(train.laid_out(&counts, &spikes)?.map(|train| Self { train, spikes, counts }))
    }
}

/// `Decode` and `DecodePacked` in the kernels.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    train: Train,
    spikes: DevicePointer,
    counts: DevicePointer,
}

fn kernel(is_packed: bool) -> Kernel {
    match is_packed {
        true => Kernel::new(source!("encode/decode_packed.cu"), "decode_packed", &[]),
        false => Kernel::new(source!("encode/decode.cu"), "decode", &[]),
    }
}

impl Op for Decode {
    const NAME: &'static str = "decode_spikes";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Some(Arguments { train, spikes, counts }) = Arguments::new(call)? else {
            return Ok(());
        };
        let counts = counts.into_slice()?;
        let shift = u32::from(!train.is_unary);
        if train.words == 0 {
            let spikes = spikes.slice::<i8>()?;
            for_each_block(
                &train,
                counts,
                pool,
                #[inline(always)]
                |step, _, start, sums| {
                    for (sum, &spike) in iter::zip(sums, &spikes[step * train.width + start..]) {
                        *sum = (*sum << shift).wrapping_add(spike.into());
                    }
                },
            );
            return Ok(());
        }

        let words = spikes.slice::<u32>()?;
        for_each_block(
            &train,
            counts,
            pool,
            #[inline(always)]
            |step, row, start, sums| {
                let mut bits = [[[0; 8]; 4]; BLOCK / 32];
                for plane in 0..train.planes() {
                    let line = ((step * train.planes() + plane) * train.rows + row) * train.words;
                    for (bits, word) in
                        iter::zip(&mut bits, &words[line + start / 32..][..sums.len() / 32])
                    {
                        *bits = word.to_le_bytes().map(|byte| BITS[usize::from(byte)]);
                    }
                    let pairs = iter::zip(&mut *sums, bits.as_flattened().as_flattened());
                    match plane {
                        0 => pairs.for_each(|(sum, &bit)| *sum = (*sum << shift) + i16::from(bit)),
                        _ => pairs.for_each(|(sum, &bit)| *sum -= i16::from(bit)),
                    }
                }
            },
        );
        Ok(())
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Some(Arguments { train, spikes, counts }) = Arguments::new(call)? else {
            return Ok(());
        };
        let parameters = Parameters { train, spikes: spikes.pointer(), counts: counts.pointer() };
        gpu.launch(kernel(train.words > 0), train.grid(UNIT), &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        [false, true].map(kernel).to_vec()
    }
}

/// Calls `add_step` for every step of each block of counts: with the step, the row, the block's start
/// in the row, and the sums of the last few steps, padded to whole words.
fn for_each_block(
    train: &Train,
    counts: &mut [i32],
    pool: &Pool,
    add_step: impl Fn(usize, usize, usize, &mut [i16]) + Sync,
) {
    let steps = train.steps as usize;
    let size = TASK_COUNTS.div_ceil(steps).next_multiple_of(BLOCK);
    pool.for_each(tiles(counts, train.width, [size.div_ceil(train.width), size]), |mut tile| {
        let mut sums = [0; BLOCK];
        for row in tile.rows() {
            let starts = tile.columns().step_by(BLOCK);
            for (start, counts) in starts.zip(tile.row(row).chunks_mut(BLOCK)) {
                let sums = &mut sums[..counts.len().next_multiple_of(32)];
                for some in pieces(0..steps, STEPS_AT_ONCE) {
                    vectorized(
                        #[inline(always)]
                        || {
                            sums.fill(0);
                            for step in some.clone() {
                                add_step(step, row, start, sums);
                                if train.is_twos_complement && step == 0 {
                                    sums.iter_mut().for_each(|sum| *sum = -*sum);
                                }
                            }
                            append(train, some, sums, counts);
                        },
                    );
                }
            }
        }
    });
}

/// Takes counts some steps further.
#[inline(always)]
fn append(train: &Train, steps: Range<usize>, sums: &[i16], counts: &mut [i32]) {
    let (pairs, shift) = (iter::zip(counts, sums), if train.is_unary { 0 } else { steps.len() });
    if steps.start == 0 {
        pairs.for_each(|(count, &sum)| *count = sum.into());
    } else {
        pairs.for_each(|(count, &sum)| {
            let wide = (i64::from(*count) << shift) + i64::from(sum);
            *count = wide.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        });
    }
}
