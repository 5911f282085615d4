//! Spike trains to counts, by Horner's rule. Counts beyond int32 saturate.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{array, hint::black_box, iter, ops::Range};

use super::train::{TASK_COUNTS, Train};
use crate::cuda::layout::trains::DECODED_UNIT;
use crate::cuda::{Gpu, Kernel, apply, source, twin};
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure};
use crate::ops::pieces::pieces;
use crate::simd::vectorized;
use crate::xla::{Call, Device, DevicePointer, Host, Input, Op, Output, Pool, tiles};

/// Counts that stay in the first cache while a CPU thread takes them through all the steps.
const BLOCK: usize = 4096;
/// As many as a byte can sum.
const STEPS_AT_ONCE: usize = 8;

/// If it `CHECKS`, a spike that the coding does not have is an error.
pub struct Decode<const CHECKS: bool>;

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

#[apply(twin)]
struct Parameters {
    train: Train,
    spikes: DevicePointer,
    counts: DevicePointer,
    refused: DevicePointer,
}

fn kernel(is_packed: bool) -> Kernel {
    match is_packed {
        true => Kernel::new::<Parameters>(source!("encode/decode_packed.cu"), "decode_packed", &[]),
        false => Kernel::new::<Parameters>(source!("encode/decode.cu"), "decode", &[]),
    }
}

fn refuse_if(has_stray: bool, train: Train) -> Result<()> {
    ensure!(!has_stray, "the spikes of train must be from {} to 1", -i32::from(train.is_signed));
    Ok(())
}

impl<const CHECKS: bool> Op for Decode<CHECKS> {
    const NAME: &'static str = if CHECKS { "decode_spikes_checked" } else { "decode_spikes" };
    const IS_CAPTURABLE: bool = !CHECKS;

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Some(Arguments { train, spikes, counts }) = Arguments::new(call)? else {
            return Ok(());
        };
        let has_stray = match train.words {
            0 => decode(&train, spikes.slice::<i8>()?, counts.into_slice()?, pool),
            _ => decode(&train, spikes.slice::<u32>()?, counts.into_slice()?, pool),
        };
        refuse_if(CHECKS && has_stray, train)
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Some(Arguments { train, spikes, counts }) = Arguments::new(call)? else {
            return Ok(());
        };
        let (spikes, counts) = (spikes.pointer(), counts.pointer());
        let launch = |refused| {
            let parameters = Parameters { train, spikes, counts, refused };
            gpu.launch(kernel(train.words > 0), train.grid(DECODED_UNIT), &parameters)
        };
        match CHECKS {
            true => refuse_if(gpu.is_flagged(launch)?, train),
            false => launch(DevicePointer::NULL),
        }
    }

    fn kernels() -> Vec<Kernel> {
        if CHECKS { vec![] } else { [false, true].map(kernel).to_vec() }
    }
}

/// An element of a plain or a packed train.
trait Stored: Element {
    /// What a few steps add to the 32 counts of a row from `start`, summed in registers. `highest`
    /// follows how far above the coding's lowest a spike has been.
    fn sums(
        spikes: &[Self],
        train: &Train,
        steps: Range<usize>,
        row: usize,
        start: usize,
        highest: &mut [u8; 32],
    ) -> [i32; 32];
}

impl Stored for i8 {
    #[inline(always)]
    fn sums(
        spikes: &[i8],
        train: &Train,
        steps: Range<usize>,
        _: usize,
        start: usize,
        highest: &mut [u8; 32],
    ) -> [i32; 32] {
        let (mut sums, shift) = ([0i16; 32], u32::from(!train.is_unary));
        for step in steps {
            let (rest, padded) = (&spikes[step * train.width + start..], &mut [0; 32]);
            let some: &[i8; 32] = rest.first_chunk().unwrap_or_else(|| {
                padded[..rest.len()].copy_from_slice(rest);
                padded
            });
            for k in 0..32 {
                sums[k] = (sums[k] << shift).wrapping_add(some[k].into());
                highest[k] = highest[k].max((some[k] as u8).wrapping_add(train.is_signed.into()));
            }
        }
        array::from_fn(|k| sums[k].into())
    }
}

impl Stored for u32 {
    #[inline(always)]
    fn sums(
        words: &[u32],
        train: &Train,
        steps: Range<usize>,
        row: usize,
        start: usize,
        _: &mut [u8; 32],
    ) -> [i32; 32] {
        let stride = train.rows * train.words;
        let own = &words[row * train.words + start / 32..];
        let plus = sum_bits(own, train.planes() * stride, steps.clone(), train.is_unary);
        if !train.is_signed {
            return plus;
        }
        let minus = sum_bits(&own[stride..], 2 * stride, steps, train.is_unary);
        array::from_fn(|k| plus[k] - minus[k])
    }
}

/// Over one word of each step.
#[inline(always)]
fn sum_bits(words: &[u32], stride: usize, steps: Range<usize>, is_unary: bool) -> [i32; 32] {
    // The sum of count k is byte k / 8 of lane k % 8.
    let (mut lanes, shift) = ([0u32; 8], u32::from(!is_unary));
    for word in steps.map(|step| words[step * stride]) {
        lanes = array::from_fn(|k| (lanes[k] << shift) + (word >> k & 0x0101_0101));
    }
    // Otherwise the compiler lays out the loop to suit what follows.
    let (lanes, mut sums) = (black_box(lanes), [0; 32]);
    for (k, sum) in sums.iter_mut().enumerate() {
        *sum = (lanes[k % 8] >> (k / 8 * 8) & 0xff) as i32;
    }
    sums
}

/// Returns whether it met a spike that the coding does not have.
fn decode<S: Stored>(train: &Train, spikes: &[S], counts: &mut [i32], pool: &Pool) -> bool {
    let (steps, has_stray) = (train.steps as usize, AtomicBool::new(false));
    let size = TASK_COUNTS.div_ceil(steps).next_multiple_of(BLOCK);
    pool.for_each(tiles(counts, train.width, [size.div_ceil(train.width), size]), |mut tile| {
        for row in tile.rows() {
            let starts = tile.columns().step_by(BLOCK);
            for (first, counts) in starts.zip(tile.row(row).chunks_mut(BLOCK)) {
                for some in pieces(0..steps, STEPS_AT_ONCE) {
                    vectorized(
                        #[inline(always)]
                        || {
                            // A copy stays in registers.
                            let (train, (whole, rest)) =
                                (&{ *train }, counts.as_chunks_mut::<32>());
                            let (last, highest) = (first + 32 * whole.len(), &mut [0; 32]);
                            for (start, counts) in iter::zip((first..).step_by(32), whole) {
                                append(
                                    train,
                                    &some,
                                    S::sums(spikes, train, some.clone(), row, start, highest),
                                    counts,
                                );
                            }
                            if !rest.is_empty() {
                                append(
                                    train,
                                    &some,
                                    S::sums(spikes, train, some.clone(), row, last, highest),
                                    rest,
                                );
                            }
                            if highest.iter().fold(0, |most, &x| x.max(most)) > train.planes() as u8
                            {
                                has_stray.store(true, Relaxed);
                            }
                        },
                    );
                }
            }
        }
    });
    has_stray.into_inner()
}

/// Takes counts some steps further.
#[inline(always)]
fn append(train: &Train, steps: &Range<usize>, sums: [i32; 32], counts: &mut [i32]) {
    let (pairs, shift) = (iter::zip(counts, &sums), if train.is_unary { 0 } else { steps.len() });
    if steps.start == 0 {
        let above_sign = if train.is_twos_complement { 32 - steps.len() } else { 0 };
        pairs.for_each(|(count, &sum)| *count = sum << above_sign >> above_sign);
    } else {
        pairs.for_each(|(count, &sum)| {
            let wide = (i64::from(*count) << shift) + i64::from(sum);
            *count = wide.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        });
    }
}
