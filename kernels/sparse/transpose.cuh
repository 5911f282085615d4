// Lays the vectors of a batch side by side, so that one read gives a neuron's spikes in many.
#pragma once

#include "sparse/spikes.cuh"

// Any grid can do the work.
struct Transpose {
  void* transposed;  // or null, for no work
  u32 width;         // vectors in a panel
  bool has_bits;

  template <class Sum>
  __device__ void write(const SpikeBatch& spikes) const {
    if (transposed) has_bits ? write_bits<Sum>(spikes) : write_values<Sum>(spikes);
  }

  // Blocks interleave by the warp, so that little work still spreads over all of them.
  __device__ static i64 first() {
    return (i64(threadIdx.x / kWarp) * gridDim.x + blockIdx.x) * kWarp + threadIdx.x % kWarp;
  }

  // As [panels, neurons, width]. A thread writes 32 bytes.
  template <class Sum>
  __device__ void write_values(const SpikeBatch& spikes) const {
    constexpr int kOwn = 32 / sizeof(Sum);
    const u32 neurons = spikes.size, per_panel = width / kOwn;
    const i64 count = i64(pieces(spikes.vectors, width)) * per_panel * neurons;
#pragma unroll 1
    for (i64 i = first(); i < count; i += i64(gridDim.x) * blockDim.x) {
      i64 neuron = i;
      const u32 part = split_off_row(neuron, neurons);
      Sum values[kOwn];
      spikes.across_vectors(part * kOwn, neuron, values);
      uint4 words[2];
      memcpy(words, values, sizeof(words));
      uint4* const place =
          static_cast<uint4*>(transposed) +
          2 * ((i64(part / per_panel) * neurons + neuron) * per_panel + part % per_panel);
      place[0] = words[0], place[1] = words[1];
    }
  }

  // One bit for each spike, as [neurons, words]. A thread writes 16 bits.
  template <class Sum>
  __device__ void write_bits(const SpikeBatch& spikes) const {
    const u32 halves = 2 * pieces(spikes.vectors, 32);
    const i64 count = i64(halves) * spikes.size;
#pragma unroll 1
    for (i64 i = first(); i < count; i += i64(gridDim.x) * blockDim.x) {
      i64 neuron = i;
      const u32 half = split_off_row(neuron, spikes.size);
      Sum values[16];
      spikes.across_vectors(16 * half, neuron, values);
      u32 bits = 0;
#pragma unroll
      for (int k = 0; k < 16; ++k) bits |= u32(values[k] != 0) << k;
      static_cast<u16*>(transposed)[neuron * halves + half] = bits;
    }
  }
};
