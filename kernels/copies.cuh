// Copies from global to shared memory, which go on in the background from sm_80 on.
#pragma once
#include "types.cuh"

// Of 4, 8 or 16 bytes.
template <class T>
__device__ inline void start_copy(T* shared, const T* source) {
  const u32 address = __cvta_generic_to_shared(shared);
  if constexpr (__CUDA_ARCH__ < 800)
    *shared = *source;
  else if constexpr (sizeof(T) == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(source),
                 "n"(sizeof(T))
                 : "memory");
}

__device__ inline void finish_copies() {
  if constexpr (__CUDA_ARCH__ >= 800) asm volatile("cp.async.wait_all;" ::: "memory");
}
