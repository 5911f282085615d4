// The blocks that run one trial: their barrier, and the count of their queue.
//
// One block, or a cluster, has a barrier in hardware, and each block has the count in its shared
// memory. Otherwise both are one word, so that a block learns whether there are tasks from the read
// that lets it pass. The high half counts tasks. The low half counts arrivals, up at one use and
// down at the next, so it never carries. Two words alternate, so that neither is reused while a
// block still waits on it.
#pragma once
#include "sim/tables.cuh"

struct Barrier {
  u32 reserved[2];
};

class Team {
  static constexpr u32 kApart = kBarrierBytes / 2 / sizeof(u64);

  const Run& p;
  Barrier& shared;
  u32 syncs = 0;
  // The tasks that this use's count started from, and the next one's.
  u32 counted = 0, next_counted = 0;

  __device__ u64* word() const { return p.barriers + (2 * index + syncs % 2) * kApart; }

 public:
  const u32 index, rank;

  // The team must meet before it reserves.
  __device__ Team(const Run& p, Barrier& shared)
      : p(p), shared(shared), index(blockIdx.x / p.team_size), rank(blockIdx.x % p.team_size) {
    if (threadIdx.x == 0) shared = {};
  }

  // The first of `count` places in the queue.
  __device__ u32 reserve(u32 count) const {
    u32* own = shared.reserved + syncs % 2;
    if constexpr (kIsCluster) {
      const auto of_block = [&](u32 block) {
        u32* remote;
        asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(own), "r"(block));
        return remote;
      };
      for (u32 block = 1; block < p.team_size; ++block) atomicAdd(of_block(block), count);
      return atomicAdd(of_block(0), count) - counted;
    }
    if (p.team_size == 1) return atomicAdd(own, count) - counted;
    return u32(atomicAdd(word(), u64(count) << 32) >> 32) - counted;
  }

  // Waits for all threads, and returns how many places they have reserved since the last time.
  __device__ u32 sync() {
    if constexpr (kIsCluster)
      arrive_in_cluster(), wait_in_cluster();
    else
      sync_blocks();
    const u32 total = shared.reserved[syncs++ % 2], tasks = total - counted;
    counted = next_counted, next_counted = total;
    return tasks;
  }

 private:
  __device__ void sync_blocks() const {
    __syncthreads();
    if (p.team_size == 1) return;
    if (threadIdx.x == 0) {
      const bool is_upward = syncs % 4 < 2;
      u64 seen;
      asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(word()),
                   "l"(is_upward ? 1ll : -1ll)
                   : "memory");
      do {
        asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(word()) : "memory");
      } while (u32(seen) != (is_upward ? p.team_size : 0));
      shared.reserved[syncs % 2] = seen >> 32;
    }
    __syncthreads();
  }
};
