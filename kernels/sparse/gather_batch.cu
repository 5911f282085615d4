// sums += W @ spikes for many vectors at once, at a cost that does not depend on activity.
//
// `turn` lays a slab of vectors side by side, so that one cache line holds a column's spikes. Eight
// lanes then take a row, and keep its sums in registers. The rows of a block pass over the columns
// together if those are sorted, so that the first cache serves many reads. Long rows are cut into
// chunks as in events.cuh.
#include "sparse/csr.cuh"
#include "sparse/spikes.cuh"
#include "sparse/sums.cuh"

// These two are also in src/ops/sparse/gather_batch.rs.
constexpr int kThreads = 1024;
constexpr int kTeam = 8;

template <class Sum>
struct alignas(16) Lane {
  static constexpr int kSize = 16 / sizeof(Sum);
  Sum of[kSize];
};

template <class Sum>
struct Turned {
  Spikes spikes;
  Destination to;
  Lane<Sum>* values;  // [slabs, columns, lanes]
  u32 vectors;
  u32 slabs;
  u32 lanes;  // even, and at most a team
};

template <class Sum>
__global__ void __launch_bounds__(kThreads) turn(const Turned<Sum> p) {
  if (!p.to.is_wanted()) return;
  constexpr int kSize = Lane<Sum>::kSize;
  const u32 columns = p.spikes.size, pairs = p.lanes / 2;
  for (i64 i = i64(blockIdx.x) * kThreads + threadIdx.x; i < i64(p.slabs) * pairs * columns;
       i += i64(gridDim.x) * kThreads) {
    i64 column = i;
    const u32 pair = split_off_row(column, columns);
    Lane<Sum> lanes[2];
#pragma unroll
    for (int k = 0; k < 2 * kSize; ++k) {
      const u32 vector = 2 * kSize * pair + k;
      lanes[k / kSize].of[k % kSize] =
          p.spikes.template at<Sum>(vector, column, vector < p.vectors);
    }
    Lane<Sum>* place =
        p.values + (i64(pair / pairs) * columns + column) * p.lanes + pair % pairs * 2;
    place[0] = lanes[0], place[1] = lanes[1];
  }
}

template <class Weight, class Sum>
struct GatherBatch {
  Csr csr;
  Weights<Weight> weights;
  Turned<Sum> turned;
  i64 chunk;  // a power of two
  i64 chunks;
};

struct Task {
  i64 start;
  u32 row, length;

  __device__ static Task of_row(const Csr& csr, i64 row, i64 chunk) {
    if (row >= csr.rows) return {};
    const i64 start = csr.offset(row), end = min(csr.offset(row + 1), handover(start, chunk));
    return {start, u32(row), u32(max(end - start, 0ll))};
  }

  __device__ static Task of_chunk(const Csr& csr, i64 start, i64 chunk) {
    const i64 row = start < csr.entries ? row_holding(csr, start - chunk, start) : -1;
    if (row < 0 || row >= csr.rows) return {};
    return {start, u32(row), u32(min(csr.offset(row + 1) - start, chunk))};
  }
};

template <class Weight, class Sum>
__device__ Lane<Sum> sum_task(const GatherBatch<Weight, Sum>& p, Task task, u32 slab) {
  const u32 lane = threadIdx.x % kTeam, lanes = p.turned.lanes;
  const Lane<Sum>* values = pinned(p.turned.values + i64(slab) * p.csr.columns * lanes + lane);
  const u32 columns = lane < lanes ? p.csr.columns : 0, longest = max_of_lanes(task.length);
  const i32* indices = pinned(p.csr.indices + task.start);
  i32 next_column = lane < task.length ? __ldg(indices + lane) : -1;
  Weight next_weight = p.weights.read(task.start + lane, lane < task.length);

  Lane<Sum> total = {};
#pragma unroll 1
  for (u32 done = 0; done < longest; done += kTeam) {
    const Sum weight = as<Sum>(next_weight);
    Lane<Sum> spikes[kTeam];
#pragma unroll
    for (int k = 0; k < kTeam; ++k) {
      const u32 column = __shfl_sync(kAllLanes, next_column, k, kTeam);
      uint4 bits = {};
      if (column < columns)
        bits = __ldg(reinterpret_cast<const uint4*>(values + u64(column) * lanes));
      memcpy(&spikes[k], &bits, sizeof(bits));
    }
    const u32 next = done + kTeam + lane;
    next_column = next < task.length ? __ldg(indices + next) : -1;
    next_weight = p.weights.read(task.start + next, next < task.length);
#pragma unroll
    for (int k = 0; k < kTeam; ++k) {
      const Sum own = __shfl_sync(kAllLanes, weight, k, kTeam);
#pragma unroll
      for (int i = 0; i < Lane<Sum>::kSize; ++i) {
        if (spikes[k].of[i] != 0) total.of[i] += own * spikes[k].of[i];
      }
    }
  }
  return total;
}

template <class Weight, class Sum, bool IsExact>
__global__ void __launch_bounds__(kThreads, 1) gather_batch(const GatherBatch<Weight, Sum> p) {
  constexpr int kTeams = kThreads / kTeam;
  const Turned<Sum>& turned = p.turned;
  if (!turned.to.is_wanted()) return;
  const i64 row_rounds = pieces(p.csr.rows, kTeams),
            chunk_rounds = (p.chunks + kTeams - 1) / kTeams;

  // All rows come first, since most chunks turn out to be no work.
  for (i64 i = blockIdx.x; i < (row_rounds + chunk_rounds) * turned.slabs; i += gridDim.x) {
    const bool is_row = i < row_rounds * turned.slabs;
    i64 round = is_row ? i : i - row_rounds * turned.slabs;
    const u32 slab = split_off_row(round, is_row ? row_rounds : chunk_rounds);
    const i64 index = round * kTeams + threadIdx.x / kTeam;
    const Task task = is_row ? Task::of_row(p.csr, index, p.chunk)
                             : Task::of_chunk(p.csr, (index + 1) * p.chunk, p.chunk);
    if (!__any_sync(kAllLanes, task.length > 0)) continue;
    const Lane<Sum> total = sum_task(p, task, slab);

    const Adder<Sum, IsExact> adder(turned.to);
    const i64 vector = (i64(slab) * turned.lanes + threadIdx.x % kTeam) * Lane<Sum>::kSize;
#pragma unroll
    for (int k = 0; k < Lane<Sum>::kSize; ++k) {
      // The sums of vectors that do not exist stay zero.
      if (total.of[k] != 0) adder.add((vector + k) * p.csr.rows + task.row, total.of[k]);
    }
  }
}
