// Moves a ring's current slot into an array of its own, and leaves zeros.
#include "synapse/ring.cuh"

// Also in src/ops/synapse/arrivals.rs.
constexpr int kThreads = 256, kDepth = 4;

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
  const u32 now = p.ring.now(vector);
  T* const slot = p.ring.template at<T>(vector, now, 0);
  const T* const next = p.ring.template at<T>(vector, now + 1, 0);
  T values[kDepth];
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    const u32 target = first + d * kThreads;
    values[d] = target < p.ring.targets ? slot[target] : 0;
    // A large ring does not stay in the cache, and the next step will wait for this.
    if (target < p.ring.targets && threadIdx.x % (32 / sizeof(T)) == 0)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(next + target));
  }
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    const u32 target = first + d * kThreads;
    if (target >= p.ring.targets) return;
    p.arrived[i64(vector) * p.ring.targets + target] = values[d];
    if (values[d] != 0) slot[target] = 0;
  }
}
