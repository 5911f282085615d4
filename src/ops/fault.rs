//! Fails on request, so that tests on a GPU can follow a panic or a CUDA error to Python, and
//! see that a sanitizer is looking.

use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::DType;
use crate::error::Result;
use crate::xla::{Call, Device, DevicePointer, Host, Op, Pool};

pub struct Fault;

#[apply(twin)]
struct Parameters {
    output: DevicePointer,
    index: i64,
}

fn kernel() -> Kernel {
    Kernel::new::<Parameters>(source!("fault.cu"), "fault", &[DType::F32])
}

impl Op for Fault {
    const NAME: &'static str = "fault";

    fn cpu(_: Call<Host>, _: &Pool) -> Result<()> {
        Ok(())
    }

    /// Launches a block of `size` threads that write `output[index]`. A negative size panics.
    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        let threads = usize::try_from(call.integer("size")?).expect("asked to fail");
        let index = call.integer("index")?;
        let ([], [output]) = call.buffers([], ["output"], 0)?;
        let parameters = Parameters { output: output.pointer(), index };
        gpu.launch(kernel(), Grid::new(1, threads), &parameters)
    }

    fn kernels() -> Vec<Kernel> {
        vec![kernel()]
    }
}
