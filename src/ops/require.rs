//! Fails with a given message unless all of some bools are true. They are also its result, so that
//! what depends on them waits for it.

use crate::cuda::layout::require::UNIT;
use crate::cuda::{Gpu, Grid, Kernel, apply, source, twin};
use crate::dtype::{Bool, DType};
use crate::error::{Result, ensure};
use crate::ops::sparse::number::count_active;
use crate::xla::{Call, Device, DevicePointer, Host, Op, Output, Pool};

const THREADS: usize = 256;

pub struct Require;

#[apply(twin)]
struct Parameters {
    conditions: DevicePointer,
    count: usize,
    refused: DevicePointer,
}

fn kernel() -> Kernel {
    Kernel::new::<Parameters>(source!("require.cu"), "require", &[])
}

fn decide<'a, Memory>(
    call: Call<'a, Memory>,
    all_hold: impl FnOnce(Output<'a, Memory>) -> Result<bool>,
) -> Result<()> {
    let message = call.text("message");
    let ([], [conditions]) = call.buffers([], ["conditions"], 1)?;
    conditions.expect_dtype(&[DType::Bool])?;
    let holds = conditions.len() == 0 || all_hold(conditions)?;
    ensure!(holds, "{}", String::from_utf8_lossy(message));
    Ok(())
}

impl Op for Require {
    const NAME: &'static str = "require";
    const IS_CAPTURABLE: bool = false;

    fn cpu(call: Call<Host>, _: &Pool) -> Result<()> {
        decide(call, |conditions| {
            let conditions = conditions.into_slice::<Bool>()?;
            Ok(count_active(conditions) == conditions.len())
        })
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        decide(call, |conditions| {
            let (conditions, count) = (conditions.pointer(), conditions.len());
            let grid = Grid::covering(count.div_ceil(UNIT), THREADS);
            let launch =
                |refused| gpu.launch(kernel(), grid, &Parameters { conditions, count, refused });
            Ok(!gpu.is_flagged(launch)?)
        })
    }

    fn kernels() -> Vec<Kernel> {
        vec![kernel()]
    }
}
