// An array with a row for each trial.
#pragma once
#include "types.cuh"

struct alignas(8) Array {
  char* address;
  u64 stride;

  template <class T>
  __device__ T* of(u32 trial) const {
    T* pointer = reinterpret_cast<T*>(address + trial * stride);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }
};
