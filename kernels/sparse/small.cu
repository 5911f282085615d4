// A small matrix and a large batch. A block has the whole matrix in shared memory, and all that its
// vectors touch.
#include "sparse/csr.cuh"
#include "sparse/sums.cuh"

using namespace layout::small;
constexpr u32 kWarps = kThreads / kWarp;

template <class Weight>
struct Small {
  Csr csr;
  Weights<Weight> weights;  // none for the outer product
  SpikeBatch spikes;
  SpikeBatch right;  // only for the outer product
  f32* sums;
  i64 count;
};

// A column outside the matrix is the one after its last.
struct alignas(8) Entry {
  u32 column;
  f32 value;
};

extern __shared__ Entry entries[];

// It is whole after the block's next barrier.
struct Staged {
  u32* offsets;
  f32* cells;

  template <class Weight>
  __device__ explicit Staged(const Small<Weight>& p)
      : offsets(reinterpret_cast<u32*>(entries + p.csr.entries)),
        cells(reinterpret_cast<f32*>(offsets + p.csr.rows + 1)) {
#pragma unroll 4
    for (u32 k = threadIdx.x; k < u32(p.csr.entries); k += kThreads) {
      const u32 column = min(u32(__ldg(p.csr.indices + k)), p.csr.columns);
      entries[k] = {column, as<f32>(p.weights.read(k, p.weights.data != nullptr))};
    }
    for (u32 row = threadIdx.x; row <= p.csr.rows; row += kThreads)
      offsets[row] = p.csr.offset(row);
  }

  // A warp calls `visit(entry, spike)` for the entries of one vector's active rows.
  template <class Visit>
  __device__ void for_each_event(const SpikeBatch& spikes, u32 vector, Visit visit) const {
    const u32 lane = threadIdx.x % kWarp;
    f32 next = spikes.at<f32>(vector, lane, lane < spikes.size);
#pragma unroll 1
    for (u32 first = 0; first < spikes.size; first += kWarp) {
      const f32 own = next;
      next = spikes.at<f32>(vector, first + kWarp + lane, first + kWarp + lane < spikes.size);
#pragma unroll 1
      for (u32 rest = __ballot_sync(kAllLanes, own != 0); rest; rest &= rest - 1) {
        const u32 place = __ffs(rest) - 1, end = offsets[first + place + 1];
        const f32 spike = __shfl_sync(kAllLanes, own, place);
#pragma unroll 1
        for (u32 k = offsets[first + place] + lane; k < end; k += kWarp) visit(entries[k], spike);
      }
    }
  }
};

// Has a warp's vector on its way to the cache.
__device__ inline void fetch(const SpikeBatch& spikes, u32 vector) {
  for (u32 k = threadIdx.x % kWarp * 8; k < spikes.size && vector < spikes.vectors; k += 8 * kWarp)
    spikes.prefetch<f32>(vector, k);
}

// sums += spikes @ W, with a warp for each vector.
template <class Weight>
__global__ void __launch_bounds__(kThreads, 2) scatter_small(const Small<Weight> p) {
  const Soundness<f32> soundness{p.csr, p.sums, p.count};
  const u32 vector = blockIdx.x * kWarps + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  fetch(p.spikes, vector);
  const Staged matrix(p);
  f32* const own = matrix.cells + threadIdx.x / kWarp * (p.csr.columns + 1);
  for (u32 column = lane; column <= p.csr.columns; column += kWarp) own[column] = 0;
  __syncthreads();
  if (vector >= p.spikes.vectors) return;
  matrix.for_each_event(p.spikes, vector, [&](Entry entry, f32 spike) {
    atomicAdd(own + entry.column, entry.value * spike);
  });
  __syncwarp();
  f32* const sums = p.sums + i64(vector) * p.csr.columns;
  for (u32 column = lane; column < p.csr.columns; column += kWarp)
    atomicAdd(sums + column, own[column]);
}

// sums += W @ spikes, with a lane for each of 32 vectors. A spare word in each row of the two
// arrays lets lanes run along either axis.
template <class Weight>
__global__ void __launch_bounds__(kThreads, 2) gather_small(const Small<Weight> p) {
  static_assert(kWarps == kWarp);
  const Soundness<f32> soundness{p.csr, p.sums, p.count};
  const u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp,
            vector = blockIdx.x * kWarp + warp;
  const u32 rows = p.csr.rows, columns = p.csr.columns;
  fetch(p.spikes, vector);
  const Staged matrix(p);
  f32(*const spikes)[kWarp + 1] = reinterpret_cast<f32(*)[kWarp + 1]>(matrix.cells);
  f32(*const totals)[kWarp + 1] = spikes + columns + 1;
#pragma unroll 4
  for (u32 column = lane; column <= columns; column += kWarp) {
    const bool exists = vector < p.spikes.vectors && column < columns;
    spikes[column][warp] = p.spikes.template at<f32>(vector, column, exists);
  }
  __syncthreads();
  for (u32 row = warp; row < rows; row += kWarps) {
    f32 total = 0;
#pragma unroll 4
    for (u32 k = matrix.offsets[row], end = matrix.offsets[row + 1]; k < end; ++k) {
      const Entry entry = entries[k];
      if (const f32 spike = spikes[entry.column][lane]; spike != 0) total += entry.value * spike;
    }
    totals[row][lane] = total;
  }
  __syncthreads();
  for (u32 row = lane; row < rows && vector < p.spikes.vectors; row += kWarp)
    atomicAdd(p.sums + i64(vector) * rows + row, totals[row][warp]);
}

// sums[entry] += spikes[:, row] . right[:, column]. A block adds up its own vectors first.
template <class Weight>
__global__ void __launch_bounds__(kThreads, 2) outer_small(const Small<Weight> p) {
  const Soundness<f32> soundness{p.csr, p.sums, p.count};
  const u32 first = blockIdx.x * kWarps + threadIdx.x / kWarp, columns = p.csr.columns;
  fetch(p.spikes, first), fetch(p.right, first);
  const Staged matrix(p);
  f32* const right = matrix.cells + threadIdx.x / kWarp * (columns + 1);
  __syncthreads();
  for (u32 vector = first; vector < p.spikes.vectors; vector += gridDim.x * kWarps) {
#pragma unroll 4
    for (u32 column = threadIdx.x % kWarp; column <= columns; column += kWarp)
      right[column] = p.right.template at<f32>(vector, column, column < columns);
    __syncwarp();
    matrix.for_each_event(p.spikes, vector, [&](Entry& entry, f32 spike) {
      if (const f32 value = right[entry.column]; value != 0) atomicAdd(&entry.value, spike * value);
    });
    __syncwarp();
  }
  __syncthreads();
  for (u32 k = threadIdx.x; k < u32(p.csr.entries); k += kThreads)
    atomicAdd(p.sums + k, entries[k].value);
}
