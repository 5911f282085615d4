// ring[now + delay, target] += spike * weight, for the entries of each row that spiked.
//
// An entry without a valid delay adds NaN, after the least delay.
#include "sparse/events.cuh"
#include "synapse/ring.cuh"

template <class Weight>
struct Delay {
  Events events;
  Weights<Weight> weights;
  Delays delays;
  Ring ring;
  Csr of_delays;  // the structure that the delays were given on, or null arrays

  __device__ i64 cells() const { return i64(events.spikes.vectors) * ring.slots * ring.targets; }

  // Whether the delay in that place belongs to an entry with these ends.
  __device__ bool is_matched(i64 entry, u32 source, i32 target) const {
    return (__ldg(of_delays.indices + entry) == target) & (of_delays.offset(source) <= entry) &
           (entry < of_delays.offset(source + 1));
  }
};

template <class Weight, class Spike, class Sum, bool Compares>
__global__ void __launch_bounds__(kThreads, Compares ? 4 : 6) delay(const Delay<Weight> p) {
  const Csr& csr = p.events.csr;
  const Soundness<Sum> soundness{csr, static_cast<Sum*>(p.ring.sums), p.cells()};
  for_each_event<Sum, Spike>(p.events, [&](const Run<Sum>& run, const i64(&entries)[kStrip]) {
    i32 columns[kStrip];
    Weight weights[kStrip];
    u32 delays[kStrip];
    csr.read_columns(entries, columns);
    p.weights.read(entries, weights);
    p.delays.read(entries, delays);
    const u32 now = p.ring.now(run.vector);  // its read overlaps those above
    if constexpr (Compares) {
#pragma unroll
      for (int k = 0; k < kStrip; ++k) {
        if (entries[k] >= 0 && !p.is_matched(entries[k], run.row, columns[k])) delays[k] = ~0u;
      }
    }
#pragma unroll
    for (int k = 0; k < kStrip; ++k) {
      if (!csr.has_column(columns[k])) continue;
      const bool is_valid = p.delays.is_valid(delays[k]);
      const u32 slot = now + (is_valid ? delays[k] : p.delays.least);
      atomicAdd(p.ring.template at<Sum>(run.vector, slot, columns[k]),
                is_valid ? as<Sum>(weights[k]) * run.spike : spoiled<Sum>());
    }
  });
}

// The same bits every time. Here `events.csr` is the column-major view: a warp takes a target, and
// adds its terms one after another.
template <class Weight, class Sum>
__global__ void __launch_bounds__(kThreads) delay_in_order(const Delay<Weight> p) {
  const Csr& view = p.events.csr;
  const Soundness<Sum> soundness{view, static_cast<Sum*>(p.ring.sums), p.cells()};
  const u32 lane = threadIdx.x % kWarp;
  i64 target = (i64(blockIdx.x) * kThreads + threadIdx.x) / kWarp;
  const i64 vector = split_off_row(target, view.rows);
  if (vector >= p.events.spikes.vectors) return;
  const u32 now = p.ring.now(vector);
  const i64 end = view.offset(target + 1);
  for (i64 first = view.offset(target); first < end; first += kWarp) {
    const i32 source = first + lane < end ? __ldg(view.indices + first + lane) : -1;
    const Sum spike = p.events.spikes.template at<Sum>(vector, source, view.has_column(source));
    const u32 position = read_if(spike != 0, p.weights.positions + first + lane);
    const i64 entry[] = {spike != 0 && position < view.entries ? i64(position) : -1};
    u32 delay[1];
    p.delays.read(entry, delay);
    Sum term = as<Sum>(p.weights.at_position(position, entry[0] >= 0)) * spike;
    if (!p.delays.is_valid(delay[0]) ||
        (p.of_delays.indices && entry[0] >= 0 && !p.is_matched(entry[0], source, target)))
      term = spoiled<Sum>(), delay[0] = p.delays.least;
    u32 waiting = __ballot_sync(kAllLanes, entry[0] >= 0);
    for (; waiting != 0; waiting &= waiting - 1) {
      if (lane == __ffs(waiting) - 1)
        *p.ring.template at<Sum>(vector, now + delay[0], target) += term;
      __syncwarp();
    }
  }
}
