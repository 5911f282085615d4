// What comes before and after a product whose kernel hangs on activity, or whose sums are exact.
#include "sparse/csr.cuh"
#include "sparse/spikes.cuh"
#include "sparse/sums.cuh"

constexpr int kThreads = 512;  // also in src/ops/sparse/survey.rs

template <class Weight>
struct Survey {
  Csr by_source;  // with no rows, unless activity is to be counted
  Csr by_target;
  Weights<Weight> weights;  // in the order of `by_target`
  Spikes spikes;
  i64 vectors;
  Destination to;
};

// Finds the sizes that exact sums must allow for, and clears their digits.
template <class Sum, class Weight>
__device__ void prepare_digits(const Survey<Weight>& p, Sum largest_spike, Finding& found) {
  const i64 thread = i64(blockIdx.x) * kThreads + threadIdx.x, threads = i64(gridDim.x) * kThreads;
  const i64 sample = p.weights.shared ? 0 : p.by_target.entries * threadIdx.x / kThreads;
  Sum weight = finite_size(read<Sum>(p.weights.data + sample));
  for (i64 target = thread; target < p.by_target.rows; target += threads) {
    const i64 degree = p.by_target.offset(target + 1) - p.by_target.offset(target);
    found.degree = max(found.degree, u32(max(degree, 0ll)));
  }
  for (i64 i = thread; i < p.to.count; i += threads) reinterpret_cast<uint4*>(p.to.digits)[i] = {};

  __shared__ Sum weights[kThreads / kWarp];
  weight = max_of_lanes(weight);
  if (threadIdx.x % kWarp == 0) weights[threadIdx.x / kWarp] = weight;
  __syncthreads();
  weight = max_of_lanes(weights[threadIdx.x % (kThreads / kWarp)]);
  if (largest_spike > 0)
    found.exponent = (weight > 0 ? ilogb(weight) : 0) + ilogb(largest_spike) + 2;
}

template <class Weight, class Sum>
__global__ void __launch_bounds__(kThreads) survey(const Survey<Weight> p) {
  Finding found = Finding::none();
  Sum largest_spike = 1;
  if (p.by_source.rows > 0 || p.spikes.is_graded) {
    largest_spike = 0;
    const i64 per_vector = pieces(p.spikes.size, 16);
    for (i64 unit = i64(blockIdx.x) * kThreads + threadIdx.x; unit < p.vectors * per_vector;
         unit += i64(gridDim.x) * kThreads) {
      i64 first = unit;
      const i64 vector = split_off_row(first, per_vector);
      first *= 16;
      u32 left = p.spikes.template active_among<Sum, 1>(vector, first, 0);
      for (; left != 0; left &= left - 1) {
        const u32 source = first + __ffs(left) - 1;
        if (p.by_source.rows > 0) {
          found.active += max(p.by_source.offset(source + 1) - p.by_source.offset(source), 0ll);
        }
        if constexpr (kIsFloat<Sum>) {
          if (!p.to.digits) continue;
          largest_spike =
              max(largest_spike, finite_size(p.spikes.template at<Sum>(vector, source)));
        }
      }
    }
  }
  if constexpr (kIsFloat<Sum>) {
    if (p.to.digits) prepare_digits(p, largest_spike, found);
  }

  __shared__ Finding of_warps[kThreads / kWarp];
  found = found.across_warp();
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = found;
  __syncthreads();
  found = Finding::merged(of_warps, kThreads / kWarp);
  if (threadIdx.x == 0) const_cast<Finding*>(p.to.findings)[blockIdx.x] = found;
}

// A whole warp sums one target's terms, in an order that never changes.
template <class Sum, class Weight>
__device__ Sum sum_in_order(const Survey<Weight>& p, i64 target) {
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
__global__ void __launch_bounds__(kThreads) finish(const Survey<Weight> p) {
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
