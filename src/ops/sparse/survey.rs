//! Where the terms of a product go on a GPU, and the kernels that come before and after it if its
//! choice of kernel hangs on activity or its sums are exact.

use super::csr::DeviceCsr;
use super::product::{DeviceWeights, Product, all_types};
use super::spikes::DeviceSpikes;
use crate::cuda::{Gpu, Grid, Kernel, source};
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Device, DevicePointer, Output};

const THREADS: usize = 512;
/// Of a `Finding`.
const FINDING_WORDS: usize = 4;
/// Targets whose digits a block should have to clear, and spikes that it should have to read.
const BLOCK_TARGETS: usize = 4 * THREADS;
const BLOCK_SPIKES: usize = 16 * THREADS;

/// `When` in `kernels/sparse/sums.cuh`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum When {
    Always,
    Quiet,
    Busy,
}

/// `Destination` there.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Destination {
    sums: DevicePointer,
    digits: DevicePointer,
    count: usize,
    findings: DevicePointer,
    surveyors: u32,
    pub busy_from: f32,
    pub when: When,
}

impl Destination {
    pub fn new(sums: &Output<Device>) -> Self {
        Self {
            sums: sums.pointer(),
            digits: DevicePointer::NULL,
            count: sums.len(),
            findings: DevicePointer::NULL,
            surveyors: 0,
            busy_from: 0.0,
            when: When::Always,
        }
    }

    pub fn is_exact(&self) -> bool {
        self.digits.address() != 0
    }
}

/// A kernel that adds to a `Destination`. The last of its types is that of the sums.
pub fn adding(kernel: Kernel, is_exact: bool) -> Kernel {
    kernel.with_sizes(&[is_exact.into()])
}

/// Integers give the same sum in any order as they are.
pub fn each_adding(kernel: Kernel, sum: DType) -> impl Iterator<Item = Kernel> {
    let choices: &[_] = if sum == DType::I32 { &[false] } else { &[false, true] };
    choices.iter().map(move |&is_exact| adding(kernel, is_exact))
}

/// `Survey` in the kernel.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Survey {
    by_source: DeviceCsr,
    by_target: DeviceCsr,
    weights: DeviceWeights,
    spikes: DeviceSpikes,
    vectors: usize,
    pub to: Destination,
}

fn kernel(name: &'static str, [weight, _, sum]: [DType; 3]) -> Kernel {
    Kernel::new(source!("sparse/survey.cu"), name, &[weight, sum])
}

pub fn kernels() -> impl Iterator<Item = Kernel> {
    let types = || all_types().filter(|types| types[1] == DType::Bool);
    let finishes =
        types().filter(|types| types[2] != DType::I32).map(|types| kernel("finish", types));
    types().map(|types| kernel("survey", types)).chain(finishes)
}

impl Survey {
    /// Counts active entries if `by_source` is given, and prepares `digits` unless they are empty.
    pub fn launch(
        by_source: Option<&Product<Device>>,
        by_target: &Product<Device>,
        [sums, findings, digits]: [&Output<Device>; 3],
        gpu: &Gpu,
    ) -> Result<Self> {
        findings.expect_dtype(&[DType::U32])?;
        digits.expect_dtype(&[DType::U32])?;
        if digits.len() > 0 {
            sums.expect_dtype(&[DType::F32, DType::F64])?;
            digits.expect_len(4 * sums.len())?;
        }
        ensure!(findings.len() >= FINDING_WORDS, "a survey needs room for its findings");
        let spikes = by_target.spikes;
        let wanted = (digits.len() / 4)
            .div_ceil(BLOCK_TARGETS)
            .max((spikes.vectors * spikes.size).div_ceil(BLOCK_SPIKES));
        let blocks = wanted.min(findings.len() / FINDING_WORDS);
        let to = Destination {
            digits: digits.pointer(),
            findings: findings.pointer(),
            surveyors: blocks as u32,
            ..Destination::new(sums)
        };
        let survey = Self {
            by_source: by_source.map_or(DeviceCsr::NONE, |product| product.structure.on_device()),
            by_target: by_target.structure.on_device(),
            weights: by_target.weights(),
            spikes: spikes.on_device(),
            vectors: spikes.vectors,
            to,
        };
        gpu.launch(
            kernel("survey", by_target.types()),
            Grid::covering(blocks * THREADS, THREADS),
            &survey,
        )?;
        Ok(survey)
    }

    /// Adds exact sums to the result.
    pub fn finish(&self, types: [DType; 3], gpu: &Gpu) -> Result<()> {
        if !self.to.is_exact() {
            return Ok(());
        }
        let threads = self.to.count.min(gpu.multiprocessors() * 4 * THREADS);
        gpu.launch(kernel("finish", types), Grid::covering(threads, THREADS), self)
    }
}
