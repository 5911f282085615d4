//! All the steps of a network in one call.

use super::arguments::Arguments;
use super::{cpu, launch};
use crate::cuda::{Gpu, Kernel};
use crate::dtype::with_type;
use crate::error::Result;
use crate::xla::{Call, Device, Host, Op, Pool};

pub struct Simulate;

impl Op for Simulate {
    const NAME: &'static str = "simulate";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let arguments = Arguments::new(call)?;
        with_type!(arguments.real, T in [f32, f64] => cpu::run::<T>(arguments, pool))
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        launch::run(&Arguments::new(call)?, gpu)
    }

    fn kernels() -> Vec<Kernel> {
        launch::kernels()
    }
}
