// sums += spikes @ W, where an entry's weight is left[row] . right[column].
#include "pack.cuh"
#include "sparse/events.cuh"

template <class Sum>
struct LowRank {
  Events events;
  const Sum* left;   // [rows, rank]
  const Sum* right;  // [columns, rank]
  Sum* sums;
  i32 rank;
};

template <class Spike, class Sum>
__global__ void __launch_bounds__(kThreads, 3) low_rank(const LowRank<Sum> p) {
  // A whole sector of each row of factors is read at once.
  constexpr int kWidth = 32 / sizeof(Sum);
  using Factors = Pack<Sum, kWidth>;
  const Csr& csr = p.events.csr;
  const Soundness<Sum> soundness{csr, p.sums, i64(p.events.spikes.vectors) * csr.columns};
  for_each_event<Sum, Spike>(p.events, [&](const Run<Sum>& run, const i64(&entries)[kStrip]) {
    i32 columns[kStrip];
    csr.read_columns(entries, columns);
    Sum weights[kStrip] = {};
    for (i32 first = 0; first < p.rank; first += kWidth) {
      const Factors left = Factors::read(p.left + i64(run.row) * p.rank + first, p.rank - first);
      Factors right[kStrip];
#pragma unroll
      for (int k = 0; k < kStrip; ++k) {
        right[k] = Factors::read(p.right + i64(columns[k]) * p.rank + first,
                                 csr.has_column(columns[k]) ? p.rank - first : 0);
      }
#pragma unroll
      for (int k = 0; k < kStrip; ++k) {
#pragma unroll
        for (int r = 0; r < kWidth; ++r) weights[k] += left.get(r) * right[k].get(r);
      }
    }
    Sum* const sums = p.sums + i64(run.vector) * csr.columns;
#pragma unroll
    for (int k = 0; k < kStrip; ++k) {
      if (csr.has_column(columns[k])) atomicAdd(sums + columns[k], weights[k] * run.spike);
    }
  });
}
