//! The moments of windows of rows, by segment.

use half::{bf16, f16};

use super::arguments::Arguments;
use super::{cpu, launch};
use crate::cuda::{Gpu, Kernel};
use crate::dtype::{RealOf, with_type};
use crate::error::Result;
use crate::xla::{Call, Device, Host, Op, Pool};

pub struct Moments;

impl Op for Moments {
    const NAME: &'static str = "moments";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let arguments = Arguments::new(call)?;
        with_type!(arguments.data.dtype(), T in [f32, f64, f16, bf16, i16, u16] => {
            cpu::run::<T, RealOf<T>>(arguments, pool)
        })
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let chunk = call.size("chunk", 1..=1 << 20)?;
        launch::run(&Arguments::new(call)?, chunk, gpu)
    }

    fn kernels() -> Vec<Kernel> {
        launch::kernels()
    }
}
