//! A program, and how a loop over time feeds it. `Wiring` in `jax_ops/_scan/loop.py` explains that.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use once_cell::sync::OnceCell;
use serde::Deserialize;

use crate::cache::Cache;
use crate::cuda::Generated;
use crate::cuda::layout::dense_scan::MOST_PRODUCTS;
use crate::cuda::layout::scan::MOST_PERIOD;
use crate::error::{Error, Result, ensure};
use crate::program::cpu::{Compiled, Vectors};
use crate::program::{Program, Source};

const MOST_KEPT: usize = 256;

/// The inputs are the varying ones, the replayed ones, the results of products, and then the fixed
/// ones. The outputs are the stored ones, the next of the replayed, and the operands of products.
#[derive(Deserialize)]
pub struct Wiring {
    pub varying: usize,
    pub replayed: usize,
    pub products: usize,
    pub period: usize,
    pub saves: bool,
    /// The places in the state whose last values are results.
    pub kept: Vec<usize>,
    pub is_reversed: bool,
}

/// Gives the operands of products that need not wait for each other.
pub struct Stage {
    pub program: Program,
    pub products: Vec<usize>,
}

pub struct Recurrence {
    pub wiring: Wiring,
    /// This and the stages take the state as their last inputs.
    pub replay: Program,
    pub stages: Vec<Stage>,
    /// It follows the stages, and gives the next state and the stored outputs.
    pub step: Program,
    pub generated: OnceCell<Generated>,
    /// For each value of the attribute `tier`.
    compiled: [OnceCell<Vec<Compiled>>; 4],
}

impl Recurrence {
    pub fn parse(text: &[u8]) -> Result<Arc<Self>> {
        static KEPT: LazyLock<Cache<Vec<u8>, Arc<Recurrence>>> =
            LazyLock::new(|| Cache::new(MOST_KEPT));
        KEPT.get(text, || {
            let (program, wiring) = serde_json::from_slice(text)
                .map_err(|error| Error::invalid(format!("the program cannot be read: {error}")))?;
            Self::new(&program, wiring).map(Arc::new)
        })
    }

    pub fn new(program: &Program, wiring: Wiring) -> Result<Self> {
        program.check()?;
        let Wiring { varying, replayed, products, period, .. } = wiring;
        let fed = replayed.saturating_add(products);
        ensure!(
            fed <= program.outputs.len()
                && varying.saturating_add(fed) <= program.inputs.len()
                && products <= MOST_PRODUCTS
                && wiring.kept.iter().all(|&k| k < program.updates.len())
                && (1..=MOST_PERIOD).contains(&period),
            "the program does not fit its wiring"
        );
        let (stored, feeding) = program.outputs.split_at(program.outputs.len() - fed);
        let types = feeding.iter().map(|&value| program.dtype(value));
        ensure!(
            types.eq(program.inputs[varying..][..fed].iter().copied()),
            "an output must have the type of the input that it feeds"
        );
        let (next, operands) = feeding.split_at(replayed);
        let pure = program.without_updates();
        let waits_for = |program: &Program, products: &[usize]| {
            products.iter().any(|k| program.reads(Source::Input(varying + replayed + k)))
        };
        let (mut waiting, mut stages) = (Vec::from_iter(0..products), Vec::new());
        let replay = pure.with_outputs(next);
        let mut state = (program.inputs.len()..pure.inputs.len()).map(Source::Input);
        ensure!(
            !waits_for(&replay, &waiting) && !state.any(|source| replay.reads(source)),
            "a replay may read neither the state nor a product"
        );
        while !waiting.is_empty() {
            let is_ready = |&k: &usize| !waits_for(&pure.with_outputs(&[operands[k]]), &waiting);
            let (products, later): (Vec<_>, _) = waiting.iter().copied().partition(is_ready);
            ensure!(!products.is_empty(), "a product must not need its own result");
            let program = pure.with_outputs(&Vec::from_iter(products.iter().map(|&k| operands[k])));
            stages.push(Stage { program, products });
            waiting = later;
        }
        let (step, (generated, compiled)) = (program.with_outputs(stored), Default::default());
        Ok(Self { wiring, replay, stages, step, generated, compiled })
    }

    /// The places among the inputs of the replayed, the products' results, and the fixed.
    pub fn inputs(&self) -> [Range<usize>; 3] {
        let Wiring { varying, replayed, products, .. } = self.wiring;
        let (results, fixed) = (varying + replayed, varying + replayed + products);
        [varying..results, results..fixed, fixed..self.step.inputs.len()]
    }

    /// The step, the replay, and then the stages.
    pub fn compiled(&self, tier: usize) -> Result<&[Compiled]> {
        let vectors = [Vectors::widest(), None, Some(Vectors::Avx), Some(Vectors::Avx512)][tier];
        let stages = self.stages.iter().map(|stage| &stage.program);
        let programs = [&self.step, &self.replay].into_iter().chain(stages);
        let all = || programs.map(|program| Compiled::new(program, vectors)).collect();
        self.compiled[tier].get_or_try_init(all).map(Vec::as_slice)
    }
}
