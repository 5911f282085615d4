// Element types. NVRTC has no headers here, so the 16-bit floats are our own.
#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

enum class Bool : u8 {};
enum class f16 : u16 {};
enum class bf16 : u16 {};

// From src/cuda/layout.rs.
#include "layout.cuh"

constexpr int kWarp = 32;
constexpr u32 kAllLanes = 0xffffffff;

template <int Size>
struct Word;
template <>
struct Word<1> {
  using Type = u8;
};
template <>
struct Word<2> {
  using Type = u16;
};
template <>
struct Word<4> {
  using Type = u32;
};
template <>
struct Word<8> {
  using Type = uint2;
};
template <>
struct Word<16> {
  using Type = uint4;
};

// Reads an input, which nothing writes during the launch, or gives zero.
//
// Convert the values only after a whole group of reads: a conversion waits for its read.
template <class T>
__device__ inline T read_if(bool wanted, const T* address) {
  if constexpr (sizeof(T) < 4) {
    return T(wanted ? __ldg(reinterpret_cast<const typename Word<sizeof(T)>::Type*>(address)) : 0);
  } else {
    return wanted ? __ldg(address) : 0;
  }
}

template <class Sum, class T>
__device__ inline Sum as(T value) {
  return Sum(value);
}

template <class Sum>
__device__ inline Sum as(Bool value) {
  return u8(value) != 0 ? Sum(1) : Sum(0);
}

template <class Sum>
__device__ inline Sum as(f16 value) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(u16(value)));
  return Sum(wide);
}

template <class Sum>
__device__ inline Sum as(bf16 value) {
  return Sum(__uint_as_float(u32(value) << 16));
}

template <class Sum, class T>
__device__ inline Sum read(const T* address) {
  return as<Sum>(read_if(true, address));
}

__device__ inline void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// From sm_90 on.
__device__ inline void arrive_in_cluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void wait_in_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool IsFirst, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool IsFirst, class A, class B>
using Either = typename Choice<IsFirst, A, B>::Type;

// Rounds to the nearest value of a float type, ties to even.
template <class T, class Real>
__device__ inline T nearest(Real value) {
  if constexpr (sizeof(T) == 2) {
    const f32 wide = value;
    u16 bits;
    if constexpr (kSame<T, f16>) {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(wide));
    } else {
#if __CUDA_ARCH__ >= 800
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(wide));
#else
      const u32 all = __float_as_uint(wide);
      bits = isnan(wide) ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
#endif
    }
    return T(bits);
  } else {
    return value;
  }
}

// Unlike `*`, these are never fused with an addition, so results have the bits of the CPU's.
__device__ inline f32 rounded_product(f32 a, f32 b) { return __fmul_rn(a, b); }
__device__ inline f64 rounded_product(f64 a, f64 b) { return __dmul_rn(a, b); }

// A NaN stays one, and a NaN bound makes one.
template <class Real>
__device__ inline Real clipped(Real value, Real low, Real high) {
  value = value >= low || isnan(value) ? value : low;
  return value <= high || isnan(value) ? value : high;
}

template <class T>
constexpr bool kIsFloat = kSame<T, f16> || kSame<T, bf16> || kSame<T, f32> || kSame<T, f64>;

// What stands for a result of bad input: NaN, or the least integer.
template <class T>
__device__ inline T spoiled() {
  if constexpr (kIsFloat<T>) {
    return nearest<T>(__int_as_float(0x7fc00000));
  } else {
    return T(0x80000000);
  }
}

// Rounds to a whole number, ties to even, which must be in range. For an integer type, NaN gives 0.
template <class T, class Real>
__device__ inline T whole(Real value) {
  if constexpr (kIsFloat<T>) {
    return nearest<T>(rint(value));
  } else if constexpr (kSame<Real, f32>) {
    return T(__float2int_rn(value));
  } else {
    return T(isnan(value) ? 0 : __double2int_rn(value));
  }
}

// Turns a position in a stack of rows into one within its row, and returns the row. The 64-bit
// division is slow, and often not needed.
__device__ inline i64 split_off_row(i64& position, i64 width) {
  if (position < width) return 0;
  const i64 row = position >> 32 ? position / width : u32(position) / u32(width);
  position -= row * width;
  return row;
}

// The top bit of each byte, which the product gathers.
__device__ inline u32 top_bits(u32 word) { return (word & 0x80808080) * 0x00204081 >> 28; }

__device__ inline u32 pieces(u32 length, u32 piece) { return (length + piece - 1) / piece; }

// Keeps a pointer in registers. The compiler otherwise works it out again at every use.
template <class T>
__device__ inline T* pinned(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}
