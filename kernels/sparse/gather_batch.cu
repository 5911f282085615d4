// sums += W @ spikes for many vectors at once, at a cost that does not depend on activity.
//
// A team takes a row through one panel of the vectors, which transpose.cuh has laid side by side,
// and keeps the sums in registers.
#include "overlap.cuh"
#include "pack.cuh"
#include "sparse/sums.cuh"
#include "sparse/tasks.cuh"

template <class Weight>
struct GatherBatch {
  Tasks tasks;
  Weights<Weight> weights;
  SpikeBatch spikes;
  Destination to;
  const void* transposed;
  u32 width;  // vectors in a panel
};

// A lane's share of a panel.
template <class Sum>
constexpr int kShare = 16 / sizeof(Sum);
template <class Sum>
using Share = Vector<Sum, kShare<Sum>>;

// One cache line holds a column's values. If columns are sorted, the rows of a block pass over them
// together, and the first cache serves most reads.
template <class Weight, class Sum>
__device__ Share<Sum> sum_values(const GatherBatch<Weight>& p, Task task, u32 panel) {
  constexpr int kSize = kShare<Sum>;
  const Csr& csr = p.tasks.csr;
  const u32 lane = threadIdx.x % kTeam, lanes = p.width / kSize;
  const uint4* values = pinned(static_cast<const uint4*>(p.transposed) +
                               i64(panel) * csr.columns * lanes + (lane & lanes - 1));
  const i32* indices = pinned(csr.indices + task.start);
  i32 next_column = lane < task.length ? __ldg(indices + lane) : -1;
  Weight next_weight = p.weights.read(task.start + lane, lane < task.length);

  Share<Sum> total = {};
  const u32 longest = max_of_lanes(task.length);
#pragma unroll 1
  for (u32 done = 0; done < longest; done += kTeam) {
    const Sum weight = csr.has_column(next_column) ? as<Sum>(next_weight) : 0;
    const u32 column = csr.has_column(next_column) ? next_column : 0;
    Share<Sum> spikes[kTeam];
#pragma unroll
    for (int k = 0; k < kTeam; ++k) {
      spikes[k] =
          read_whole<Share<Sum>>(values + u64(__shfl_sync(kAllLanes, column, k, kTeam)) * lanes);
    }
    const u32 next = done + kTeam + lane;
    next_column = next < task.length ? __ldg(indices + next) : -1;
    next_weight = p.weights.read(task.start + next, next < task.length);
#pragma unroll
    for (int k = 0; k < kTeam; ++k) {
      const Sum own = __shfl_sync(kAllLanes, weight, k, kTeam);
#pragma unroll
      for (int i = 0; i < kSize; ++i) total.values[i] += own * spikes[k].values[i];
    }
  }

  bool has_nan = false;
#pragma unroll
  for (int i = 0; i < kSize; ++i) has_nan |= total.values[i] != total.values[i];
  if (!has_nan) return total;
  // It may have come through a silent source or a missing entry, which must add nothing.
  total = {};
#pragma unroll 1
  for (u32 entry = 0; entry < task.length; ++entry) {
    const i32 column = __ldg(indices + entry);
    if (!csr.has_column(column)) continue;
    const auto spikes = read_whole<Share<Sum>>(values + u64(column) * lanes);
    const Sum weight = as<Sum>(p.weights.read(task.start + entry));
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (spikes.values[i] != 0) total.values[i] += weight * spikes.values[i];
    }
  }
  return total;
}

// Trades half of a lane's sums with the lane `distance` away, and adds what it gets.
template <int Kept, class Sum>
__device__ inline void fold(Sum (&sums)[32], int distance) {
  const bool is_upper = threadIdx.x & distance;
#pragma unroll
  for (int i = 0; i < Kept; ++i) {
    const Sum given = is_upper ? sums[i] : sums[Kept + i],
              kept = is_upper ? sums[Kept + i] : sums[i];
    sums[i] = kept + __shfl_xor_sync(kAllLanes, given, distance);
  }
}

// For bools, a word holds a column's spikes. Each lane takes its own entries through all 32.
template <class Weight, class Sum>
__device__ Share<Sum> sum_bits(const GatherBatch<Weight>& p, Task task, u32 panel) {
  constexpr int kDepth = 4;
  const Csr& csr = p.tasks.csr;
  const u32 words = pieces(p.spikes.vectors, 32);
  const u32* bits = pinned(static_cast<const u32*>(p.transposed) + panel);
  const i32* indices = pinned(csr.indices + task.start);
  const Weights<Weight> own = p.weights.from(task.start);
  Sum sums[32] = {};
#pragma unroll 1
  for (u32 done = threadIdx.x % kTeam; done < task.length; done += kDepth * kTeam) {
    u32 entries[kDepth], columns[kDepth];
    Weight weights[kDepth];
    u32 active[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      entries[d] = min(done + d * kTeam, task.length - 1);
      columns[d] = __ldg(indices + entries[d]);
    }
    own.read(entries, weights);
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      active[d] = __ldg(bits + u64(min(columns[d], csr.columns - 1)) * words);
      if (columns[d] >= csr.columns || done + d * kTeam >= task.length) active[d] = 0;
    }
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const Sum weight = as<Sum>(weights[d]);
#pragma unroll
      for (int k = 0; k < 32; ++k) {
        if (active[d] & 1u << k) sums[k] += weight;
      }
    }
  }
  fold<16>(sums, 4), fold<8>(sums, 2), fold<4>(sums, 1);
  return {{sums[0], sums[1], sums[2], sums[3]}};
}

template <class Weight, class Sum, bool HasBits, bool IsExact>
__global__ void __launch_bounds__(kThreads, 1) gather_batch(const GatherBatch<Weight> p) {
  const Chained chained(p.to.is_followed);
  const Soundness<Sum> soundness{p.tasks.csr, static_cast<Sum*>(p.to.sums), p.to.count};
  if (!p.to.gate.template is_open<Sum>(p.spikes)) return;
  wait_for_earlier_kernel();
  const Tasks& tasks = p.tasks;
  const u32 panels = pieces(p.spikes.vectors, p.width), own = threadIdx.x % kTeam * kShare<Sum>;

  // All rows come first, since most chunks prove to be no work.
  const i64 row_tasks = i64(panels) * tasks.csr.rows, count = row_tasks + panels * tasks.chunks;
  for (i64 first = i64(blockIdx.x) * kTeams; first < count; first += i64(gridDim.x) * kTeams) {
    i64 index = first + threadIdx.x / kTeam;
    const bool is_row = index < row_tasks;
    if (!is_row) index -= row_tasks;
    // Neighbours share what costs most to read: a panel of values, or else a row's weights.
    u32 panel;
    if (HasBits || !is_row) {
      const i64 task = split_off_row(index, panels);
      panel = index, index = task;
    } else {
      panel = split_off_row(index, tasks.csr.rows);
    }
    const Task task = is_row ? tasks.of_row(index) : tasks.of_chunk(index);
    if (!__any_sync(kAllLanes, task.length > 0)) continue;
    Share<Sum> total;
    if constexpr (HasBits) {
      total = sum_bits<Weight, Sum>(p, task, panel);
    } else {
      total = sum_values<Weight, Sum>(p, task, panel);
    }

    const Adder<Sum, IsExact> adder(p.to);
#pragma unroll
    for (int k = 0; k < kShare<Sum>; ++k) {
      const i64 vector = i64(panel) * p.width + own + k;
      if (own < p.width && vector < p.spikes.vectors && total.values[k] != 0) {
        adder.add(vector * tasks.csr.rows + task.row, total.values[k]);
      }
    }
  }
}
