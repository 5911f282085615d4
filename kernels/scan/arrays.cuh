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

  // A state may be left out if it is all zeros.
  __device__ bool has(u32 array) const { return arrays[array]; }
};

// A thread's elements, which may lie anywhere.
template <int Width>
struct Scattered {
  static constexpr u32 kNowhere = ~0u;

  const Arrays& arrays;
  u32 places[Width];

  __device__ bool has(u32 array) const { return arrays.has(array); }
  __device__ static bool is_busy() { return true; }
  __device__ bool exists(u32 i) const { return places[i] != kNowhere; }

  template <class T>
  __device__ Vector<T, Width> read(u32 array, u32 row) const {
    Vector<T, Width> own;
    EACH_ELEMENT own[i] = read_if(exists(i), arrays.row<T>(array, row) + places[i]);
    return own;
  }

  template <class T>
  __device__ void prefetch(u32 array, u32 row) const {
    EACH_ELEMENT if (exists(i)) prefetch_line(arrays.row<T>(array, row) + places[i]);
  }

  template <class T>
  __device__ Vector<T, Width> scalar(u32 array) const {
    return repeated<Width>(read_if(true, arrays.row<T>(array, 0)));
  }

  template <class T>
  __device__ void write(u32 array, u32 row, Vector<T, Width> values) const {
    EACH_ELEMENT if (exists(i)) arrays.row<T>(array, row)[places[i]] = values[i];
  }
};
