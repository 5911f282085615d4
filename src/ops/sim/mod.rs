//! The simulation engine: all the steps of a network in one call.

mod arguments;
mod assembler;
mod codegen;
mod cpu;
mod fusion;
mod interpreter;
mod launch;
mod links;
mod plan;
mod program;
mod real;
mod schedule;
mod signals;
mod tables;

use arguments::Arguments;

use crate::cuda::{Gpu, Kernel};
use crate::dtype::DType;
use crate::error::Result;
use crate::xla::{Call, Device, Host, Op, Pool};

pub struct Simulate;

impl Op for Simulate {
    const NAME: &'static str = "simulate";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        let arguments = Arguments::new(call)?;
        match arguments.real {
            DType::F32 => cpu::run::<f32>(arguments, pool),
            _ => cpu::run::<f64>(arguments, pool),
        }
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        launch::run(&Arguments::new(call)?, gpu)
    }

    fn kernels() -> Vec<Kernel> {
        launch::kernels()
    }
}
