// sums[entry] += left[:, row] . right[:, column]: an outer product, sampled at the entries.
#include "sparse/events.cuh"

template <class Right, class Sum>
struct Outer {
  Events events;
  const Right* right;  // [vectors, columns]
  Sum* sums;           // [members, entries]
  u32 member_vectors;
};

template <class Left, class Right, class Sum>
__global__ void __launch_bounds__(kThreads, 6) outer(const Outer<Right, Sum> p) {
  const Csr& csr = p.events.csr;
  const Soundness<Sum> soundness{csr, p.sums,
                                 csr.entries * (p.events.spikes.vectors / p.member_vectors)};
  for_each_event<Sum, Left>(p.events, [&](const Run<Sum>& run, const i64(&entries)[kStrip]) {
    const Right* right = p.right + i64(run.vector) * csr.columns;
    Sum* const sums = p.sums + run.vector / p.member_vectors * csr.entries;
    i32 columns[kStrip];
    csr.read_columns(entries, columns);
    Right values[kStrip];
#pragma unroll
    for (int k = 0; k < kStrip; ++k) {
      values[k] = read_if(csr.has_column(columns[k]), right + columns[k]);
    }
#pragma unroll
    for (int k = 0; k < kStrip; ++k) {
      if (values[k] != Right()) atomicAdd(sums + entries[k], run.spike * as<Sum>(values[k]));
    }
  });
}
