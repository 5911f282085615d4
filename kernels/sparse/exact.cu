// What comes before and after a product with exact sums. See `Adder` in sums.cuh.
#include "overlap.cuh"
#include "sparse/csr.cuh"
#include "sparse/sums.cuh"

using namespace layout::exact;

template <class Weight>
struct Exact {
  Csr by_target;
  Weights<Weight> weights;
  SpikeBatch spikes;
  Destination to;
};

// A thread has this many reads under way.
constexpr int kDepth = 8;

template <class Sum>
__device__ inline i32 exponent_above(Sum size) {
  return size > 0 ? ilogb(size) + 1 : Bound::none().exponent;
}

// Clears the digits, and finds the sizes that they must allow for.
template <class Weight, class Sum>
__global__ void __launch_bounds__(kThreads, 1) find_bounds(const Exact<Weight> p) {
  const Csr& csr = p.by_target;
  const i64 thread = i64(blockIdx.x) * kThreads + threadIdx.x, threads = i64(gridDim.x) * kThreads;
  const i64 sample = p.weights.shared ? 0 : csr.entries * (threadIdx.x / 4) / (kThreads / 4);
  const Weight weight = read_if(true, p.weights.data + sample);
  u32 degree = 0;
  for (i64 first = thread; first < csr.rows; first += kDepth * threads) {
    // The low words will do, since a prepared matrix has fewer than 2^31 entries.
    const u32 stride = csr.wide_indptr ? 2 : 1;
    u32 starts[kDepth], ends[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      const u32* offset =
          static_cast<const u32*>(csr.indptr) + min(first + k * threads, csr.rows - 1ll) * stride;
      starts[k] = __ldg(offset), ends[k] = __ldg(offset + stride);
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k)
      degree = max(degree, min(ends[k] - starts[k], u32(csr.entries)));
  }
  Sum spike = p.spikes.is_graded ? 0 : 1;
  const i64 graded = p.spikes.is_graded ? p.spikes.vectors * p.spikes.stride : 0;
  for (i64 first = thread; first < graded; first += kDepth * threads) {
    Sum spikes[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k)
      spikes[k] = p.spikes.template read<Sum>(first + k * threads < graded, first + k * threads);
#pragma unroll
    for (int k = 0; k < kDepth; ++k) spike = max(spike, finite_size(spikes[k]));
  }
  for (i64 i = thread; i < p.to.count; i += threads) reinterpret_cast<uint4*>(p.to.digits)[i] = {};

  __shared__ i32 of_warps[3][kWarp];
  static_assert(kThreads == kWarp * kWarp);
  i32 largest[] = {exponent_above(finite_size(as<Sum>(weight))), exponent_above(spike),
                   i32(degree)};
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    largest[i] = max_of_lanes(largest[i]);
    if (threadIdx.x % kWarp == 0) of_warps[i][threadIdx.x / kWarp] = largest[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 3; ++i) largest[i] = max_of_lanes(of_warps[i][threadIdx.x % kWarp]);
  if (largest[0] == Bound::none().exponent) largest[0] = 0;
  if (threadIdx.x == 0) p.to.bounds[blockIdx.x] = {largest[0] + largest[1], u32(largest[2])};
}

// A whole warp sums one target's terms, in an order that never changes.
template <class Sum, class Weight>
__device__ Sum sum_in_order(const Exact<Weight>& p, i64 target) {
  const Csr& csr = p.by_target;
  const i64 vector = split_off_row(target, csr.rows), end = csr.offset(target + 1);
  Sum total = 0;
  for (i64 entry = csr.offset(target) + threadIdx.x % kWarp; entry < end; entry += kWarp) {
    const i32 source = __ldg(csr.indices + entry);
    const Sum spike = p.spikes.template at<Sum>(vector, source, csr.has_column(source));
    if (spike != 0) total += spike * as<Sum>(p.weights.read(entry));
  }
  return sum_of_lanes(total);
}

// Rounds the digits, and adds them to the sums. Each gets one term, so their order does not matter.
template <class Weight, class Sum>
__global__ void __launch_bounds__(kThreads, 1) finish(const Exact<Weight> p) {
  const Adder<Sum, true> digits(p.to);
  const Adder<Sum, false> sums(p.to);
  wait_for_earlier_kernel();
  const u32 lane = threadIdx.x % kWarp;
  const i64 threads = i64(gridDim.x) * kThreads;
  for (i64 first = i64(blockIdx.x) * kThreads + threadIdx.x; first - lane < p.to.count;
       first += kDepth * threads) {
    u64 high[kDepth], low[kDepth];
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      high[k] =
          read_written_if(first + k * threads < p.to.count, digits.high + first + k * threads);
    }
#pragma unroll
    for (int k = 0; k < kDepth; ++k)
      low[k] = read_written_if(high[k] % 2, digits.low + first + k * threads);
    u32 inexact = 0;
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      inexact |= low[k] % 2 << k;
      if (low[k] % 2 == 0 && (high[k] | low[k]) != 0)
        sums.add(first + k * threads, digits.total(high[k], low[k]));
    }
    for (u32 ks = or_of_lanes(inexact); ks != 0; ks &= ks - 1) {
      const u32 k = __ffs(ks) - 1;
      for (u32 lanes = __ballot_sync(kAllLanes, inexact >> k & 1); lanes != 0; lanes &= lanes - 1) {
        const i64 target = first - lane + k * threads + __ffs(lanes) - 1;
        const Sum total = sum_in_order<Sum>(p, target);
        if (lane == 0) sums.add(target, total);
      }
    }
  }
}
