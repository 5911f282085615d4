//! Writes the loop over time that both scan kernels include.
//!
//! It takes `period` steps at a time, unrolled, so that all their reads are under way together and
//! what is replayed stays in registers. A step with products is too long to unroll, so there the
//! registers move up after each.

use std::iter;
use std::ops::Range;

use super::recurrence::{Recurrence, Stage, Wiring};
use crate::cuda::Generated;
use crate::program::{Program, Source, cuda};

fn lines(places: Range<usize>, line: impl Fn(usize) -> String) -> String {
    places.map(|k| line(k) + "\n").collect()
}

pub fn generate(recurrence: &Recurrence) -> Generated {
    let Recurrence { wiring, replay, stages, step, .. } = recurrence;
    let Wiring { varying, period, saves, is_reversed, ref kept, .. } = *wiring;
    let [replayed, products, fixed] = recurrence.inputs();
    let (state, results) = (step.updates.len(), Vec::from_iter(step.results()));
    let first_input = 1 + step.scalars.len();
    let first_state = first_input + step.inputs.len() - products.len();
    let (first_result, first_output) = (first_state + state, first_state + state + kept.len());

    let read = |k: usize, row: &str| {
        let array = first_input + k - if fixed.contains(&k) { products.len() } else { 0 };
        format!("own.template read<{}>({array}, {row})", step.inputs[k].cuda_name())
    };
    let write = |array: usize, row: &str, value| format!("own.write({array}, {row}, {value});");
    let block = |program: &Program, ending: String| {
        let statements = cuda::statements(program, |source, _| match source {
            Source::State(k) => format!("state{k}"),
            Source::Scalar(k) => format!("scalar{k}"),
            Source::Input(k) if k < replayed.end => format!("input{k}[j]"),
            Source::Input(k) if k < fixed.end => format!("input{k}"),
            Source::Input(k) => format!("state{}", k - fixed.end),
            Source::Random(stream) => format!("own.random({stream}, row)"),
        });
        format!("{{\n{statements}{ending}}}\n")
    };
    let multiplied = |Stage { program, products: own }: &Stage| {
        // Products of one operand share one exchange.
        let sender = |k| program.outputs.iter().position(|&x| x == program.outputs[k]).unwrap_or(k);
        let sent = iter::zip(own, &program.outputs).enumerate().filter(|&(k, _)| sender(k) == k);
        let sent =
            sent.map(|(_, (product, value))| format!("own.send({product}, done, x{value});\n"));
        let received = |k: usize| {
            let (input, from) = (products.start + own[k], own[sender(k)]);
            format!("auto input{input} = own.product({}, {from}, done);", own[k])
        };
        block(program, sent.collect()) + &lines(0..own.len(), received)
    };

    let before = lines(0..step.scalars.len(), |k| {
        format!("auto scalar{k} = own.template scalar<{}>({});", step.scalars[k].cuda_name(), 1 + k)
    }) + &lines(fixed.clone(), |k| format!("auto input{k} = {};", read(k, "0")))
        + &lines(0..state, |k| {
            let dtype = step.dtype(results[k]).cuda_name();
            format!("auto state{k} = own.template read<{dtype}>({}, 0);", first_state + k)
        });
    let declared = lines(0..replayed.end, |k| {
        format!("Vector<{}, Width> input{k}[kPeriod];", step.inputs[k].cuda_name())
    });
    let checkpoints = lines(replayed.clone(), |k| format!("input{k}[0] = {};", read(k, "segment")));
    let reads = lines(0..varying, |k| format!("input{k}[j] = {};", read(k, "row")));
    let saved = lines(0..if saves { state } else { 0 }, |k| {
        write(first_output + step.outputs.len() + k, "segment", format!("state{k}"))
    });
    let next = |k: usize| format!("input{}[j + 1] = x{};", varying + k, replay.outputs[k]);
    let replaying = block(replay, lines(0..replayed.len(), next));
    let stored = lines(0..results.len(), |k| match k < state {
        true => format!("state{k} = x{};", results[k]),
        false => write(first_output + k - state, "row", format!("x{}", results[k])),
    });
    let stepping = stages.iter().map(multiplied).collect::<String>() + &block(step, stored);
    let is_unrolled = products.is_empty();
    let moved = lines(0..replayed.end, |k| format!("input{k}[to] = input{k}[from];"));
    let after = lines(0..kept.len(), |k| write(first_result + k, "0", format!("state{}", kept[k])));
    Generated::new(format!(
        "template <int Width, class Own>
__device__ inline void run(const Own& own, u32 steps) {{
constexpr u32 kPeriod = {period};
constexpr bool kIsReversed = {is_reversed}, kIsUnrolled = {is_unrolled};
{before}
const u32 segments = pieces(steps, kPeriod);
for (u32 k = 0; k < segments; ++k) {{
const u32 segment = kIsReversed ? segments - 1 - k : k, first = segment * kPeriod;
{declared}{checkpoints}
#pragma unroll
for (u32 j = 0; j < kPeriod; ++j) {{
const u32 row = min(first + j, steps - 1);
{reads}}}
{saved}
#pragma unroll
for (u32 j = 0; j + 1 < kPeriod; ++j) {{
const u32 row = first + j;
{replaying}}}
const auto in_order = [](u32 u) {{ return kIsReversed ? kPeriod - 1 - u : u; }};
#pragma unroll(kIsUnrolled ? kPeriod : 1)
for (u32 u = 0; u < kPeriod; ++u) {{
const u32 j = in_order(kIsUnrolled ? u : 0), row = first + in_order(u);
const u32 done = kIsReversed ? steps - 1 - row : row;
if (row < steps) {{
{stepping}}}
#pragma unroll
for (u32 later = 1; !kIsUnrolled && later < kPeriod; ++later) {{
const u32 to = in_order(later - 1), from = in_order(later);
{moved}}}
}}
}}
{after}}}
"
    ))
}
