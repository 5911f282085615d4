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

// A row with more entries than there are columns repeats them, side by side if it is sorted. The
// first lane of each stretch then takes all its terms, and the others get no column.
template <class Sum>
__device__ void merge_repeats(const Run<Sum>& run, i32 (&columns)[kStrip], Sum (&terms)[kStrip]) {
  if (__activemask() != kAllLanes || !__all_sync(kAllLanes, run.length == kChunk)) return;
  const auto leads = [](i32 x) {
    return __shfl_up_sync(kAllLanes, x, 1) != x || threadIdx.x % kWarp == 0;
  };
  if (__all_sync(kAllLanes, leads(columns[0]))) return;
  const bool starts_vector = leads(run.vector);
#pragma unroll
  for (int k = 0; k < kStrip; ++k) {
    const bool is_first = leads(columns[k]) | starts_vector;
    terms[k] = sum_of_stretch(terms[k], is_first);
    if (!is_first) columns[k] = -1;
  }
}

template <class Weight, class Spike, class Sum, bool IsExact>
__global__ void __launch_bounds__(kThreads, IsExact ? 4 : 6) scatter(const Scatter<Weight> p) {
  const Chained chained(p.to.is_followed);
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
    Sum terms[kStrip];
#pragma unroll
    for (int k = 0; k < kStrip; ++k) terms[k] = as<Sum>(weights[k]) * run.spike;
    if constexpr (!IsExact) merge_repeats(run, columns, terms);
#pragma unroll
    for (int k = 0; k < kStrip; ++k) {
      if (csr.has_column(columns[k])) adder.add(first + columns[k], terms[k]);
    }
  });
}
