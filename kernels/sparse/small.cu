// A small matrix and a large batch. Each block keeps all that its vectors touch in shared memory.
#include "sparse/csr.cuh"
#include "sparse/sums.cuh"

using namespace layout::small;
constexpr u32 kWarps = kThreads / kWarp;

template <class Weight>
struct Small {
  Csr csr;
  Weights<Weight> weights;
  SpikeBatch spikes;
  SpikeBatch right;  // only for the outer product
  f32* sums;
  i64 count;
};

extern __shared__ f32 cells[];

// A warp calls `visit(entry, column, spike)` for the entries of one vector's active rows.
template <class Weight, class Visit>
__device__ void for_each_event(const Small<Weight>& p, u32 vector, Visit visit) {
  constexpr int kDepth = 8;
  const u32 lane = threadIdx.x % kWarp;
#pragma unroll 1
  for (u32 round = 0; round < p.csr.rows; round += kDepth * kWarp) {
    f32 spikes[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const u32 row = round + d * kWarp + lane;
      spikes[d] = p.spikes.template at<f32>(vector, row, row < p.csr.rows);
    }
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
#pragma unroll 1
      for (u32 rest = __ballot_sync(kAllLanes, spikes[d] != 0); rest; rest &= rest - 1) {
        const u32 row = round + d * kWarp + __ffs(rest) - 1, end = p.csr.offset(row + 1);
        const f32 spike = __shfl_sync(kAllLanes, spikes[d], __ffs(rest) - 1);
#pragma unroll 1
        for (u32 entry = p.csr.offset(row) + lane; entry < end; entry += kWarp) {
          const i32 column = __ldg(p.csr.indices + entry);
          if (p.csr.has_column(column)) visit(entry, column, spike);
        }
      }
    }
  }
}

// sums += spikes @ W, with a warp for each vector.
template <class Weight>
__global__ void __launch_bounds__(kThreads) scatter_small(const Small<Weight> p) {
  const Soundness<f32> soundness{p.csr, p.sums, p.count};
  const u32 vector = blockIdx.x * kWarps + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (vector >= p.spikes.vectors) return;
  f32* const own = cells + threadIdx.x / kWarp * p.csr.columns;
  for (u32 column = lane; column < p.csr.columns; column += kWarp) own[column] = 0;
  __syncwarp();
  for_each_event(p, vector, [&](u32 entry, u32 column, f32 spike) {
    atomicAdd(own + column, as<f32>(p.weights.read(entry)) * spike);
  });
  __syncwarp();
  for (u32 column = lane; column < p.csr.columns; column += kWarp)
    if (own[column] != 0) atomicAdd(p.sums + i64(vector) * p.csr.columns + column, own[column]);
}

// sums += W @ spikes, with a lane for each of 32 vectors. A spare word in each row of the two
// arrays lets lanes run along either axis.
template <class Weight>
__global__ void __launch_bounds__(kThreads) gather_small(const Small<Weight> p) {
  const Soundness<f32> soundness{p.csr, p.sums, p.count};
  const u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, first = blockIdx.x * kWarp;
  const u32 rows = p.csr.rows, columns = p.csr.columns, vectors = min(p.spikes.vectors - first, kWarp);
  f32 (*const spikes)[kWarp + 1] = reinterpret_cast<f32(*)[kWarp + 1]>(cells);
  f32 (*const totals)[kWarp + 1] = spikes + columns + 1;
  for (u32 vector = warp; vector < kWarp; vector += kWarps) {
#pragma unroll 8
    for (u32 column = lane; column <= columns; column += kWarp) {
      const bool exists = vector < vectors && column < columns;
      spikes[column][vector] = p.spikes.template at<f32>(first + vector, column, exists);
    }
  }
  __syncthreads();
  for (u32 row = warp; row < rows; row += kWarps) {
    f32 total = 0;
    for (u32 start = p.csr.offset(row), end = p.csr.offset(row + 1); start < end; start += kWarp) {
      const bool exists = start + lane < end;
      const u32 column = exists ? min(u32(__ldg(p.csr.indices + start + lane)), columns) : columns;
      const f32 weight = as<f32>(p.weights.read(start + lane, exists));
#pragma unroll 1
      for (u32 done = 0; done < min(end - start, kWarp); done += 4) {
#pragma unroll
        for (u32 k = done; k < done + 4; ++k) {
          const f32 spike = spikes[__shfl_sync(kAllLanes, column, k)][lane];
          const f32 own = __shfl_sync(kAllLanes, weight, k);
          if (spike != 0) total += own * spike;
        }
      }
    }
    totals[row][lane] = total;
  }
  __syncthreads();
  for (u32 vector = warp; vector < vectors; vector += kWarps) {
    for (u32 row = lane; row < rows; row += kWarp) {
      if (const f32 total = totals[row][vector]; total != 0)
        atomicAdd(p.sums + i64(first + vector) * rows + row, total);
    }
  }
}

// sums[entry] += spikes[:, row] . right[:, column]. A block adds up its own vectors first.
template <class Weight>
__global__ void __launch_bounds__(kThreads) outer_small(const Small<Weight> p) {
  const Soundness<f32> soundness{p.csr, p.sums, p.count};
  for (u32 entry = threadIdx.x; entry < p.csr.entries; entry += kThreads) cells[entry] = 0;
  __syncthreads();
  for (i64 vector = blockIdx.x * kWarps + threadIdx.x / kWarp; vector < p.spikes.vectors;
       vector += gridDim.x * kWarps) {
    for (u32 column = threadIdx.x % kWarp * 8; column < p.csr.columns; column += 8 * kWarp)
      p.right.template prefetch<f32>(vector, column);
    for_each_event(p, vector, [&](u32 entry, u32 column, f32 spike) {
      const f32 right = p.right.template at<f32>(vector, column);
      if (right != 0) atomicAdd(cells + entry, spike * right);
    });
  }
  __syncthreads();
  for (u32 entry = threadIdx.x; entry < p.csr.entries; entry += kThreads)
    if (cells[entry] != 0) atomicAdd(p.sums + entry, cells[entry]);
}
