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
    p.weights.of_vector(run.vector).read(entries, weights);
    const i64 first = i64(run.vector) * csr.columns;
    // A row with more entries than there are columns repeats them, side by side if it is sorted.
    int is_one_vector = 0;
    if (!IsExact && __activemask() == kAllLanes && __all_sync(kAllLanes, run.length == kChunk))
      __match_all_sync(kAllLanes, run.vector, &is_one_vector);
#pragma unroll
    for (int k = 0; k < kStrip; ++k) {
      Sum term = as<Sum>(weights[k]) * run.spike;
      bool leads = true;
      if (is_one_vector) {
        leads = __shfl_up_sync(kAllLanes, columns[k], 1) != columns[k] || threadIdx.x % kWarp == 0;
        if (!__all_sync(kAllLanes, leads)) term = sum_of_stretch(term, leads);
      }
      if (leads && csr.has_column(columns[k])) adder.add(first + columns[k], term);
    }
  });
}
