//! Spike trains to counts, by Horner's rule. Counts beyond int32 saturate.

use std::iter;

use super::train::{TASK_COUNTS, Train};
use crate::cuda::{Gpu, Kernel, source};
use crate::dtype::DType;
use crate::error::Result;
use crate::simd::vectorized;
use crate::xla::{Call, Device, DevicePointer, Host, Input, Op, Output, Pool};

const UNIT: usize = 8;

/// Counts that stay in the first cache while a CPU thread takes them through all the steps.
const BLOCK: usize = 4096;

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
        if train.words == 0 {
            let spikes = spikes.slice::<i8>()?;
            for_each_block(
                &train,
                counts,
                pool,
                #[inline(always)]
                |step, _, start, counts| {
                    append(&train, step, &spikes[step * train.width + start..], counts);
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
            |step, row, start, counts| {
                let line = |plane| {
                    &words[((step * train.planes() + plane) * train.rows + row) * train.words..]
                        [..train.words]
                };
                let (positive, negative) = (line(0), train.is_signed.then(|| line(1)));
                let mut spikes = [[[0; 8]; 4]; BLOCK / 32];
                for (first, spikes) in
                    iter::zip((start..start + counts.len()).step_by(32), &mut spikes)
                {
                    let (up, down) =
                        (bits_from(positive, first), negative.map_or(0, |n| bits_from(n, first)));
                    for (byte, spikes) in spikes.iter_mut().enumerate() {
                        let bytes = to_bytes((up & !down) >> (8 * byte))
                            | (to_bytes((down & !up) >> (8 * byte)) * 0xff);
                        *spikes = bytes.to_le_bytes().map(|spike| spike as i8);
                    }
                }
                append(&train, step, spikes.as_flattened().as_flattened(), counts);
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

/// Clears each block of counts, and calls `add_step` for every step in turn: with the step, the row,
/// the block's start in the row, and the block.
fn for_each_block(
    train: &Train,
    counts: &mut [i32],
    pool: &Pool,
    add_step: impl Fn(usize, usize, usize, &mut [i32]) + Sync,
) {
    let size = TASK_COUNTS.div_ceil(train.steps as usize).next_multiple_of(BLOCK);
    pool.for_each_piece(counts, train.width, size, |row, start, counts| {
        vectorized(
            #[inline(always)]
            || {
                for (start, block) in iter::zip((start..).step_by(BLOCK), counts.chunks_mut(BLOCK))
                {
                    block.fill(0);
                    for step in 0..train.steps as usize {
                        add_step(step, row, start, block);
                    }
                }
            },
        );
    });
}

/// Takes counts one step further, as far as both slices go.
#[inline(always)]
fn append(train: &Train, step: usize, spikes: &[i8], counts: &mut [i32]) {
    let pairs = iter::zip(counts, spikes).map(|(count, &spike)| (count, i32::from(spike)));
    if train.is_twos_complement && step == 0 {
        pairs.for_each(|(count, spike)| *count = -spike);
    } else if train.is_unary || step < 31 {
        let shift = u32::from(!train.is_unary);
        pairs.for_each(|(count, spike)| *count = (*count << shift).wrapping_add(spike));
    } else {
        // Doubling first could saturate on the way to a count that fits.
        pairs
            .for_each(|(count, spike)| *count = count.saturating_add(spike).saturating_add(*count));
    }
}

/// The 32 bits from bit `first` on, with zeros past the end.
#[inline(always)]
fn bits_from(words: &[u32], first: usize) -> u32 {
    let word = |i| u64::from(words.get(i).copied().unwrap_or(0));
    ((word(first / 32) | word(first / 32 + 1) << 32) >> (first % 32)) as u32
}

/// Spreads the lowest eight bits, one to a byte.
#[inline(always)]
fn to_bytes(bits: u32) -> u64 {
    let each_in_place = (u64::from(bits as u8) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
    (each_in_place + 0x7f7f_7f7f_7f7f_7f7f) >> 7 & 0x0101_0101_0101_0101
}
