//! Turns programs into the CUDA functions `advance` and `run_hook`, in the terms of
//! `kernels/sim/neurons.cuh` and `kernels/sim/edges.cuh`.

use crate::cuda::Generated;
use crate::cuda::layout::engine::NONE;
use crate::ops::sim::plan::{Plan, Routines};
use crate::ops::sim::population::Population;
use crate::ops::sim::rule::{Hook, ON_STEP, Read};
use crate::program::{Source, cuda};

const NEURONS: &str = "const Neurons<Real, Width>& own";
const EDGE: &str = "const Edge<Real>& own";

/// Programs with the same code share a routine.
pub fn generate(plan: &Plan) -> Routines {
    fn number<T: PartialEq>(bodies: &mut Vec<T>, body: T) -> usize {
        bodies.iter().position(|known| *known == body).unwrap_or_else(|| {
            bodies.push(body);
            bodies.len() - 1
        })
    }
    let (mut neurons, mut hooks) = (Vec::new(), Vec::new());
    let of_populations = plan.populations.iter().map(|x| number(&mut neurons, body(x))).collect();
    let mut of_hook = |hook: &Option<Hook>| {
        hook.as_ref().map_or(NONE, |hook| number(&mut hooks, hook_body(hook)))
    };
    let of_rules = plan.rules.iter().map(|rule| rule.hooks.each_ref().map(&mut of_hook)).collect();

    let (mut text, mut cases) = (features(plan), String::new());
    for (number, [before, after]) in neurons.iter().enumerate() {
        text += &format!(
            "template <bool HasBins, class Real, int Width>\n\
             __device__ inline Vector<Real, Width> routine{number}({NEURONS}) {{\n\
             {before} return routine{number}<true>(own);\n{after}}}\n"
        );
        cases += &format!("case {number}: return routine{number}<false>(own);\n");
    }
    let hooks: String =
        hooks.iter().enumerate().map(|(k, x)| format!("case {k}: {{\n{x}}}\n")).collect();
    text += &format!(
        "template <class Real, int Width>\n\
         __device__ inline auto advance(u32 routine, {NEURONS}) {{\n\
         switch (routine) {{\ndefault:\n{cases}}}\n}}\n\
         template <class Real, int Width = 1>\n\
         __device__ inline Real run_hook(u32 routine, {EDGE}) {{\n\
         switch (routine) {{\n{hooks}default: return 0;\n}}\n}}\n"
    );
    Routines { text: Generated::new(text), of_populations, of_rules }
}

/// So that a network compiles only the parts of the kernel that it uses.
fn features(plan: &Plan) -> String {
    let features = [
        ("Rules", !plan.rules.is_empty()),
        ("Steps", plan.rules.iter().any(|rule| rule.hooks[ON_STEP].is_some())),
        ("Sizes", plan.populations.iter().any(|each| each.sizes.is_some())),
        ("Schedules", plan.populations.iter().any(|each| each.is_scheduled)),
        ("Selections", plan.columns() > 0),
    ];
    let lines = features.map(|(name, is_used)| format!("constexpr bool kHas{name} = {is_used};\n"));
    lines.concat() + "#include \"sim/edges.cuh\"\n#include \"sim/neurons.cuh\"\n"
}

fn hook_body(Hook { program, reads, writes, ring, .. }: &Hook) -> String {
    let read = |source, _: &str| match source {
        Source::Scalar(k) => format!("own.scalar({k})"),
        Source::Input(k) => match reads.get(k) {
            Some(Read::Edge(_)) => format!("own.variable({k})"),
            Some(Read::Source(_)) => format!("own.source({k})"),
            Some(Read::Target(_)) => format!("own.target({k})"),
            Some(Read::Now) => "own.now()".into(),
            None => format!("own.row({})", k - reads.len()),
        },
        Source::State(_) | Source::Random(_) => unreachable!("the plan has been checked"),
    };
    let mut text = cuda::statements(program, read);
    for (k, value) in program.outputs[..writes.len()].iter().enumerate() {
        text += &format!("  own.update({}, x{value});\n", reads.len() + k);
    }
    text + &ring.map_or("  return 0;\n".into(), |_| {
        format!("  return x{}[0];\n", program.outputs[writes.len()])
    })
}

/// Before and after the call that starts again with bins.
fn body(Population { program, slots, layers, .. }: &Population) -> [String; 2] {
    let rings = slots.len();
    let for_rings = |text: fn(usize) -> String| (0..rings).map(text).collect::<String>();
    let read = |source, _: &str| match source {
        Source::State(k) => format!("own.variable({k})"),
        Source::Scalar(k) => format!("own.scalar({k})"),
        Source::Random(stream) => format!("own.random({stream})"),
        Source::Input(k) if k < rings => {
            format!("own.template arrivals<HasBins>({k}, slot{k}, sums{k})")
        }
        Source::Input(k) if k < rings + layers.len() => {
            let first: usize = layers[..k - rings].iter().map(Vec::len).sum();
            format!("own.sample({first}, {})", layers[k - rings].len())
        }
        Source::Input(k) => format!("own.row({})", k - rings - layers.len()),
    };
    // Sums come from far, so they are asked for first and used as late as the program allows.
    // Starting again is rare, and a branch any earlier would keep the reads from overlapping.
    let before = format!(
        "{}{}  if constexpr (!HasBins) if (0{})",
        for_rings(|k| format!("  auto &slot{k} = own.sums({k}), sums{k} = slot{k};\n")),
        cuda::statements(program, read),
        for_rings(|k| format!(" | own.has_bins(sums{k})")),
    );
    let mut after = for_rings(|k| format!("  own.template clear<HasBins>(slot{k}, sums{k});\n"));
    for (k, value) in program.updates.iter().enumerate() {
        after += &format!("  own.update({k}, x{value});\n");
    }
    for (k, value) in program.outputs[1..].iter().enumerate() {
        after += &format!("  own.show({k}, x{value});\n");
    }
    [before, after + &format!("  return x{};\n", program.outputs[0])]
}

/// Reads each kind of source, so that compiling it checks all of the above. One that is not
/// `is_whole` has none of the features.
pub fn sample_plan(real: &str, is_whole: bool) -> String {
    let reads = |sources: &[&str]| {
        let read = |source| format!(r#"["{real}", {{"read": {{{source}}}}}]"#);
        sources.iter().map(read).collect::<Vec<_>>().join(", ")
    };
    let (scalar, inputs) = (r#""scalar": 0"#, [0, 1, 2, 3, 4].map(|k| format!(r#""input": {k}"#)));
    let [a, b, c, d, e] = inputs.each_ref().map(String::as_str);
    let group = r#"{"population": 0, "first": 0, "count": 1}"#;
    let hook = format!(
        r#"{{"reads": [{{"edge": 0}}, {{"source": 0}}, {{"target": 0}}, "now"], "writes": [0], "ring": 0,
            "program": {{
                "scalars": ["{real}"], "inputs": ["{real}", "{real}", "{real}", "{real}", "{real}"],
                "instructions": [{}], "updates": [], "outputs": [1, 2]
            }}
        }}"#,
        reads(&[scalar, a, b, c, d, e])
    );
    let rule = format!(
        r#"{{"source": {group}, "target": {group}, "variables": 1, "spikes": [0, 0], "waits": true,
            "longest_delay": 1, "delay_groups": 1, "hooks": [{hook}, null, {hook}]}}"#
    );
    let (rule, first) = if is_whole { (&*rule, "0") } else { ("", "null") };
    format!(
        r#"{{"real": "{real}", "links": [], "rules": [{rule}], "probes": [], "populations": [{{
            "size": 1, "stream": 0, "slots": [2], "shown": [2], "sizes": {first},
            "at_spikes": [], "is_scheduled": {is_whole},
            "layers": [[{{
                "targets": {{"group": {group}, "size": 1, "columns": {first}}},
                "is_shared": true, "hold": 1
            }}]],
            "program": {{
                "scalars": ["{real}"], "inputs": ["{real}", "{real}", "{real}"],
                "instructions": [{}, ["u32", {{"read": {{"random": 0}}}}]],
                "updates": [2], "outputs": [3, 4]
            }}
        }}]}}"#,
        reads(&[r#""state": 0"#, scalar, a, b, c])
    )
}
