//! Counts to spike trains. Counts outside `low..=high` saturate.

use std::iter;

use super::train::{TASK_COUNTS, Train};
use crate::cuda::{Gpu, Kernel, source};
use crate::dtype::{DType, Element, with_type};
use crate::error::{Result, ensure};
use crate::simd::{gather_bits, vectorized};
use crate::xla::{Call, Device, DevicePointer, Host, Input, Op, Output, Pool};

const UNIT: usize = 16;
const COUNTS: [DType; 3] = [DType::I8, DType::I16, DType::I32];

pub struct Encode;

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

/// `Encode` and `EncodePacked` in the kernels.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    train: Train,
    counts: DevicePointer,
    spikes: DevicePointer,
    range: [i32; 2],
}

fn kernel(count: DType, is_packed: bool) -> Kernel {
    match is_packed {
        true => Kernel::new(source!("encode/encode_packed.cu"), "encode_packed", &[count]),
        false => Kernel::new(source!("encode/encode.cu"), "encode", &[count]),
    }
}

impl Op for Encode {
    const NAME: &'static str = "encode_spikes";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let Some(arguments) = Arguments::new(call)? else { return Ok(()) };
        with_type!(arguments.counts.dtype(), C in [i8, i16, i32] => arguments.run::<C>(pool))
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Some(Arguments { train, counts, spikes, range }) = Arguments::new(call)? else {
            return Ok(());
        };
        let parameters =
            Parameters { train, counts: counts.pointer(), spikes: spikes.pointer(), range };
        gpu.launch(kernel(counts.dtype(), train.words > 0), train.grid(UNIT), &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        COUNTS.into_iter().flat_map(|count| [kernel(count, false), kernel(count, true)]).collect()
    }
}

impl Arguments<'_, Host> {
    fn run<C: Element + Into<i32>>(self, pool: &Pool) -> Result<()> {
        let (train, range, counts) = (self.train, self.range, self.counts.slice::<C>()?);
        if train.words == 0 {
            let spikes = self.spikes.into_slice::<i8>()?;
            pool.for_each_piece(spikes, train.width, TASK_COUNTS, |step, start, spikes| {
                vectorized(
                    #[inline(always)]
                    || fill_step(&train, range, step, &counts[start..], spikes),
                );
            });
            return Ok(());
        }

        let words = self.spikes.into_slice::<u32>()?;
        pool.for_each_piece(words, train.words, TASK_COUNTS / 32, |line, start, words| {
            let (plane, row) = (line / train.rows, line % train.rows);
            let step = plane / train.planes();
            // Narrowing the range to one sign leaves the spikes of this plane.
            let range = match (train.is_signed, plane % 2) {
                (false, _) => range,
                (true, 0) => [0, range[1]],
                (true, _) => [range[0], 0],
            };
            let counts = &counts[row * train.width..][start * 32..train.width];
            vectorized(
                #[inline(always)]
                || {
                    for (words, counts) in iter::zip(words.chunks_mut(16), counts.chunks(512)) {
                        let mut spikes = [[0; 32]; 16];
                        fill_step(&train, range, step, counts, spikes.as_flattened_mut());
                        iter::zip(words, &spikes)
                            .for_each(|(word, spikes)| *word = to_word(spikes));
                    }
                },
            );
        });
        Ok(())
    }
}

#[inline(always)]
fn to_word(spikes: &[i8; 32]) -> u32 {
    let bytes =
        spikes.as_chunks::<8>().0.iter().map(|eight| gather_bits(eight.map(|spike| spike as u8)));
    bytes.enumerate().fold(0, |word, (i, byte)| word | u32::from(byte) << (8 * i))
}

/// Writes the spikes of one step, as far as both slices go.
#[inline(always)]
fn fill_step<C: Element + Into<i32>>(
    train: &Train,
    [low, high]: [i32; 2],
    step: usize,
    counts: &[C],
    spikes: &mut [i8],
) {
    let bit = train.steps - 1 - step as u32;
    for (spike, &count) in iter::zip(spikes, counts) {
        let count = count.into().max(low).min(high);
        *spike = if train.is_twos_complement {
            (count >> bit.min(31) & 1) as i8
        } else if train.is_unary {
            count.signum() as i8 * i8::from(count.unsigned_abs() > step as u32)
        } else {
            count.signum() as i8 * (count.unsigned_abs().unbounded_shr(bit) & 1) as i8
        };
    }
}
