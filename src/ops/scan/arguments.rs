//! The buffers of a scan, checked against its program.

use std::iter;
use std::sync::Arc;

use super::recurrence::Recurrence;
use super::wiring::{Kind, Transfer, Wiring};
use crate::cuda::layout::scan::MOST_ARRAYS;
use crate::dtype::DType;
use crate::error::{Result, ensure};
use crate::xla::{Call, Input, MAX_AXIS, Output};

/// The buffers come in this order. An empty state stands for zeros.
pub struct Arguments<'a, Memory> {
    pub recurrence: Arc<Recurrence>,
    pub steps: usize,
    pub elements: usize,
    /// Of a sample, if there are transfers, and otherwise 1.
    pub width: usize,
    /// The samples whose gradients of sparse weights are added up.
    pub pooled: usize,
    pub key: Input<'a, Memory>,
    pub scalars: Vec<Input<'a, Memory>>,
    /// One for each of the program's: checkpoints if it is replayed, and none for a transfer.
    pub inputs: Vec<Input<'a, Memory>>,
    pub state: Vec<Input<'a, Memory>>,
    /// The arrays of each transfer.
    pub matrices: Vec<Vec<Input<'a, Memory>>>,
    /// Those that are not private.
    pub first_rings: Vec<Input<'a, Memory>>,
    /// What is kept of the last state, the outputs, and any checkpoints.
    pub results: Vec<Output<'a, Memory>>,
    pub last_rings: Vec<Output<'a, Memory>>,
    /// For each transfer that learns.
    pub gradients: Vec<Output<'a, Memory>>,
    /// Only with transfers.
    pub scratch: Option<Output<'a, Memory>>,
}

impl<'a, Memory> Arguments<'a, Memory> {
    pub fn new(call: Call<'a, Memory>, is_coupled: bool) -> Result<Self> {
        let size = |name| call.size(name, 1..=MAX_AXIS);
        let (steps, elements, width) = (size("steps")?, size("elements")?, size("width")?);
        let recurrence = Recurrence::parse(call.text("program"))?;
        let (program, [replayed, products, _]) = (&recurrence.step, recurrence.inputs());
        let (wiring, real, pooled) = (&recurrence.wiring, recurrence.real, size("pooled")?);
        let Wiring { varying, period, saves, ref kept, ref transfers, ref rings, .. } = *wiring;
        ensure!(transfers.is_empty() != is_coupled, "the program is for the other scan");
        let mut widths = transfers.iter().map(|x| x.width).chain(rings.iter().map(|x| x.targets));
        ensure!(
            elements.is_multiple_of(width) && widths.all(|own| own <= width),
            "the elements must be whole samples"
        );
        let (samples, given_rings) = (elements / width, rings.iter().filter(|x| !x.is_private));

        let segments = steps.div_ceil(period);
        let last = kept.iter().map(|&k| (program.updates[k], 1));
        let written = last.chain(program.outputs.iter().map(|&value| (value, steps)));
        let saved = program.updates.iter().filter(|_| saves).map(|&value| (value, segments));
        let written: Vec<_> = written.chain(saved).collect();
        let given = (0..program.inputs.len()).filter(|k| !products.contains(k));
        let read = 1 + program.scalars.len() + given.clone().count() + program.updates.len();
        ensure!(read + written.len() <= MOST_ARRAYS, "a program may have {MOST_ARRAYS} arrays");
        let (kept_rings, learning) =
            (given_rings.clone().count(), wiring.total(|kind| usize::from(kind == Kind::Learn)));
        let (operands, results) = call.lists(
            &vec!["an operand"; read + wiring.total(Kind::arrays) + kept_rings],
            &vec!["a result"; written.len() + kept_rings + learning + usize::from(is_coupled)],
            0,
        )?;
        let (mut operands, mut outputs) = (operands.into_iter(), results.into_iter());
        let mut next = |count| Vec::from_iter(operands.by_ref().take(count));
        let (key, scalars) = (next(1).remove(0), next(program.scalars.len()));
        let (inputs, state) = (next(given.clone().count()), next(program.updates.len()));
        let matrices = Vec::from_iter(transfers.iter().map(|x| next(x.kind.arrays())));
        let first_rings = next(kept_rings);
        let [results, last_rings, gradients] = [written.len(), kept_rings, learning]
            .map(|count| Vec::from_iter(outputs.by_ref().take(count)));

        key.expect(DType::U32, 2)?;
        iter::zip(&scalars, &program.scalars).try_for_each(|(x, &dtype)| x.expect(dtype, 1))?;
        for (input, k) in iter::zip(&inputs, given) {
            let rows = [(0..varying, steps), (replayed.clone(), segments)];
            let rows = rows.iter().find(|(places, _)| places.contains(&k)).map_or(1, |x| x.1);
            input.expect(program.inputs[k], rows * elements)?;
        }
        for (x, &value) in iter::zip(&state, &program.updates) {
            x.expect(program.dtype(value), if x.len() == 0 { 0 } else { elements })?;
        }
        let mut of_weights = gradients.iter();
        for (arrays, &Transfer { kind, width: sources, .. }) in iter::zip(&matrices, transfers) {
            match kind {
                Kind::Multiply => arrays[0].expect(real, width * width)?,
                _ => arrays[0].expect(DType::I32, steps)?,
            }
            let [_, weights, places, indptr] = &arrays[..] else { continue };
            ensure!(places.len() <= MAX_AXIS, "a matrix may have {MAX_AXIS} entries");
            weights.expect(real, places.len())?;
            places.expect_dtype(&[DType::I32])?;
            indptr.expect(DType::I32, sources + 1)?;
            if let Some(gradient) = (kind == Kind::Learn).then(|| of_weights.next()).flatten() {
                gradient.expect(real, samples.div_ceil(pooled) * places.len())?;
            }
        }
        for ((first, last), ring) in iter::zip(&first_rings, &last_rings).zip(given_rings) {
            first.expect(real, samples * ring.places())?;
            last.expect(real, samples * ring.places())?;
        }
        for (result, (value, rows)) in iter::zip(&results, written) {
            result.expect(program.dtype(value), rows * elements)?;
        }
        Ok(Self {
            recurrence,
            steps,
            elements,
            width,
            pooled,
            key,
            scalars,
            inputs,
            state,
            matrices,
            first_rings,
            results,
            last_rings,
            gradients,
            scratch: outputs.next(),
        })
    }
}
