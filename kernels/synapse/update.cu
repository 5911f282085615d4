// Adds a value of the neuron at the other end to each weight of a neuron that spiked, and clips it.
#include "sparse/events.cuh"

template <class Weight, class Real>
struct Update {
  Events events;
  const i32* positions;  // of each entry's weight, in a column-major view; otherwise null
  const Real* values;
  const Real* bounds;
  Weight* data;
};

template <class Weight, class Real>
__device__ inline Weight changed(Weight weight, Real change, Real low, Real high) {
  return nearest<Weight>(clipped(as<Real>(weight) + change, low, high));
}

// The spikes are along the rows of `events.csr`.
template <class Weight, class Real>
__global__ void __launch_bounds__(kThreads, 6) update_rows(const Update<Weight, Real> p) {
  const Csr& csr = p.events.csr;
  const Soundness<Weight> soundness{csr, p.data, csr.entries};
  const Real low = __ldg(p.bounds), high = __ldg(p.bounds + 1);
  for_each_event<f32, Bool>(p.events, [&](const Run<f32>&, const i64(&entries)[kStrip]) {
    i32 columns[kStrip];
    i64 places[kStrip];
    csr.read_columns(entries, columns);
#pragma unroll
    for (int k = 0; k < kStrip; ++k)
      places[k] = p.positions && entries[k] >= 0 ? __ldg(p.positions + entries[k]) : entries[k];
    Weight weights[kStrip];
    Real changes[kStrip];
#pragma unroll
    for (int k = 0; k < kStrip; ++k) {
      weights[k] = u64(places[k]) < csr.entries ? p.data[places[k]] : Weight();
      changes[k] = read_if(csr.has_column(columns[k]), p.values + columns[k]);
    }
#pragma unroll
    for (int k = 0; k < kStrip; ++k) {
      if (u64(places[k]) < csr.entries && csr.has_column(columns[k]))
        p.data[places[k]] = changed(weights[k], changes[k], low, high);
    }
  });
}

// The spikes are along the columns, so every index is read. Few entries need their row.
template <class Weight, class Real>
__global__ void __launch_bounds__(kThreads) update_columns(const Update<Weight, Real> p) {
  const Csr& csr = p.events.csr;
  const Soundness<Weight> soundness{csr, p.data, csr.entries};
  i64 entries[kStrip];
#pragma unroll
  for (int k = 0; k < kStrip; ++k) {
    const i64 entry = (i64(blockIdx.x) * kStrip + k) * kThreads + threadIdx.x;
    entries[k] = entry < csr.entries ? entry : -1;
  }
  i32 columns[kStrip];
  csr.read_columns(entries, columns);
  u32 active = 0;
#pragma unroll
  for (int k = 0; k < kStrip; ++k) {
    const Bool spike = p.events.spikes.template read<Bool>(csr.has_column(columns[k]), columns[k]);
    active |= u32(spike != Bool()) << k;
  }
  for (; active != 0; active &= active - 1) {
    const i64 entry = entries[0] + (__ffs(active) - 1) * kThreads;
    const i64 row = row_holding(csr, entry, entry);
    if (row < 0 || row >= csr.rows) continue;
    p.data[entry] =
        changed(p.data[entry], __ldg(p.values + row), __ldg(p.bounds), __ldg(p.bounds + 1));
  }
}
