//! Runs a program for many steps.

use super::arguments::Arguments;
use super::{cpu, gpu};
use crate::cuda::{Gpu, Kernel};
use crate::error::Result;
use crate::xla::{Call, Device, Host, Op, Pool};

/// On elements that never meet.
pub struct Elementwise;

impl Op for Elementwise {
    const NAME: &'static str = "scan_elementwise";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        cpu::run(call.size("tier", 0..=3)?, Arguments::new(call, false)?, pool)
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        gpu::elementwise::run(&Arguments::new(call, false)?, gpu)
    }

    fn kernels() -> Vec<Kernel> {
        gpu::elementwise::kernels()
    }
}

/// On neurons that meet in dense or sparse products.
pub struct Coupled;

impl Op for Coupled {
    const NAME: &'static str = "scan_coupled";
    /// Under MPS, a conditional node of a graph may not hold a cooperative launch.
    const IS_CAPTURABLE: bool = false;

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        cpu::run(call.size("tier", 0..=3)?, Arguments::new(call, true)?, pool)
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let (is_plain, arguments) = (call.size("tier", 0..=3)? == 1, Arguments::new(call, true)?);
        match arguments.recurrence.wiring.rings.is_empty() {
            true => gpu::dense::run(&arguments, gpu),
            false => gpu::sparse::run(&arguments, is_plain, gpu),
        }
    }

    fn kernels() -> Vec<Kernel> {
        [gpu::dense::kernels(), gpu::sparse::kernels()].concat()
    }
}
