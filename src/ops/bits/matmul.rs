//! `result[batch] = a[batch] @ b[batch].T` over the first `k` bits of each row.

use super::arguments::Arguments;
use super::{cpu, launch};
use crate::cuda::{Gpu, Kernel};
use crate::error::Result;
use crate::xla::{Call, Device, Host, Op, Pool};

pub struct Matmul;

impl Op for Matmul {
    const NAME: &'static str = "bit_matmul";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        cpu::run(Arguments::new(call)?, pool)
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        launch::run(&Arguments::new(call)?, gpu)
    }

    fn kernels() -> Vec<Kernel> {
        launch::kernels()
    }
}
