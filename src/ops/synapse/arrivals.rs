//! Moves a ring's current slot into an array of its own, and leaves zeros.

use std::iter;

use half::{bf16, f16};

use super::ring::{DeviceRing, Ring};
use crate::cuda::{Gpu, Grid, Kernel, source};
use crate::dtype::{DType, Element};
use crate::error::Result;
use crate::ops::sparse::csr::MAX_AXIS;
use crate::xla::{Call, Device, DevicePointer, Host, Op, Output, Pool};

const THREADS: usize = 256;
/// Targets that a thread takes.
const DEPTH: usize = 4;

/// The GPU moves values as these, by their size.
const WORDS: [DType; 3] = [DType::U16, DType::U32, DType::U64];

pub struct Arrivals;

/// The ring's sums are updated in place.
fn arguments<Memory>(call: Call<Memory>) -> Result<(Ring<Memory>, [Output<Memory>; 2])> {
    use DType::*;
    let slots = call.size("slots", 1..=MAX_AXIS)?;
    let ([step], [sums, arrived]) = call.buffers(["step"], ["ring", "arrived"], 1)?;
    let ring = Ring::new(&sums, step, slots)?;
    sums.expect_dtype(&[F16, BF16, F32, F64, I32, I64])?;
    arrived.expect_dtype(&[sums.dtype()])?;
    arrived.expect_len(ring.vectors * ring.targets)?;
    Ok((ring, [sums, arrived]))
}

/// `Arrivals` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    ring: DeviceRing,
    arrived: DevicePointer,
    blocks_per_vector: u32,
}

fn kernel(word: DType) -> Kernel {
    Kernel::new(source!("synapse/arrivals.cu"), "take_arrivals", &[word])
}

fn take<T: Element>(ring: Ring<Host>, [sums, arrived]: [Output<Host>; 2]) -> Result<()> {
    let now = ring.clock()?;
    let rings = sums.into_slice::<T>()?.chunks_mut(ring.slots * ring.targets);
    for (vector, (sums, arrived)) in
        iter::zip(rings, arrived.into_slice()?.chunks_mut(ring.targets)).enumerate()
    {
        let slot = &mut sums[now(vector) * ring.targets..][..ring.targets];
        arrived.copy_from_slice(slot);
        slot.fill(T::default());
    }
    Ok(())
}

impl Op for Arrivals {
    const NAME: &'static str = "take_arrivals";

    fn cpu(call: Call<Host>, _: &Pool) -> Result<()> {
        let (ring, outputs) = arguments(call)?;
        match outputs[0].dtype() {
            DType::F16 => take::<f16>(ring, outputs),
            DType::BF16 => take::<bf16>(ring, outputs),
            DType::F32 => take::<f32>(ring, outputs),
            DType::F64 => take::<f64>(ring, outputs),
            DType::I32 => take::<i32>(ring, outputs),
            _ => take::<i64>(ring, outputs),
        }
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let (ring, [sums, arrived]) = arguments(call)?;
        let blocks = ring.targets.div_ceil(DEPTH * THREADS);
        let parameters = Parameters {
            ring: ring.on_device(&sums),
            arrived: arrived.pointer(),
            blocks_per_vector: blocks as u32,
        };
        let word = WORDS[sums.dtype().size().ilog2() as usize - 1];
        let grid = Grid::covering(ring.vectors * blocks * THREADS, THREADS);
        gpu.launch(kernel(word), grid, &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        WORDS.map(kernel).to_vec()
    }
}
