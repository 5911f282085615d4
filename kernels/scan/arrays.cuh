// What the loop that src/ops/scan/codegen.rs writes reads and writes.
#pragma once
#include "program/values.cuh"

struct Arrays {
  void* arrays[layout::scan::kMostArrays];
  u32 elements, steps;

  template <class T>
  __device__ T* row(u32 array, u32 row) const {
    return static_cast<T*>(arrays[array]) + u64(row) * elements;
  }
};
