//! A program in a plan.

use std::ops::Deref;

use once_cell::sync::OnceCell;
use serde::Deserialize;

use crate::dtype::DType;
use crate::error::Result;
use crate::program::Program;
use crate::program::cpu::{Compiled, Vectors};

#[derive(Deserialize)]
#[serde(transparent)]
pub struct Routine {
    program: Program,
    #[serde(skip)]
    compiled: OnceCell<Compiled>,
}

impl Deref for Routine {
    type Target = Program;

    fn deref(&self) -> &Program {
        &self.program
    }
}

impl Routine {
    pub fn compiled(&self) -> Result<&Compiled> {
        self.compiled.get_or_try_init(|| Compiled::new(self, Vectors::widest()))
    }

    /// Whether it is valid, and all that it reads and writes has this type.
    pub fn has_only(&self, real: DType) -> bool {
        let results = self.results().map(|value| self.dtype(value));
        let mut ports = self.scalars.iter().chain(&self.inputs).copied().chain(results);
        self.check().is_ok() && ports.all(|dtype| dtype == real)
    }
}
