//! Moves a ring's current slot into an array of its own, and leaves zeros.

use std::iter;

use half::{bf16, f16};

use super::ring::{DeviceRing, Ring};
use crate::cuda::layout::arrivals::{DEPTH, THREADS};
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::{DType, Element, with_type};
use crate::error::Result;
use crate::xla::{Call, Device, DevicePointer, Host, MAX_AXIS, Op, Output, Pool};

pub struct Arrivals;

/// The ring's sums are updated in place.
fn arguments<Memory>(call: Call<Memory>) -> Result<(Ring<Memory>, [Output<Memory>; 2])> {
    use DType::*;
    let slots = call.size("slots", 1..=MAX_AXIS)?;
    let ([step], [sums, arrived]) = call.buffers(["step"], ["ring", "arrived"], 1)?;
    let ring = Ring::new(&sums, step, slots)?;
    sums.expect_dtype(&[F16, BF16, F32, F64, I32, I64])?;
    arrived.expect(sums.dtype(), ring.vectors * ring.targets)?;
    Ok((ring, [sums, arrived]))
}

#[apply(twin)]
struct Parameters {
    ring: DeviceRing,
    arrived: DevicePointer,
    blocks_per_vector: u32,
}

fn kernel(word: DType) -> Kernel {
    Kernel::new::<Parameters>(source!("synapse/arrivals.cu"), "take_arrivals", &[word])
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
        with_type!(outputs[0].dtype(), T in [f16, bf16, f32, f64, i32, i64] => take::<T>(ring, outputs))
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let (ring, [sums, arrived]) = arguments(call)?;
        let blocks = ring.targets.div_ceil(DEPTH * THREADS);
        let parameters = Parameters {
            ring: ring.on_device(&sums),
            arrived: arrived.pointer(),
            blocks_per_vector: blocks as u32,
        };
        let grid = Grid::new(ring.vectors * blocks, THREADS);
        gpu.launch(kernel(sums.dtype().unsigned()), grid, &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        [DType::U16, DType::U32, DType::U64].map(kernel).to_vec()
    }
}
