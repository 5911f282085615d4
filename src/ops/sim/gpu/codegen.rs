//! Turns programs into the CUDA function `advance`, in the terms of `kernels/sim/neurons.cuh`.

use crate::cuda::Generated;
use crate::ops::sim::plan::{Plan, Population};
use crate::program::{Source, cuda};

const ARGUMENT: &str = "const Neurons<Real, Width>& own";

/// Also the number of each population's routine, which those with the same code share.
pub fn generate(plan: &Plan) -> (Generated, Vec<usize>) {
    let mut bodies = Vec::new();
    let number = |population| {
        let body = body(population);
        bodies.iter().position(|known| *known == body).unwrap_or_else(|| {
            bodies.push(body);
            bodies.len() - 1
        })
    };
    let numbers = plan.populations.iter().map(number).collect();
    let (mut functions, mut cases) = (String::new(), String::new());
    for (number, [before, after]) in bodies.iter().enumerate() {
        functions += &format!(
            "template <bool HasBins, class Real, int Width>\n\
             __device__ inline Vector<Real, Width> routine{number}({ARGUMENT}) {{\n\
             {before} return routine{number}<true>(own);\n{after}}}\n"
        );
        cases += &format!("case {number}: return routine{number}<false>(own);\n");
    }
    let text = format!(
        "{functions}template <class Real, int Width>\n\
         __device__ inline auto advance(u32 routine, {ARGUMENT}) {{\n\
         switch (routine) {{\ndefault:\n{cases}}}\n}}\n"
    );
    (Generated::new(text), numbers)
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
    for (k, value) in program.outputs.iter().enumerate().filter(|_| program.outputs.len() > 1) {
        after += &format!("  own.publish({k}, x{value});\n");
    }
    [before, after + &format!("  return x{};\n", program.outputs[0])]
}

/// Reads each kind of source, so that compiling it checks all of the above.
pub fn sample_plan(real: &str) -> String {
    let read = |source| format!(r#"["{real}", {{"read": {{{source}}}}}]"#);
    let reads =
        [r#""state": 0"#, r#""scalar": 0"#, r#""input": 0"#, r#""input": 1"#, r#""input": 2"#];
    format!(
        r#"{{"real": "{real}", "links": [], "probes": [], "populations": [{{
            "size": 1, "stream": 0, "slots": [2],
            "layers": [[{{"first": 0, "count": 1, "is_shared": true, "hold": 1}}]],
            "program": {{
                "scalars": ["{real}"], "inputs": ["{real}", "{real}", "{real}"],
                "instructions": [{}, ["u32", {{"read": {{"random": 0}}}}]],
                "updates": [2], "outputs": [3, 4]
            }}
        }}]}}"#,
        reads.map(read).join(", ")
    )
}
