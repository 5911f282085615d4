//! All the steps of a network in one call.

use super::arguments::Arguments;
use super::{cpu, gpu};
use crate::cuda::{Gpu, Kernel};
use crate::dtype::with_type;
use crate::error::Result;
use crate::xla::{Call, Device, Host, Op, Pool};

pub struct Simulate;

impl Op for Simulate {
    const NAME: &'static str = "simulate";
    /// Under MPS, a conditional node of a graph may not hold a cooperative launch.
    const IS_CAPTURABLE: bool = false;

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let arguments = Arguments::new(call)?;
        with_type!(arguments.plan.real, T in [f32, f64] => cpu::run::<T>(arguments, pool))
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        gpu::run(&Arguments::new(call)?, gpu)
    }

    fn kernels() -> Vec<Kernel> {
        gpu::kernels()
    }
}
