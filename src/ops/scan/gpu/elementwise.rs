//! Launches `kernels/scan/elementwise.cu`.

use super::arrays::{Arrays, arrays};
use super::codegen::generate;
use crate::cuda::layout::scan::THREADS;
use crate::cuda::{Generated, Gpu, Grid, Kernel, source};
use crate::error::Result;
use crate::ops::scan::arguments::Arguments;
use crate::ops::scan::recurrence::Recurrence;
use crate::ops::scan::wiring::Wiring;
use crate::program::cuda;
use crate::xla::Device;

fn kernel(width: usize, generated: Generated) -> Kernel {
    let kernel = Kernel::new::<Arrays>(source!("scan/elementwise.cu"), "elementwise", &[]);
    kernel.with_sizes(&[width]).with_generated(generated)
}

pub fn run(arguments: &Arguments<Device>, gpu: &Gpu) -> Result<()> {
    let ((parameters, generated, is_aligned), elements) = (arrays(arguments), arguments.elements);
    // More elements to a thread take fewer instructions, if the GPU is still full. A replay leaves
    // fewer registers for them.
    let is_full = elements >= 4 * 1024 * gpu.multiprocessors();
    let most = if arguments.recurrence.wiring.replayed > 0 { 2 } else { 4 };
    let width = if is_aligned && elements.is_multiple_of(most) && is_full { most } else { 1 };
    gpu.launch(kernel(width, generated), Grid::covering(elements / width, THREADS), &parameters)
}

pub fn kernels() -> Vec<Kernel> {
    let wiring = Wiring { varying: 9, period: 1, ..Wiring::default() };
    let recurrence = Recurrence::new(&cuda::sample_program(), wiring).expect("the sample is valid");
    [1, 2, 4].map(|width| kernel(width, generate(&recurrence))).to_vec()
}
