//! Counts to spike trains.

use std::iter;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::train::{TASK_COUNTS, Train};
use crate::cuda::layout::trains::ENCODED_UNIT;
use crate::cuda::{Gpu, Kernel, apply, source, twin};
use crate::dtype::{DType, Element, with_type};
use crate::error::{Result, ensure};
use crate::ops::pieces::pieces;
use crate::simd::{top_bits, vectorized};
use crate::xla::{Call, Device, DevicePointer, Host, Input, Op, Output, Pool, Tile, tiles};

const COUNTS: [DType; 3] = [DType::I8, DType::I16, DType::I32];

/// Counts that stay in the first cache while a CPU thread takes them through eight steps.
const BLOCK: usize = 4096;

/// A count outside `low..=high` is an error if it `CHECKS`, and otherwise saturates.
pub struct Encode<const CHECKS: bool>;

struct Arguments<'a, Memory> {
    train: Train,
    counts: Input<'a, Memory>,
    spikes: Output<'a, Memory>,
    range: [i32; 2],
}

impl<'a, Memory> Arguments<'a, Memory> {
    /// `None` if there are no counts.
    fn new(call: Call<'a, Memory>) -> Result<Option<Self>> {
        let (train, low, high) =
            (Train::coded(&call)?, call.integer("low")?, call.integer("high")?);
        ensure!(low <= 0 && 0 <= high, "low and high must enclose 0, got {low} and {high}");
        let range = [low.max(i32::MIN.into()) as i32, high.min(i32::MAX.into()) as i32];
        let ([counts], [spikes]) = call.buffers(["counts"], ["spikes"], 0)?;
        counts.expect_dtype(&COUNTS)?;
        Ok(train.laid_out(&counts, &spikes)?.map(|train| Self { train, counts, spikes, range }))
    }
}

#[apply(twin)]
struct Parameters {
    train: Train,
    counts: DevicePointer,
    spikes: DevicePointer,
    low: i32,
    high: i32,
    refused: DevicePointer,
}

fn kernel(count: DType, is_packed: bool) -> Kernel {
    match is_packed {
        true => {
            Kernel::new::<Parameters>(source!("encode/encode_packed.cu"), "encode_packed", &[count])
        }
        false => Kernel::new::<Parameters>(source!("encode/encode.cu"), "encode", &[count]),
    }
}

fn refuse_if(overflows: bool, train: Train, [low, high]: [i32; 2]) -> Result<()> {
    ensure!(
        !overflows,
        "counts must be from {low} to {high}, which is what {} steps of this coding hold. Give \
         more steps, or overflow=\"saturate\"",
        train.steps
    );
    Ok(())
}

impl<const CHECKS: bool> Op for Encode<CHECKS> {
    const NAME: &'static str = if CHECKS { "encode_spikes_checked" } else { "encode_spikes" };
    const IS_CAPTURABLE: bool = !CHECKS;

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Some(arguments) = Arguments::new(call)? else { return Ok(()) };
        let (train, range, overflows) = (arguments.train, arguments.range, AtomicBool::new(false));
        with_type!(arguments.counts.dtype(), C in [i8, i16, i32] => arguments.run::<C>(&overflows, pool))?;
        refuse_if(CHECKS && overflows.into_inner(), train, range)
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Some(Arguments { train, counts, spikes, range }) = Arguments::new(call)? else {
            return Ok(());
        };
        let kernel = kernel(counts.dtype(), train.words > 0);
        let (counts, spikes) = (counts.pointer(), spikes.pointer());
        let launch = |refused| {
            gpu.launch(
                kernel,
                train.grid(ENCODED_UNIT),
                &Parameters { train, counts, spikes, low: range[0], high: range[1], refused },
            )
        };
        match CHECKS {
            true => refuse_if(gpu.is_flagged(launch)?, train, range),
            false => launch(DevicePointer::NULL),
        }
    }

    fn kernels() -> Vec<Kernel> {
        let own = COUNTS.into_iter().filter(|_| !CHECKS);
        own.flat_map(|count| [kernel(count, false), kernel(count, true)]).collect()
    }
}

impl Arguments<'_, Host> {
    fn run<C: Element + Ord + Into<i32>>(self, overflows: &AtomicBool, pool: &Pool) -> Result<()> {
        let (train, counts) = (self.train, self.counts.slice::<C>()?);
        let (block, planes) = (train.width.min(BLOCK), train.planes());
        let steps = TASK_COUNTS.div_ceil(train.rows * block).next_multiple_of(8);
        let blocks = (TASK_COUNTS / BLOCK).div_ceil(steps.min(train.steps as usize));
        if train.words == 0 {
            let spikes = self.spikes.into_slice()?;
            pool.for_each(tiles(spikes, train.width, [steps, blocks * BLOCK]), |tile| {
                vectorized(
                    #[inline(always)]
                    || Staged::new(train, self.range, overflows).write_plain(counts, tile),
                );
            });
            return Ok(());
        }
        let (words, shape) = (self.spikes.into_slice()?, [steps * planes, blocks * BLOCK / 32]);
        pool.for_each(tiles(words, train.rows * train.words, shape), |tile| {
            vectorized(
                #[inline(always)]
                || Staged::new(train, self.range, overflows).write_packed(counts, tile),
            );
        });
        Ok(())
    }
}

/// Eight steps of a block of counts. As on a GPU, those of a count are one byte.
struct Staged<'a> {
    train: Train,
    range: [i32; 2],
    overflows: &'a AtomicBool,
    /// The first step is the top bit.
    bytes: [u8; BLOCK],
    /// What a spike is: 1 or -1.
    signs: [u8; BLOCK],
}

impl<'a> Staged<'a> {
    #[inline(always)]
    fn new(train: Train, range: [i32; 2], overflows: &'a AtomicBool) -> Self {
        Self { train, range, overflows, bytes: [0; BLOCK], signs: [0; BLOCK] }
    }

    /// Takes the steps from `step`, of counts that lie from `place` in the block.
    #[inline(always)]
    fn load<C: Element + Ord + Into<i32>>(&mut self, step: usize, counts: &[C], place: usize) {
        let (train, [low, high], step) = (self.train, self.range, step as u32);
        if step == 0 {
            let widen = |(least, most): (C, C), &count: &C| (least.min(count), most.max(count));
            let (least, most) = counts.iter().fold(Default::default(), widen);
            if least.into() < low || most.into() > high {
                self.overflows.store(true, Relaxed);
            }
        }
        let left = train.steps - step;
        let (down, up) = (left.saturating_sub(8), 8u32.saturating_sub(left));
        let staged = iter::zip(&mut self.bytes[place..], &mut self.signs[place..]);
        let staged = staged.zip(counts.iter().map(|&count| count.into().max(low).min(high)));
        let sign = |count: i32| (count >> 31 | 1) as u8;
        if train.is_twos_complement {
            for ((byte, own), count) in staged {
                (*byte, *own) = ((count >> down.min(31) << up) as u8, 1);
            }
        } else if train.is_unary {
            for ((byte, own), count) in staged {
                let spikes = count.unsigned_abs().saturating_sub(step).min(8);
                (*byte, *own) = ((0xff00u32 >> spikes) as u8, sign(count));
            }
        } else {
            for ((byte, own), count) in staged {
                (*byte, *own) =
                    ((count.unsigned_abs().unbounded_shr(down) << up) as u8, sign(count));
            }
        }
    }

    /// The tile's rows are steps.
    #[inline(always)]
    fn write_plain<C: Element + Ord + Into<i32>>(&mut self, counts: &[C], mut tile: Tile<i8>) {
        let first = tile.columns().start;
        for block in pieces(tile.columns(), BLOCK) {
            for steps in pieces(tile.rows(), 8) {
                self.load(steps.start, &counts[block.clone()], 0);
                for (k, step) in steps.enumerate() {
                    let spikes = &mut tile.row(step)[block.start - first..];
                    for ((spike, byte), &sign) in
                        spikes.iter_mut().zip(&self.bytes).zip(&self.signs)
                    {
                        *spike = if byte & 0x80 >> k != 0 { sign as i8 } else { 0 };
                    }
                }
            }
        }
    }

    /// The tile's rows are the planes of steps, and its columns are the words of all rows.
    #[inline(always)]
    fn write_packed<C: Element + Ord + Into<i32>>(&mut self, counts: &[C], mut tile: Tile<u32>) {
        let (Train { width, words, .. }, planes) = (self.train, self.train.planes());
        let (first, mut negative) = (tile.columns().start, [0; BLOCK / 32]);
        for block in pieces(tile.columns(), BLOCK / 32) {
            for lines in pieces(tile.rows(), 8 * planes) {
                self.bytes[..32 * block.len()].fill(0);
                for row in block.start / words..block.end.div_ceil(words) {
                    let (start, end) = (block.start.max(row * words), block.end - row * words);
                    let own =
                        &counts[row * width..][32 * (start - row * words)..width.min(32 * end)];
                    self.load(lines.start / planes, own, 32 * (start - block.start));
                }
                for (word, signs) in
                    iter::zip(&mut negative[..block.len()], self.signs.as_chunks::<32>().0)
                {
                    *word = top_bits(signs) as u32;
                }
                for line in lines.step_by(planes) {
                    let mut fired = [0; BLOCK / 32];
                    let bytes = self.bytes.as_chunks_mut::<32>().0;
                    for (word, bytes) in iter::zip(&mut fired[..block.len()], bytes) {
                        *word = top_bits(bytes) as u32;
                        bytes.iter_mut().for_each(|byte| *byte <<= 1);
                    }
                    for (line, flip) in iter::zip(line.., &[!0, 0][..planes]) {
                        let words = tile.row(line)[block.start - first..].iter_mut();
                        for ((word, fired), negative) in words.zip(&fired).zip(&negative) {
                            *word = fired & (negative ^ flip);
                        }
                    }
                }
            }
        }
    }
}
