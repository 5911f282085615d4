//! `input @ weights.T + bias`, where the weights are int8 values with a scale for each group.
//!
//! Given `k`, each row of a float input is first rounded to counts of its threshold, and its
//! product is multiplied by that. `k` and the bias are left out by passing them empty.

use super::arguments::Arguments;
use super::{cpu, launch};
use crate::cuda::{Gpu, Kernel};
use crate::error::Result;
use crate::xla::{Call, Device, Host, Op, Pool};

pub struct Linear;

impl Op for Linear {
    const NAME: &'static str = "int8_linear";

    fn cpu(call: Call<Host>, pool: &Pool) -> Result<()> {
        Arguments::new(call)?.map_or(Ok(()), |arguments| cpu::run(arguments, pool))
    }

    fn cuda(call: Call<Device>, gpu: &Gpu) -> Result<()> {
        Arguments::new(call)?.map_or(Ok(()), |arguments| launch::run(&arguments, gpu))
    }

    fn kernels() -> Vec<Kernel> {
        launch::kernels()
    }
}
