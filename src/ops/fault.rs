//! Fails on request, so that tests can follow a panic or a CUDA error all the way to Python.

use crate::cuda::{Gpu, Grid, Kernel, source};
use crate::dtype::DType;
use crate::error::Result;
use crate::xla::{Call, Device, DevicePointer, Host, Op, Pool};

pub struct Fault;

/// `Fault` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    output: DevicePointer,
    index: i64,
}

fn kernel() -> Kernel {
    Kernel::new(source!("fault.cu"), "fault", &[DType::F32])
}

impl Op for Fault {
    const NAME: &'static str = "fault";

    /// Panics in the last of `size` tasks.
    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let size = call.integer("size")? as usize;
        pool.for_each(0..size, |task| assert!(task + 1 < size, "asked to fail"));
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
