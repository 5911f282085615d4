//! A program, cut into the stages between its transfers.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use once_cell::sync::OnceCell;

use super::wiring::{Kind, Ring, Transfer, Wiring};
use crate::cache::Cache;
use crate::cuda::Generated;
use crate::cuda::layout::scan::{MOST_PERIOD, MOST_TRANSFERS};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};
use crate::program::cpu::{Compiled, Vectors};
use crate::program::{Program, Source};
use crate::xla::MAX_AXIS;

const MOST_KEPT: usize = 256;

/// Gives the operands of transfers that need not wait for each other.
pub struct Stage {
    pub program: Program,
    pub transfers: Vec<usize>,
}

pub struct Recurrence {
    pub wiring: Wiring,
    /// Of all transfers.
    pub real: DType,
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
        let Wiring { varying, replayed, period, ref transfers, ref rings, .. } = wiring;
        let (results, operands) = (wiring.total(Kind::results), wiring.total(Kind::operands));
        let fits = |transfer: &Transfer| match transfer.kind {
            Kind::Multiply => rings.is_empty(),
            kind => {
                let is_forward = matches!(kind, Kind::Deliver | Kind::Take);
                transfer.ring < rings.len() && is_forward != wiring.is_reversed
            }
        };
        let has_size =
            |ring: &Ring| (1..=MAX_AXIS).contains(&ring.slots.saturating_mul(ring.targets));
        ensure!(
            replayed.saturating_add(operands) <= program.outputs.len()
                && varying.saturating_add(replayed + results) <= program.inputs.len()
                && rings.len() <= transfers.len()
                && transfers.len() <= MOST_TRANSFERS
                && transfers.iter().all(fits)
                && rings.iter().all(|ring| has_size(ring) && (!ring.is_private || ring.slots == 2))
                && wiring.kept.iter().all(|&k| k < program.updates.len())
                && (1..=MOST_PERIOD).contains(&period),
            "the program does not fit its wiring"
        );
        let (stored, feeding) =
            program.outputs.split_at(program.outputs.len() - replayed - operands);
        let (next, operands) = feeding.split_at(replayed);
        let (of_next, of_results) =
            program.inputs[varying..][..replayed + results].split_at(replayed);
        let types = |values: &[usize]| Vec::from_iter(values.iter().map(|&x| program.dtype(x)));
        let exchanged = [&types(operands), of_results].concat();
        let real = exchanged.first().copied().unwrap_or(DType::F32);
        ensure!(
            types(next) == of_next && exchanged.iter().all(|&x| x == real),
            "an output must have the type of the input that it feeds"
        );
        let pure = program.without_updates();
        let waits_for = |program: &Program, transfer: usize| {
            let mut results = wiring.places(transfer, Kind::results);
            results.any(|k| program.reads(Source::Input(varying + replayed + k)))
        };
        let operands_of = |transfers: &[usize]| {
            let places = transfers.iter().flat_map(|&k| wiring.places(k, Kind::operands));
            pure.with_outputs(&Vec::from_iter(places.map(|k| operands[k])))
        };
        let (mut waiting, mut stages) = (Vec::from_iter(0..transfers.len()), Vec::new());
        let replay = pure.with_outputs(next);
        let mut state = (program.inputs.len()..pure.inputs.len()).map(Source::Input);
        ensure!(
            !waiting.iter().any(|&k| waits_for(&replay, k)) && !state.any(|x| replay.reads(x)),
            "a replay may read neither the state nor a product"
        );
        while !waiting.is_empty() {
            let is_ready = |&k: &usize| {
                let program = operands_of(&[k]);
                let is_before = |other: usize| other < k && wiring.follows(other, k);
                !waiting.iter().any(|&other| waits_for(&program, other) || is_before(other))
            };
            let (transfers, later): (Vec<_>, _) = waiting.iter().copied().partition(is_ready);
            ensure!(!transfers.is_empty(), "a product must not need its own result");
            stages.push(Stage { program: operands_of(&transfers), transfers });
            waiting = later;
        }
        let (step, (generated, compiled)) = (program.with_outputs(stored), Default::default());
        Ok(Self { wiring, real, replay, stages, step, generated, compiled })
    }

    /// The places among the inputs of the replayed, the transfers' results, and the fixed.
    pub fn inputs(&self) -> [Range<usize>; 3] {
        let Wiring { varying, replayed, .. } = self.wiring;
        let results = varying + replayed;
        let fixed = results + self.wiring.total(Kind::results);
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
