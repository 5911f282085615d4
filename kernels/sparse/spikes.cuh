// Vectors of spikes: bools, bits, or graded values of the type that is summed in.
#pragma once

#include "types.cuh"

struct SpikeBatch {
  const void* data;
  i64 stride;  // spikes from one vector to the next, which for bits includes padding
  u32 vectors;
  u32 size;   // of a vector
  u32 shift;  // a byte holds 2^shift spikes, unless they are graded
  bool is_graded;
  bool is_aligned;  // so that units of 16 spikes can be read whole

  // For a kernel that knows which it has. Bits read as `Bool`.
  template <class Spike>
  __device__ Spike read(bool wanted, i64 position) const {
    if constexpr (kSame<Spike, Bool>) {
      const u8 byte = read_if(wanted, static_cast<const u8*>(data) + (position >> shift));
      return Bool(byte & (shift ? 1 << u32(position) % 8 : 0xff));
    } else {
      return read_if(wanted, static_cast<const Spike*>(data) + position);
    }
  }

  template <class Sum>
  __device__ Sum at(i64 vector, u32 neuron, bool wanted = true) const {
    const i64 position = vector * stride + neuron;
    return is_graded ? read<Sum>(wanted, position) : as<Sum>(read<Bool>(wanted, position));
  }

  template <class Sum>
  __device__ void prefetch(i64 vector, u32 neuron) const {
    const i64 position = vector * stride + neuron;
    const u8* address =
        static_cast<const u8*>(data) + (is_graded ? position * sizeof(Sum) : position >> shift);
    if (neuron < size) asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
  }

  // A neuron's spikes in the vectors from `first`, which are silent past the last.
  template <class Sum, int N>
  __device__ void across_vectors(u32 first, u32 neuron, Sum (&values)[N]) const {
    const i64 position = first * stride + neuron;
    if (is_graded) {
#pragma unroll
      for (int k = 0; k < N; ++k) values[k] = read<Sum>(first + k < vectors, position + k * stride);
      return;
    }
    Bool flags[N];
#pragma unroll
    for (int k = 0; k < N; ++k) flags[k] = read<Bool>(first + k < vectors, position + k * stride);
#pragma unroll
    for (int k = 0; k < N; ++k) values[k] = as<Sum>(flags[k]);
  }

  // One bit for each spike of up to four units, which may lie past the end. The first starts at
  // `first`, and they are `apart` neurons apart; both are multiples of 16.
  template <class Sum, int Units>
  __device__ u64 active_among(i64 vector, u32 first, u32 apart) const {
    u64 active = 0;
    if (is_aligned && !is_graded && !shift) {
      const u8* bytes = static_cast<const u8*>(data) + vector * stride;
      uint4 units[Units] = {};
#pragma unroll
      for (int i = 0; i < Units; ++i) {
        const u32 start = first + i * apart;
        if (start < size) units[i] = __ldg(reinterpret_cast<const uint4*>(bytes + start));
      }
#pragma unroll
      for (int i = 0; i < Units; ++i) {
        const u32 bits = nonzero_bytes(units[i].x) | nonzero_bytes(units[i].y) << 4 |
                         nonzero_bytes(units[i].z) << 8 | nonzero_bytes(units[i].w) << 12;
        active |= u64(bits) << 16 * i;
      }
      return active;
    }
#pragma unroll 1
    for (int i = 0; i < Units && first < size; ++i, first += apart) {
      active |= u64(active_in_unit<Sum>(vector * stride + first, min(size - first, 16))) << 16 * i;
    }
    return active;
  }

  template <class Sum>
  __device__ u32 active_in_unit(i64 position, u32 count) const {
    if (shift) return __ldg(static_cast<const u16*>(data) + position / 16) & ((1 << count) - 1);
    if (!is_graded) return nonzero_among(static_cast<const u8*>(data) + position, count);
    const Sum* address = static_cast<const Sum*>(data) + position;
    if (!is_aligned) return nonzero_among(address, count);
    uint4 words[sizeof(Sum)];
#pragma unroll
    for (int i = 0; i < sizeof(Sum); ++i)
      words[i] = __ldg(reinterpret_cast<const uint4*>(address) + i);
    Sum values[16];
    memcpy(values, words, sizeof(words));
    u32 active = 0;
#pragma unroll
    for (int k = 0; k < 16; ++k) active |= u32(values[k] != 0) << k;
    return active;
  }

  template <class T>
  __device__ static u32 nonzero_among(const T* address, u32 count) {
    address = pinned(address);
    u32 active = 0;
#pragma unroll
    for (int k = 0; k < 16; ++k) active |= u32(read_if(k < count, address + k) != 0) << k;
    return active;
  }

  __device__ static u32 nonzero_bytes(u32 word) {
    return top_bits((word & 0x7f7f7f7f) + 0x7f7f7f7f | word);
  }
};
