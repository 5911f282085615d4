//! Where the terms of a product go on a GPU.

use crate::cuda::{Kernel, Start, Twin, apply, twin};
use crate::dtype::DType;
use crate::xla::{Device, DevicePointer, Output};

#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum When {
    Always,
    Quiet,
    Busy,
}

impl Twin for When {}

#[apply(twin)]
pub struct Gate {
    pub when: When,
    /// Thousandths of the spikes.
    pub busy_from: u32,
}

impl Gate {
    pub const OPEN: Self = Self { when: When::Always, busy_from: 0 };

    /// A scatter that shares the work with a gather follows it, and need not wait for it to end.
    pub fn start_of_scatter(&self) -> Start {
        if self.when == When::Quiet { Start::Early } else { Start::InOrder }
    }
}

#[apply(twin)]
pub struct Destination {
    pub sums: DevicePointer,
    pub digits: DevicePointer,
    pub count: usize,
    pub bounds: DevicePointer,
    pub bound_count: u32,
    pub gate: Gate,
    /// Whether this call launches another kernel after the one that is given this.
    pub is_followed: bool,
}

impl Destination {
    pub fn new(sums: &Output<Device>) -> Self {
        Self {
            sums: sums.pointer(),
            digits: DevicePointer::NULL,
            count: sums.len(),
            bounds: DevicePointer::NULL,
            bound_count: 0,
            gate: Gate::OPEN,
            is_followed: false,
        }
    }

    pub fn followed_if(self, is_followed: bool) -> Self {
        Self { is_followed: self.is_followed || is_followed, ..self }
    }

    /// The last argument of a kernel that adds to it.
    pub fn is_exact(&self) -> usize {
        usize::from(self.bound_count > 0)
    }
}

/// A kernel for each value of that argument. Integers give the same sum in any order as they are.
pub fn variants(sum: DType, kernel: impl Fn(usize) -> Kernel) -> impl Iterator<Item = Kernel> {
    (0..=usize::from(sum != DType::I32)).map(kernel)
}
