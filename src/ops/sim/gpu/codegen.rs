//! Turns programs into the CUDA functions `advance` and `run_hook`, in the terms of
//! `kernels/sim/neurons.cuh` and `kernels/sim/edges.cuh`.

use std::iter;

use crate::cuda::Generated;
use crate::cuda::layout::engine::NONE;
use crate::ops::sim::plan::{Kind, Plan, Probe, Routines};
use crate::ops::sim::population::Population;
use crate::ops::sim::rule::{Hook, ON_STEP, Read, Rule};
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
    let of_rules: Vec<_> =
        plan.rules.iter().map(|rule| rule.hooks.each_ref().map(&mut of_hook)).collect();

    let (mut text, mut cases) = (features(plan, &of_rules), String::new());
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
    Routines { text, of_populations, of_rules }
}

/// What follows from a launch's arrays and shape. Each has few values, so that sizes share code.
#[derive(Clone, Copy, Default)]
pub struct Traits {
    pub is_cluster: bool,
    /// Whether a warp takes several strips in turn.
    pub has_rounds: bool,
    /// Whether a block has the offsets of its rows in shared memory.
    pub has_cached_rows: bool,
    /// Whether any link has one for each entry.
    pub has_own_weights: bool,
    pub has_own_delays: bool,
    pub has_wide_delays: bool,
    pub lanes: usize,
    pub fan: usize,
    /// Where the tables start, if they are parameters.
    pub inline_starts: Option<[u32; 8]>,
}

impl Traits {
    pub fn with(&self, routines: &Routines) -> Generated {
        let Self {
            is_cluster,
            has_rounds,
            has_cached_rows,
            has_own_weights,
            has_own_delays,
            has_wide_delays,
            ..
        } = self;
        let [lanes, fan] = [self.lanes, self.fan].map(|count| count.next_power_of_two().ilog2());
        let (is_inline, starts) =
            (self.inline_starts.is_some(), self.inline_starts.unwrap_or_default());
        Generated::new(format!(
            "constexpr bool kIsCluster = {is_cluster}, kHasRounds = {has_rounds};\n\
             constexpr bool kHasCachedRows = {has_cached_rows};\n\
             constexpr bool kHasOwnWeights = {has_own_weights}, kHasOwnDelays = {has_own_delays};\n\
             constexpr bool kHasWideDelays = {has_wide_delays}, kHasInlineTables = {is_inline};\n\
             constexpr unsigned kLanesLog2 = {lanes}, kFanLog2 = {fan};\n\
             #define INLINE_STARTS {{{}}}\n{}",
            starts.map(|start| start.to_string()).join(", "),
            routines.text
        ))
    }
}

/// So that a network compiles only the parts of the kernel that it uses.
fn features(plan: &Plan, of_rules: &[[usize; 3]]) -> String {
    let is_trace = |probe: &Probe| matches!(probe, Probe::Neurons { kind: Kind::Trace { .. }, .. });
    let features = [
        ("Rules", !plan.rules.is_empty()),
        ("LocalRules", plan.rules.iter().any(Rule::is_local)),
        ("SharedRules", !plan.rules.iter().all(Rule::is_local)),
        ("Draws", plan.links.iter().any(|link| link.outdegree.is_some())),
        ("Steps", plan.rules.iter().any(|rule| rule.hooks[ON_STEP].is_some())),
        ("Sizes", plan.populations.iter().any(|each| each.sizes.is_some())),
        ("Schedules", plan.populations.iter().any(|each| each.is_scheduled)),
        ("Selections", plan.columns() > 0),
        ("Traces", plan.probes.iter().any(is_trace)),
        ("OnePopulation", plan.populations.len() == 1),
    ];
    let lines = features.map(|(name, is_used)| format!("constexpr bool kHas{name} = {is_used};\n"));
    // A bit for each kind of hook that any rule has, and a byte for each routine of the first.
    let has = |kind: usize| usize::from(plan.rules.iter().any(|rule| rule.hooks[kind].is_some()));
    let hooks: usize = (0..3).map(|kind| has(kind) << kind).sum();
    let first: usize = iter::zip(0.., of_rules.first().into_iter().flatten())
        .map(|(kind, routine)| (routine % 256) << (8 * kind))
        .sum();
    let rules = format!(
        "constexpr unsigned kRules = {}, kHooks = {hooks}, kFirstRoutines = {first};\n",
        plan.rules.len()
    );
    lines.concat() + &rules + "#include \"sim/edges.cuh\"\n#include \"sim/neurons.cuh\"\n"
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
        Source::Random(stream) => match program.poisson_mean(stream) {
            Some(Source::Input(k)) if k >= rings + layers.len() => {
                format!("own.random({stream}, own.row({}))", k - rings - layers.len())
            }
            _ => format!("own.random({stream})"),
        },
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
    let local = rule
        .replace(&format!("null, {hook}"), "null, null")
        .replace(r#""target": 0"#, r#""edge": 0"#);
    let rule = format!("{rule}, {local}");
    let (rule, first) = if is_whole { (&*rule, "0") } else { ("", "null") };
    let selection = format!(r#"{{"group": {group}, "size": 1, "columns": null}}"#);
    let kind = if is_whole { r#"{"trace": {"variable": 0, "every": 1}}"# } else { r#""counts""# };
    let probe = format!(r#"{{"neurons": {{"selection": {selection}, "kind": {kind}}}}}"#);
    let link = format!(
        r#"{{"source": {group}, "target": {group}, "ring": 0, "longest_delay": 1, "outdegree": {first}}}"#
    );
    format!(
        r#"{{"real": "{real}", "links": [{link}], "rules": [{rule}], "probes": [{probe}], "least_delay": [1, 1],
            "populations": [{{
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
