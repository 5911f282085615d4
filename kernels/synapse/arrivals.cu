// Moves a ring's current slot into an array of its own, and leaves zeros.
#include "synapse/ring.cuh"

using namespace layout::arrivals;

template <class T>
struct Arrivals {
  Ring ring;
  T* arrived;  // [vectors, targets]
  u32 blocks_per_vector;
};

template <class T>
__global__ void __launch_bounds__(kThreads) take_arrivals(const Arrivals<T> p) {
  const u32 vector = blockIdx.x / p.blocks_per_vector;
  const u32 first = blockIdx.x % p.blocks_per_vector * kDepth * kThreads + threadIdx.x;
  T* const slot = p.ring.template at<T>(vector, p.ring.now(vector), 0);
  T values[kDepth];
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    const u32 target = first + d * kThreads;
    values[d] = target < p.ring.targets ? slot[target] : 0;
  }
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    const u32 target = first + d * kThreads;
    if (target >= p.ring.targets) return;
    p.arrived[i64(vector) * p.ring.targets + target] = values[d];
    if (values[d] != 0) slot[target] = 0;
  }
}
