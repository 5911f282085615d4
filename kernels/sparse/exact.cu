// What comes before and after a product with exact sums. See `Adder` in sums.cuh.
#include "sparse/csr.cuh"
#include "sparse/sums.cuh"

constexpr int kThreads = 1024;  // also in src/ops/sparse/exact.rs

template <class Weight>
struct Exact {
  Csr by_target;
  Weights<Weight> weights;
  Spikes spikes;
  Destination to;
};

template <class T>
__device__ T max_of_block(T value) {
  __shared__ T of_warps[kThreads / kWarp];
  value = max_of_lanes(value);
  __syncthreads();
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return max_of_lanes(of_warps[threadIdx.x % kWarp]);
}

// Clears the digits, and finds the sizes that they must allow for.
template <class Weight, class Sum>
__global__ void __launch_bounds__(kThreads) survey(const Exact<Weight> p) {
  const Csr& csr = p.by_target;
  const i64 thread = i64(blockIdx.x) * kThreads + threadIdx.x, threads = i64(gridDim.x) * kThreads;
  const i64 sample = p.weights.shared ? 0 : csr.entries * (threadIdx.x / 4) / (kThreads / 4);
  const Weight sampled = read_if(true, p.weights.data + sample);
  for (i64 i = thread; i < p.to.count; i += threads) reinterpret_cast<uint4*>(p.to.digits)[i] = {};
  u32 degree = 0;
#pragma unroll 4
  for (i64 target = thread; target < csr.rows; target += threads) {
    degree = max(degree, u32(max(csr.offset(target + 1) - csr.offset(target), 0ll)));
  }
  Sum spike = 1;
  if (p.spikes.is_graded) {
    spike = 0;
#pragma unroll 4
    for (i64 i = thread; i < p.spikes.vectors * p.spikes.stride; i += threads) {
      spike = max(spike, finite_size(p.spikes.template read<Sum>(true, i)));
    }
    spike = max_of_block(spike);
  }
  const Sum weight = max_of_block(finite_size(as<Sum>(sampled)));
  Finding found = Finding::none();
  found.degree = max_of_block(degree);
  if (spike > 0) found.exponent = (weight > 0 ? ilogb(weight) : 0) + ilogb(spike) + 2;
  if (threadIdx.x == 0) p.to.findings[blockIdx.x] = found;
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

// Rounds the digits, and adds them to the sums.
template <class Weight, class Sum>
__global__ void __launch_bounds__(kThreads) finish(const Exact<Weight> p) {
  const Adder<Sum, true> digits(p.to);
  const u32 lane = threadIdx.x % kWarp;
  for (i64 first = i64(blockIdx.x) * kThreads + threadIdx.x - lane; first < p.to.count;
       first += i64(gridDim.x) * kThreads) {
    const i64 target = min(first + lane, p.to.count - 1);
    Sum* const sum = static_cast<Sum*>(p.to.sums) + target;
    const bool exists = first + lane < p.to.count;
    const Sum before = exists ? *sum : 0;
    Sum total = digits.total(target);
    for (u32 left = __ballot_sync(kAllLanes, exists && !digits.holds(target)); left;
         left &= left - 1) {
      const Sum again = sum_in_order<Sum>(p, first + __ffs(left) - 1);
      if (lane == __ffs(left) - 1) total = again;
    }
    if (exists && total != 0) *sum = before + total;
  }
}
