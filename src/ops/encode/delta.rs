//! Delta modulation: a level follows each signal, one threshold a spike.

use std::iter;

use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::{DType, with_type};
use crate::error::Result;
use crate::real::Real;
use crate::simd::vectorized;
use crate::xla::{Call, Device, DevicePointer, Host, Input, Op, Output, Pool};

const THREADS: usize = 64;

/// Channels whose levels the CPU keeps at a time.
const BLOCK: usize = 1024;

pub struct Delta;

struct Arguments<'a, Memory> {
    x: Input<'a, Memory>,
    thresholds: Input<'a, Memory>,
    spikes: Output<'a, Memory>,
    steps: usize,
    channels: usize,
}

impl<'a, Memory> Arguments<'a, Memory> {
    /// `None` if there are no values.
    fn new(call: Call<'a, Memory>) -> Result<Option<Self>> {
        let ([x, thresholds], [spikes]) = call.buffers(["x", "thresholds"], ["spikes"], 0)?;
        let (steps, channels) = x.vectors()?;
        x.expect_dtype(&DType::REALS)?;
        thresholds.expect(x.dtype(), channels)?;
        spikes.expect(DType::I8, x.len())?;
        Ok((x.len() > 0).then_some(Self { x, thresholds, spikes, steps, channels }))
    }
}

#[apply(twin)]
struct Parameters {
    x: DevicePointer,
    thresholds: DevicePointer,
    spikes: DevicePointer,
    steps: usize,
    channels: usize,
}

fn kernel(real: DType) -> Kernel {
    Kernel::new::<Parameters>(source!("encode/delta.cu"), "delta", &[real])
}

impl Op for Delta {
    const NAME: &'static str = "delta_code";

    fn cpu(call: Call<Host>, _: &Pool) -> Result<()> {
        let Some(arguments) = Arguments::new(call)? else { return Ok(()) };
        with_type!(arguments.x.dtype(), R in [f32, f64] => arguments.run::<R>())
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let Some(Arguments { x, thresholds, spikes, steps, channels }) = Arguments::new(call)?
        else {
            return Ok(());
        };
        let parameters = Parameters {
            x: x.pointer(),
            thresholds: thresholds.pointer(),
            spikes: spikes.pointer(),
            steps,
            channels,
        };
        gpu.launch(kernel(x.dtype()), Grid::covering(channels, THREADS), &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        DType::REALS.map(kernel).to_vec()
    }
}

impl Arguments<'_, Host> {
    fn run<R: Real>(self) -> Result<()> {
        let (x, spikes) = (self.x.slice::<R>()?, self.spikes.into_slice::<i8>()?);
        for (block, thresholds) in self.thresholds.slice::<R>()?.chunks(BLOCK).enumerate() {
            let first = block * BLOCK;
            let mut levels = [R::zero(); BLOCK];
            iter::zip(&mut levels, &x[first..]).for_each(|(level, &value)| *level = value);
            for (x, spikes) in iter::zip(x.chunks(self.channels), spikes.chunks_mut(self.channels))
            {
                let channels = iter::zip(&mut levels, thresholds)
                    .zip(iter::zip(&x[first..], &mut spikes[first..]));
                vectorized(
                    #[inline(always)]
                    || {
                        for ((level, &threshold), (&value, spike)) in channels {
                            let (up, down) =
                                (value - *level >= threshold, *level - value >= threshold);
                            let step_if = |is_taken| if is_taken { threshold } else { R::zero() };
                            *level = *level + (step_if(up) - step_if(down));
                            *spike = i8::from(up) - i8::from(down);
                        }
                    },
                );
            }
        }
        Ok(())
    }
}
