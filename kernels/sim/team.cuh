// The blocks that run one trial: their barrier, and the count of their queue.
//
// Both are one word, so that a block learns whether there are tasks from the read that lets it
// pass. The high half counts tasks. The low half counts arrivals, up at one use and down at the
// next, so it never carries. Two words alternate, so that neither is reused while a block still
// waits on it.
#pragma once
#include "sim/tables.cuh"

struct Barrier {
  u64 words[2];  // for a team of one block
  u32 counted[2], tasks;
};

class Team {
  static constexpr u32 kApart = kBarrierBytes / 2 / sizeof(u64);

  const Run& p;
  Barrier& shared;
  u32 syncs = 0;

  __device__ u64* word() const { return p.barriers + (2 * index + syncs % 2) * kApart; }

 public:
  const u32 index, rank;

  // The block must synchronise before it uses the team.
  __device__ Team(const Run& p, Barrier& shared)
      : p(p), shared(shared), index(blockIdx.x / p.team_size), rank(blockIdx.x % p.team_size) {
    if (threadIdx.x == 0) shared = {};
  }

  // The first of `count` places in the queue.
  __device__ u32 reserve(u32 count) const {
    const u64 more = u64(count) << 32;
    const u64 before =
        p.team_size == 1 ? atomicAdd(shared.words + syncs % 2, more) : atomicAdd(word(), more);
    return u32(before >> 32) - shared.counted[syncs % 2];
  }

  // Waits for all threads, and returns how many places they have reserved since the last time.
  __device__ u32 sync() {
    __syncthreads();
    if (threadIdx.x == 0) {
      u64 seen = shared.words[syncs % 2];
      if (p.team_size > 1) {
        const bool is_upward = syncs % 4 < 2;
        asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(word()),
                     "l"(is_upward ? 1ll : -1ll)
                     : "memory");
        do {
          asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(word()) : "memory");
        } while (u32(seen) != (is_upward ? p.team_size : 0));
      }
      shared.tasks = u32(seen >> 32) - shared.counted[syncs % 2];
      shared.counted[syncs % 2] = seen >> 32;
    }
    ++syncs;
    __syncthreads();
    return shared.tasks;
  }
};
