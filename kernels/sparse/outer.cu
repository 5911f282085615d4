// sums[entry] += left[:, row] . right[:, column]: an outer product, sampled at the entries.
#include "sparse/events.cuh"

template <class Right, class Sum>
struct Outer {
  Events events;
  const Right* right;  // [vectors, columns]
  Sum* sums;           // [entries]
};

template <class Left, class Right, class Sum>
__global__ void __launch_bounds__(kThreads, 6) outer(const Outer<Right, Sum> p) {
  const Csr& csr = p.events.csr;
  for_each_event<Sum, Left>(p.events, [&](u32 vector, Sum left, const i64(&entries)[kStrip]) {
    const Right* right = p.right + i64(vector) * csr.columns;
    i32 columns[kStrip];
#pragma unroll
    for (int k = 0; k < kStrip; ++k) {
      columns[k] = entries[k] < 0 ? -1 : __ldg(csr.indices + entries[k]);
    }
    Right values[kStrip];
#pragma unroll
    for (int k = 0; k < kStrip; ++k) {
      values[k] = read_if(csr.has_column(columns[k]), right + columns[k]);
    }
#pragma unroll
    for (int k = 0; k < kStrip; ++k) {
      if (values[k] != Right()) atomicAdd(p.sums + entries[k], left * as<Sum>(values[k]));
    }
  });
}
