// From sm_90, a kernel launched with `Start::Early` may start before the one ahead of it ends.
// Elsewhere, and after an ordinary launch, these do nothing.
#pragma once

#include "types.cuh"

// Only where the next one is ours. XLA starts its own kernels early too, and their compiler moves
// loads ahead of their wait.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// What the earlier kernel wrote must then be read with `read_written_if`.
__device__ inline void wait_for_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Unlike the read-only load of `read_if`, the compiler cannot move this ahead of the wait.
template <class T>
__device__ inline T read_written_if(bool wanted, const T* address, T otherwise = {}) {
  return wanted ? *address : otherwise;
}

// For a kernel that may have no need to wait. It lets another of ours start at once, and its first
// block waits on the way out, so that what follows still finds every earlier kernel ended.
struct Chained {
  __device__ explicit Chained(bool is_followed) {
    if (is_followed) let_next_kernel_start();
  }
  __device__ ~Chained() {
    if (blockIdx.x == 0) wait_for_earlier_kernel();
  }
};
