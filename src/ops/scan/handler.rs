//! Runs a program for many steps, on elements that meet only in dense products, if at all.

use super::arguments::Arguments;
use super::{cpu, launch};
use crate::cuda::{Gpu, Kernel};
use crate::dtype::{DType, with_type};
use crate::error::Result;
use crate::xla::{Call, Device, Host, Op, Pool};

pub struct Scan<const IS_DENSE: bool>;

impl<const IS_DENSE: bool> Op for Scan<IS_DENSE> {
    const NAME: &'static str = if IS_DENSE { "scan_dense" } else { "scan_elementwise" };
    /// Under MPS, a conditional node of a graph may not hold a cooperative launch.
    const IS_CAPTURABLE: bool = !IS_DENSE;

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let tier = call.size("tier", 0..=3)?;
        let arguments = Arguments::new(call, IS_DENSE)?;
        let real = arguments.matrices.first().map_or(DType::F32, |matrix| matrix.dtype());
        with_type!(real, T in [f32, f64] => cpu::run::<T, { 64 / size_of::<T>() }>(arguments, tier, pool))
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let (is_exact, arguments) = (call.flag("is_exact")?, Arguments::new(call, IS_DENSE)?);
        match IS_DENSE {
            true => launch::dense(&arguments, is_exact, gpu),
            false => launch::elementwise(&arguments, gpu),
        }
    }

    fn kernels() -> Vec<Kernel> {
        if IS_DENSE { launch::dense_kernels() } else { launch::elementwise_kernels() }
    }
}
