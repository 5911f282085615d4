// sums += spikes @ W: each row that spiked adds its weights to its targets.
#include "overlap.cuh"
#include "sparse/events.cuh"
#include "sparse/sums.cuh"

template <class Weight>
struct Scatter {
  Events events;
  Weights<Weight> weights;
  Destination to;
};

template <class Weight, class Spike, class Sum, bool IsExact>
__global__ void __launch_bounds__(kThreads, IsExact ? 4 : 6) scatter(const Scatter<Weight> p) {
  const Chained chained;
  const Soundness<Sum> soundness{p.events.csr, static_cast<Sum*>(p.to.sums), p.to.count};
  if (!p.to.gate.template is_open<Sum>(p.events.spikes)) return;
  const Csr& csr = p.events.csr;
  const Adder<Sum, IsExact> adder(p.to);
  for_each_event<Sum, Spike>(p.events, [&](const Run<Sum>& run, const i64(&entries)[kStrip]) {
    i32 columns[kStrip];
    Weight weights[kStrip];
    csr.read_columns(entries, columns);
    p.weights.read(entries, weights);
    const i64 first = i64(run.vector) * csr.columns;
#pragma unroll
    for (int k = 0; k < kStrip; ++k) {
      if (csr.has_column(columns[k]))
        adder.add(first + columns[k], as<Sum>(weights[k]) * run.spike);
    }
  });
}
