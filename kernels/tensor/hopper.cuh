// The copy engine, its barriers, and the tensor cores of a warp group: sm_90a only.
#pragma once

#include "tensor/shared.cuh"

constexpr int kWarpGroup = 4 * kWarp;

// `TileMap` in src/cuda/gpu.rs.
struct alignas(64) TileMap {
  u64 opaque[16];
};

struct Barrier {
  u32 address;

  __device__ void expect(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  __device__ void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Starts copying a tile. What lies outside the matrix arrives as zeros.
__device__ inline void start_copy(u32 tile, const TileMap& map, u32 row, u32 byte, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(tile),
      "l"(&map), "r"(byte), "r"(row), "r"(done.address)
      : "memory");
}

// The same for a tile that is read only once, and so should leave the L2 cache first.
__device__ inline void start_last_copy(u32 tile, const TileMap& map, u32 row, u32 byte,
                                       Barrier done) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy; "
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3}], [%4], policy; }" ::"r"(tile),
      "l"(&map), "r"(byte), "r"(row), "r"(done.address)
      : "memory");
}

// The shuffle tells the compiler that a warp agrees, so that it uses the warp's own registers.
__device__ inline u32 warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

// A place in a ring of slots that one thread fills and several warps use. All go round in order.
// Two barriers for each slot follow the last.
struct Ring {
  u32 slots, slot_bytes, start, slot = 0, lap = 0;

  // Without the shuffle, the compiler works the start out again at every use.
  __device__ Ring(u32 slots, u32 slot_bytes)
      : slots(slots), slot_bytes(slot_bytes), start(__shfl_sync(kAllLanes, start_of_tiles(), 0)) {}

  __device__ u32 address() const { return start + slot * slot_bytes; }
  __device__ u32 end() const { return start + slots * (slot_bytes + 16); }
  __device__ Barrier filled() const { return {start + slots * slot_bytes + 16 * slot}; }
  __device__ Barrier freed() const { return {filled().address + 8}; }

  // For the whole block, before any use.
  __device__ void set_up(u32 warps) const {
    if (threadIdx.x < slots) {
      Ring ring = *this;
      ring.slot = threadIdx.x;
      ring.filled().expect(1), ring.freed().expect(warps);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
  }

  // Waits for the next slot to be free, and announces the bytes that will fill it.
  __device__ Ring reserve(u32 bytes) {
    freed().wait(lap ^ 1);
    filled().arrive_expecting(bytes);
    return advance();
  }

  // Waits for the next slot to be full.
  __device__ Ring take() {
    filled().wait(lap);
    return advance();
  }

  __device__ void release() const {
    if (threadIdx.x % kWarp == 0) freed().arrive();
  }

  __device__ Ring advance() {
    const Ring current = *this;
    if (++slot == slots) slot = 0, lap ^= 1;
    return current;
  }
};

template <int Count>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ inline void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// The address; 1,024 bytes from one eight rows to the next; the 128-byte swizzle.
__device__ inline u64 describe_tile(u32 address, int offset) {
  return (address >> 4) + (offset >> 4) | u64(kTileAlignment >> 4) << 32 | 1ull << 62;
}

// Keeps the compiler from moving any use of the sums across this point.
template <int Fragments>
__device__ inline void pin(i32 (&sums)[Fragments][4]) {
#pragma unroll
  for (int i = 0; i < 4 * Fragments; ++i) asm volatile("" : "+r"(sums[i / 4][i % 4])::"memory");
}

template <int Fragments>
__device__ inline void pin(f32 (&sums)[Fragments][4]) {
#pragma unroll
  for (int i = 0; i < 4 * Fragments; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

#define FRAGMENT(i) "+r"(sums[i][0]), "+r"(sums[i][1]), "+r"(sums[i][2]), "+r"(sums[i][3])
#define FOUR(i) FRAGMENT(i), FRAGMENT(i + 1), FRAGMENT(i + 2), FRAGMENT(i + 3)
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_32 \
  SUMS_16       \
  ", "          \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_64                                                                                \
  SUMS_32                                                                                      \
  ", "                                                                                         \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_128                                                                               \
  SUMS_64                                                                                      \
  ", "                                                                                         \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, " \
  "%82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, " \
  "%100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, " \
  "%115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// The instruction for each kind of element and number of fragments. Its operands go by number.
#define STEP(Element, Fragments, kind, numbers, tiles, flag, ...)                               \
  __device__ inline void start_step(Element, i32(&sums)[Fragments][4], u64 a, u64 b, u32 add) { \
    asm volatile("{ .reg .pred add; setp.ne.u32 add, " flag                                     \
                 ", 0; wgmma.mma_async.sync.aligned." kind " {" numbers "}, " tiles ", add; }"  \
                 : __VA_ARGS__                                                                  \
                 : "l"(a), "l"(b), "r"(add));                                                   \
  }

STEP(i8, 4, "m64n32k32.s32.s8.s8", SUMS_16, "%16, %17", "%18", FOUR(0))
STEP(i8, 16, "m64n128k32.s32.s8.s8", SUMS_64, "%64, %65", "%66", SIXTEEN(0))
STEP(Bits, 8, "m64n64k256.s32.b1.b1.and.popc", SUMS_32, "%32, %33", "%34", FOUR(0), FOUR(4))
STEP(Bits, 32, "m64n256k256.s32.b1.b1.and.popc", SUMS_128, "%128, %129", "%130", SIXTEEN(0),
     SIXTEEN(16))

#undef STEP
#undef FRAGMENT
#define FRAGMENT(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
// The same for floats, with the first operand in registers.
#define STEP(Half, kind)                                                                \
  __device__ inline void start_step(Half, f32(&sums)[16][4], uint4 a, u64 b, u32 add) { \
    asm volatile(                                                                       \
        "{ .reg .pred add; setp.ne.u32 add, %69, 0; "                                   \
        "wgmma.mma_async.sync.aligned.m64n128k16.f32." kind " {" SUMS_64                \
        "}, {%64, %65, %66, %67}, %68, add, 1, 1, 0; }"                                 \
        : SIXTEEN(0)                                                                    \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(add));                    \
  }

STEP(f16, "f16.f16")
STEP(bf16, "bf16.bf16")

#undef STEP
#undef SUMS_128
#undef SUMS_64
#undef SUMS_32
#undef SUMS_16
#undef SIXTEEN
#undef FOUR
#undef FRAGMENT

// Starts to multiply 64 rows at `a` by eight rows a fragment at `b`, over `Bytes` of each. Each
// warp gets 16 rows of `a`, laid out as by `warp_multiply`.
template <int Bytes, class Element = i8, int Fragments>
__device__ inline void start_multiply(i32 (&sums)[Fragments][4], u32 a, u32 b, bool add) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int at = 0; at < Bytes; at += 32) {
    start_step(Element(), sums, describe_tile(a, at), describe_tile(b, at), add || at > 0);
  }
  asm volatile("wgmma.commit_group.sync.aligned;");
}

// The same with a warp's 16 rows of `a` in its registers, as for `warp_multiply`.
template <class Half, int Steps>
__device__ inline void start_multiply(f32 (&sums)[16][4], uint4 (&a)[Steps], u32 b, bool add) {
  pin(sums);
#pragma unroll
  for (uint4& x : a) asm volatile("" : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)::"memory");
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < Steps; ++k)
    start_step(Half(), sums, a[k], describe_tile(b, 32 * k), add || k);
  asm volatile("wgmma.commit_group.sync.aligned;");
}

// Waits for all products but the `Pending` latest.
template <int Pending = 0, class Sum, int Fragments>
__device__ inline void finish_multiply(Sum (&sums)[Fragments][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  pin(sums);
}
