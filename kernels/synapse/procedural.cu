// Products with a matrix whose entries are drawn again whenever they are needed.
#include "lanes.cuh"
#include "sparse/spikes.cuh"
#include "synapse/draws.cuh"

using namespace layout::procedural;

template <class Sum>
struct Procedural {
  SpikeBatch spikes;
  const u32* seed;
  const Sum* weights;  // one for all, or the two ends of a range
  Sum* sums;
  u32 rows, columns, outdegree;
  u32 pieces;  // that a row is cut into, for scattering
  bool has_range;
};

// A task is one piece of each active row among `kThreads`.
template <class Sum>
__global__ void __launch_bounds__(kThreads) procedural_scatter(const Procedural<Sum> p) {
  __shared__ u32 active_rows[kThreads];
  __shared__ Sum active_spikes[kThreads];
  __shared__ u32 tally;  // never reset: each thread keeps what it `settled` at
  if (threadIdx.x == 0) tally = 0;
  const Draws<Sum> draws(p.seed, p.weights, p.has_range, p.columns);
  const u32 groups = pieces(p.rows, kThreads), width = pieces(p.outdegree, p.pieces);
  const i64 tasks = i64(p.spikes.vectors) * groups * p.pieces;
  u32 settled = 0;
  for (i64 task = blockIdx.x; task < tasks; task += gridDim.x) {
    i64 piece = task;
    i64 group = split_off_row(piece, p.pieces);
    const i64 vector = split_off_row(group, groups);
    const u32 row = group * kThreads + threadIdx.x, first = piece * width;
    const Sum spike = p.spikes.template at<Sum>(vector, row, row < p.rows);
    __syncthreads();
    if (spike != 0) {
      const u32 slot = atomicAdd(&tally, 1) - settled;
      active_rows[slot] = row, active_spikes[slot] = spike;
    }
    __syncthreads();
    const u32 count = tally - settled;
    settled += count;

    const u32 length = min(first + width, p.outdegree) - min(first, p.outdegree);
    Sum* const sums = p.sums + vector * p.columns;
    for (u32 i = threadIdx.x; i < count * length; i += kThreads) {
      u32 column;
      const Sum weight = draws.entry(active_rows[i / length], first + i % length, column);
      atomicAdd(sums + column, weight * active_spikes[i / length]);
    }
  }
}

// A warp takes a row.
template <class Sum>
__global__ void __launch_bounds__(kThreads) procedural_gather(const Procedural<Sum> p) {
  i64 row = (i64(blockIdx.x) * kThreads + threadIdx.x) / kWarp;
  const i64 vector = split_off_row(row, p.rows);
  if (vector >= p.spikes.vectors) return;
  const Draws<Sum> draws(p.seed, p.weights, p.has_range, p.columns);
  Sum sum = 0;
#pragma unroll 4
  for (u32 place = threadIdx.x % kWarp; place < p.outdegree; place += kWarp) {
    u32 column;
    const Sum weight = draws.entry(row, place, column);
    const Sum spike = p.spikes.template at<Sum>(vector, column);
    sum += spike != 0 ? weight * spike : 0;
  }
  sum = sum_of_lanes(sum);
  if (threadIdx.x % kWarp == 0) p.sums[vector * p.rows + row] += sum;
}
