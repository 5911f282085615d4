// The one-bit product on Hopper. Blocks stay for many tiles. One thread keeps the copy engine
// ahead, and two warp groups each multiply 64 rows.
#include "bits/tile.cuh"
#include "tensor/hopper.cuh"

constexpr int kGroups = kTileRows / 64;

// A map covers all batches.
struct Hopper {
  TileMap a, b;
  BitMatmul matmul;
  u32 slots;
};

// A slot holds the rows of `a`, and then those of `b`.
constexpr int kStartOfB = kTileRows * kRowBytes;

template <int Columns>
__device__ inline void fetch_tiles(const Hopper& maps, Ring& ring) {
  const BitMatmul& p = maps.matmul;
  for (u32 i = blockIdx.x; i < Tile<Columns>::count(p); i += gridDim.x) {
    const Tile<Columns> tile(p, i);
#pragma unroll 1
    for (u32 at = 0; at < pieces(p.k, 8); at += kRowBytes) {
      const Ring slot = ring.reserve(ring.slot_bytes);
      start_copy(slot.address(), maps.a, tile.batch * p.a.rows + tile.row, at, slot.filled());
      start_copy(slot.address() + kStartOfB, maps.b, tile.batch * p.b.rows + tile.column, at,
                 slot.filled());
    }
  }
}

template <int Columns>
__device__ inline void multiply_tiles(const BitMatmul& p, u32 group, Ring& ring) {
  i32 common[Columns / 8][4] = {};
  const auto start = [&](bool add) {
    const Ring slot = ring.take();
    start_multiply<kRowBytes, Bits>(common, slot.address() + group * 64 * kRowBytes,
                                    slot.address() + kStartOfB, add);
    return slot;
  };
  for (u32 i = blockIdx.x; i < Tile<Columns>::count(p); i += gridDim.x) {
    Ring slot = start(false);
    const Tile<Columns> tile(p, i);
    const Place<Columns / 8> place(p, tile.batch, tile.row + threadIdx.x / kWarp * 16, tile.column);
#pragma unroll 1
    for (u32 at = kRowBytes; at < pieces(p.k, 8); at += kRowBytes) {
      const Ring next = start(true);
      finish_multiply<1>(common);
      slot.release();
      slot = next;
    }
    finish_multiply(common);
    slot.release();
    place.store(p, common);
  }
}

template <int Columns>
__global__ void __launch_bounds__((kGroups + 1) * kWarpGroup, 1)
    hopper_tiles(const __grid_constant__ Hopper maps) {
  Ring ring(maps.slots, kStartOfB + Columns * kRowBytes);
  ring.set_up(4 * kGroups);
  wait_for_earlier_kernel();
  const u32 warp = warp_index();
  if (warp >= 4 * kGroups) {
    give_up_registers<40>();
    if (threadIdx.x == kGroups * kWarpGroup) fetch_tiles<Columns>(maps, ring);
  } else {
    claim_registers<232>();
    multiply_tiles<Columns>(maps.matmul, warp / 4, ring);
  }
}
