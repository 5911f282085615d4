// sums[entry] = left[:, row] . right[:, column], for many vectors.
//
// One side holds the spikes. `mask` notes in which vectors each of its neurons is active, and a
// thread then takes an entry through those vectors alone. Sums stay in registers, in a fixed order.
#include "sparse/cursor.cuh"
#include "sparse/spikes.cuh"

constexpr int kThreads = 256;  // also in src/ops/sparse/outer_batch.rs

template <class Sum>
struct OuterBatch {
  Csr csr;
  Spikes events;
  Spikes other;
  u32* masks;  // [neurons of the events, words]
  Sum* sums;   // [entries]
  i64 span;    // entries for each warp, a multiple of its size
  u32 vectors;
  bool events_are_rows;
};

template <class Sum>
__global__ void __launch_bounds__(kThreads) mask(const OuterBatch<Sum> p) {
  i64 neuron = i64(blockIdx.x) * kThreads + threadIdx.x;
  const u32 words = pieces(p.vectors, 32), word = split_off_row(neuron, p.events.size);
  if (word >= words) return;
  u32 bits = 0;
#pragma unroll
  for (int k = 0; k < 32; ++k) {
    const u32 vector = 32 * word + k;
    bits |= u32(p.events.template at<Sum>(vector, neuron, vector < p.vectors) != 0) << k;
  }
  p.masks[neuron * words + word] = bits;
}

template <class Sum>
__device__ Sum sum_entry(const OuterBatch<Sum>& p, u32 event, u32 other) {
  const u32 words = pieces(p.vectors, 32);
  Sum total = 0;
  for (u32 word = 0; word < words; ++word) {
    for (u32 left = __ldg(p.masks + i64(event) * words + word); left; left &= left - 1) {
      const u32 vector = 32 * word + __ffs(left) - 1;
      const Sum spike = p.events.is_graded ? p.events.template at<Sum>(vector, event) : 1;
      const Sum value = p.other.template at<Sum>(vector, other);
      if (value != 0) total += spike * value;
    }
  }
  return total;
}

template <class Sum>
__global__ void __launch_bounds__(kThreads, 6) outer_batch(const OuterBatch<Sum> p) {
  const Csr& csr = p.csr;
  const i64 begin = (i64(blockIdx.x) * kThreads + threadIdx.x) / kWarp * p.span;
  const i64 end = min(begin + p.span, csr.entries);
  if (begin >= end) return;
  i64 entry = begin + threadIdx.x % kWarp;
  i32 next = read_if(entry < end, csr.indices + entry);
  RowCursor cursor = RowCursor::find(csr, begin);
  for (; entry < end; entry += kWarp) {
    const i32 column = next;
    next = read_if(entry + kWarp < end, csr.indices + entry + kWarp);
    cursor.advance(csr, entry);
    const u32 row = cursor.row;
    p.sums[entry] =
        row < csr.rows && csr.has_column(column)
            ? sum_entry(p, p.events_are_rows ? row : column, p.events_are_rows ? column : row)
            : 0;
  }
}
