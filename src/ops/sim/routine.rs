//! A program in a plan.

use std::ops::Deref;

use once_cell::sync::OnceCell;
use serde::Deserialize;

use crate::dtype::DType;
use crate::error::Result;
use crate::program::cpu::{Compiled, Vectors};
use crate::program::{Count, Program};

#[derive(Deserialize)]
#[serde(transparent)]
pub struct Routine {
    program: Program,
    #[serde(skip)]
    compiled: OnceCell<(Compiled, Vec<Count<Compiled>>)>,
}

impl Deref for Routine {
    type Target = Program;

    fn deref(&self) -> &Program {
        &self.program
    }
}

impl Routine {
    /// As `split_counts` leaves it. Its last so many inputs never change, and are always as many.
    pub fn compiled(&self, rows: usize) -> Result<&(Compiled, Vec<Count<Compiled>>)> {
        let compile = |program: &Program| Compiled::new(program, Vectors::widest());
        self.compiled.get_or_try_init(|| {
            let (rest, counts) = self.split_counts(self.inputs.len() - rows);
            let counts = counts.into_iter().map(|Count { program, stream, mean }| {
                Ok(Count { program: compile(&program)?, stream, mean })
            });
            Ok((compile(&rest)?, counts.collect::<Result<_>>()?))
        })
    }

    /// Whether it is valid, and all that it reads and writes has this type.
    pub fn has_only(&self, real: DType) -> bool {
        let results = self.results().map(|value| self.dtype(value));
        let mut ports = self.scalars.iter().chain(&self.inputs).copied().chain(results);
        self.check().is_ok() && ports.all(|dtype| dtype == real)
    }
}
