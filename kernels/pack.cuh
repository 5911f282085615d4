// A few neighbouring elements, moved with wide accesses.
#pragma once

#include "types.cuh"

// Known to be whole and aligned.
template <class T, int N>
struct alignas(N&(N - 1)            ? sizeof(T)
               : sizeof(T) * N < 16 ? sizeof(T) * N
                                    : 16) Vector {
  T values[N];

  __device__ T& operator[](u32 i) { return values[i]; }
  __device__ T operator[](u32 i) const { return values[i]; }

  __device__ static Vector& at(T* address) { return *reinterpret_cast<Vector*>(address); }
};

// An aligned `Vector` or `Pack` of an input, in one access.
template <class Whole>
__device__ inline Whole read_whole(const void* address) {
  const auto bits = __ldg(static_cast<const typename Word<sizeof(Whole)>::Type*>(address));
  Whole whole;
  memcpy(&whole, &bits, sizeof(bits));
  return whole;
}

// Perhaps neither whole nor aligned.
template <class T, int N>
struct Pack {
  static constexpr int kAccess = sizeof(T) * N < 16 ? sizeof(T) * N : 16;
  static constexpr int kAccesses = sizeof(T) * N / kAccess;
  using Access = typename Word<kAccess>::Type;

  // Kept as words, so that narrow elements share registers until they are used.
  u32 words[sizeof(T) * N / 4];

  __device__ T get(int k) const {
    if constexpr (sizeof(T) < 4) {
      return T(words[k / (4 / sizeof(T))] >> 8 * sizeof(T) * (k % (4 / sizeof(T))));
    } else {
      T value;
      memcpy(&value, words + k * (sizeof(T) / 4), sizeof(T));
      return value;
    }
  }

  // The element must still be zero.
  __device__ void set(int k, T value) {
    if constexpr (sizeof(T) < 4) {
      const u32 bits = typename Word<sizeof(T)>::Type(value);
      words[k / (4 / sizeof(T))] |= bits << 8 * sizeof(T) * (k % (4 / sizeof(T)));
    } else {
      memcpy(words + k * (sizeof(T) / 4), &value, sizeof(T));
    }
  }

  // Reads the first `count` elements, which may be none or more than N. The others are zero.
  template <class Size>
  __device__ static Pack read(const T* address, Size count) {
    Pack pack{};
    if (count >= N && u64(address) % kAccess == 0) {
#pragma unroll
      for (int i = 0; i < kAccesses; ++i) {
        const Access bits = __ldg(reinterpret_cast<const Access*>(address) + i);
        memcpy(pack.words + i * (kAccess / 4), &bits, kAccess);
      }
    } else if (count > 0) {
      const int few = min(count, Size(N));
#pragma unroll
      for (int k = 0; k < N; ++k) pack.set(k, read_if(k < few, address + k));
    }
    return pack;
  }

  template <class Size>
  __device__ void write(T* address, Size count) const {
    if (count >= N && u64(address) % kAccess == 0) {
#pragma unroll
      for (int i = 0; i < kAccesses; ++i) {
        Access bits;
        memcpy(&bits, words + i * (kAccess / 4), kAccess);
        reinterpret_cast<Access*>(address)[i] = bits;
      }
    } else if (count > 0) {
      const int few = min(count, Size(N));
#pragma unroll
      for (int k = 0; k < N; ++k) {
        if (k < few) address[k] = get(k);
      }
    }
  }
};

// Atomically, to four floats in global memory that start at a multiple of 16 bytes.
template <class Real>
__device__ inline void add_together(Real* sums, const Real (&terms)[4]) {
  __builtin_assume(__isGlobal(sums));
  if constexpr (kSame<Real, f32> && __CUDA_ARCH__ >= 900) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(terms[0]),
                 "f"(terms[1]), "f"(terms[2]), "f"(terms[3]));
  } else {
#pragma unroll
    for (u32 k = 0; k < 4; ++k)
      if (terms[k] != 0) atomicAdd(sums + k, terms[k]);
  }
}
