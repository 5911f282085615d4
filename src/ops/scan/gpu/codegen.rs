//! Writes the loop over time that every scan kernel includes.
//!
//! It takes `period` steps at a time, unrolled, so that all their reads are under way together and
//! what is replayed stays in registers. A step with transfers is too long to unroll, so there the
//! registers move up after each.

use std::collections::BTreeSet;
use std::ops::Range;

use serde_json::json;

use crate::cuda::Generated;
use crate::ops::scan::recurrence::{Recurrence, Stage};
use crate::ops::scan::wiring::{Kind, Ring, Transfer, Wiring};
use crate::program::{Program, Source, cuda};

fn lines(places: Range<usize>, line: impl Fn(usize) -> String) -> String {
    places.map(|k| line(k) + "\n").collect()
}

/// For each stage, whether all neurons must first be done with the transfers before it.
fn barriers(Recurrence { wiring, stages, .. }: &Recurrence) -> Vec<bool> {
    let ring = |transfer: usize| wiring.rings[wiring.transfers[transfer].ring];
    // The transfers since the last barrier, with their steps.
    let (mut open, mut barriers) = (Vec::new(), vec![false; stages.len()]);
    for (step, k) in (0..2).flat_map(|step| (0..stages.len()).map(move |k| (step, k))) {
        let waits_for = |&(since, a): &(usize, usize)| {
            stages[k].transfers.iter().any(|&b| {
                wiring.conflict(a, b)
                    && !if since == step { ring(a).spares_current } else { ring(a).is_private }
            })
        };
        barriers[k] |= open.iter().any(waits_for);
        if barriers[k] {
            open.clear();
        }
        open.extend(stages[k].transfers.iter().map(|&transfer| (step, transfer)));
    }
    barriers
}

/// The transfers that have one.
fn slots(wiring: &Wiring) -> Range<usize> {
    0..if wiring.rings.is_empty() { 0 } else { wiring.transfers.len() }
}

/// The stages of a step. `block` gives a program's statements, followed by an ending.
fn transferring(recurrence: &Recurrence, block: impl Fn(&Program, String) -> String) -> String {
    let Recurrence { wiring, real, stages, .. } = recurrence;
    let [_, results, _] = recurrence.inputs();
    let vector = |name: String| format!("Vector<{}, Width> {name}{{}};", real.cuda_name());
    let mut text = lines(slots(wiring), |k| {
        format!("const u32 slot{k} = own.clamped({k}, next_slot{k});\n")
            + &format!("next_slot{k} = own.slot({k}, kIsReversed ? row - 1 : row + 1);")
    }) + &lines(results.clone(), |k| vector(format!("input{k}")));
    let barriers = barriers(recurrence);
    for (number, Stage { program, transfers }) in stages.iter().enumerate() {
        let mut calls = String::from(if barriers[number] { "own.wait();\n" } else { "" });
        let (mut operands, mut products, mut sent) =
            (program.outputs.iter(), String::new(), Vec::new());
        for &k in transfers {
            let (kind, input) =
                (wiring.transfers[k].kind, results.start + wiring.places(k, Kind::results).start);
            let own: String =
                operands.by_ref().take(kind.operands()).map(|x| format!(", sent{x}")).collect();
            if kind != Kind::Multiply {
                let result = format!("input{input} = ").repeat(kind.results());
                calls += &format!(
                    "{result}own.{}({k}, slot{k}{own});\n",
                    format!("{kind:?}").to_lowercase()
                );
                continue;
            }
            // Products of one operand share one exchange.
            let sender = sent.iter().find(|(x, _)| *x == own).map_or(k, |&(_, sender)| sender);
            if sender == k {
                calls += &format!("own.send({k}, done{own});\n");
                products += &format!("const auto operand{k} = own.receive({k}, done);\n");
                sent.push((own, k));
            }
            products += &format!("input{input} = own.product({k}, operand{sender});\n");
        }
        calls += if barriers[(number + 1) % stages.len()] { "own.arrive();\n" } else { "" };
        let sent = BTreeSet::from_iter(&program.outputs);
        let declared: String = sent.iter().map(|x| vector(format!("sent{x}"))).collect();
        let computed = block(program, sent.iter().map(|x| format!("sent{x} = x{x};\n")).collect());
        text += &format!("{{\n{declared}\n{computed}{calls}{products}}}\n");
    }
    text
}

/// Code that replays a sum of its input, and gives its state to transfers of these kinds.
pub fn sample(real: &str, kinds: &[Kind], is_reversed: bool) -> Generated {
    let count = |each: fn(Kind) -> usize| kinds.iter().copied().map(each).sum::<usize>();
    let read = |source| json!([real, {"read": source}]);
    let program = json!({
        "scalars": [],
        "inputs": vec![real; 2 + count(Kind::results)],
        "instructions": [
            read(json!({"input": 0})),
            read(json!({"input": 1})),
            read(json!({"state": 0})),
            read(json!({"input": 2})),
            [real, {"apply": ["add", [0, 1]]}],
        ],
        "updates": [3],
        "outputs": ([vec![1, 4], vec![2; count(Kind::operands)]].concat()),
    });
    let rings = vec![
        Ring {
            slots: 3,
            targets: 1,
            is_private: false,
            spares_current: false,
            has_taps: false
        };
        usize::from(kinds[0] != Kind::Multiply)
    ];
    let wiring = Wiring {
        varying: 1,
        replayed: 1,
        transfers: kinds.iter().map(|&kind| Transfer { kind, width: 1, ring: 0 }).collect(),
        rings,
        period: 2,
        saves: true,
        kept: vec![0],
        is_reversed,
        is_exact: is_reversed,
        has_spikes: true,
    };
    let program = serde_json::from_value(program).expect("the sample can be read");
    generate(&Recurrence::new(&program, wiring).expect("the sample is valid"))
}

pub fn generate(recurrence: &Recurrence) -> Generated {
    let Recurrence { wiring, replay, step, .. } = recurrence;
    let Wiring { varying, period, saves, is_reversed, is_exact, ref kept, ref transfers, .. } =
        *wiring;
    let [replayed, products, fixed] = recurrence.inputs();
    let (state, results) = (step.updates.len(), Vec::from_iter(step.results()));
    let first_input = 1 + step.scalars.len();
    let first_state = first_input + step.inputs.len() - products.len();
    let (first_result, first_output) = (first_state + state, first_state + state + kept.len());

    let array = |k: usize| first_input + k - if fixed.contains(&k) { products.len() } else { 0 };
    let access = |how: &str, k: usize, row: &str| {
        format!("own.template {how}<{}>({}, {row})", step.inputs[k].cuda_name(), array(k))
    };
    let read = |k: usize, row: &str| access("read", k, row);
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
        format!("if (own.is_busy()) {{\n{statements}{ending}}}\n")
    };

    let before = lines(0..step.scalars.len(), |k| {
        format!("auto scalar{k} = own.template scalar<{}>({});", step.scalars[k].cuda_name(), 1 + k)
    }) + &lines(fixed.clone(), |k| format!("auto input{k} = {};", read(k, "0")))
        + &lines(0..state, |k| {
            let dtype = step.dtype(results[k]).cuda_name();
            let array = first_state + k;
            format!(
                "Vector<{dtype}, Width> state{k}{{}};\nif (own.has({array})) state{k} = own.template read<{dtype}>({array}, 0);"
            )
        });
    let first_slots = lines(slots(wiring), |k| {
        format!("u32 next_slot{k} = own.slot({k}, kIsReversed ? steps - 1 : 0);")
    });
    let declared = lines(0..replayed.end, |k| {
        format!("Vector<{}, Width> input{k}[kPeriod];", step.inputs[k].cuda_name())
    });
    let checkpoints = lines(replayed.clone(), |k| format!("input{k}[0] = {};", read(k, "segment")));
    let reads = lines(0..varying, |k| format!("input{k}[j] = {};", read(k, "row")));
    let next_reads = lines(0..varying, |k| access("prefetch", k, "row") + ";");
    let next_checkpoints = lines(replayed.clone(), |k| access("prefetch", k, "next") + ";");
    let saved = lines(0..if saves { state } else { 0 }, |k| {
        write(first_output + step.outputs.len() + k, "segment", format!("state{k}"))
    });
    let next = |k: usize| format!("input{}[j + 1] = x{};", varying + k, replay.outputs[k]);
    let replaying = block(replay, lines(0..replayed.len(), next));
    let stored = lines(0..results.len(), |k| match k < state {
        true => format!("state{k} = x{};", results[k]),
        false => write(first_output + k - state, "row", format!("x{}", results[k])),
    });
    let stepping = transferring(recurrence, block) + &block(step, stored);
    let (is_unrolled, transfers) = (transfers.is_empty(), transfers.len());
    let waits_first = barriers(recurrence).first() == Some(&true);
    let moved = lines(0..replayed.end, |k| format!("input{k}[to] = input{k}[from];"));
    let after = lines(0..kept.len(), |k| write(first_result + k, "0", format!("state{}", kept[k])));
    Generated::new(format!(
        "#include \"program/values.cuh\"
constexpr u32 kPeriod = {period}, kTransfers = {transfers};
constexpr bool kIsReversed = {is_reversed}, kIsUnrolled = {is_unrolled}, kIsExact = {is_exact};
constexpr bool kWaitsFirst = {waits_first};
template <int Width, class Own>
__device__ __forceinline__ void run(Own& own, u32 steps) {{
{before}{first_slots}
const u32 segments = pieces(steps, kPeriod);
for (u32 k = 0; k < segments; ++k) {{
const u32 segment = kIsReversed ? segments - 1 - k : k, first = segment * kPeriod;
{declared}{checkpoints}
#pragma unroll
for (u32 j = 0; j < kPeriod; ++j) {{
const u32 row = min(first + j, steps - 1);
{reads}}}
if (const u32 next = kIsReversed ? segment - 1 : segment + 1; next < segments) {{
{next_checkpoints}
#pragma unroll
for (u32 j = 0; j < kPeriod; ++j) {{
const u32 row = min(next * kPeriod + j, steps - 1);
{next_reads}}}
}}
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
