// sums[entry] += left[:, row] . right[:, column], where a block holds one tile of one vector of
// `right` in shared memory. Vectors are added in no fixed order.
#include "sparse/sums.cuh"
#include "sparse/tiles.cuh"

template <class Column>
struct OuterTiles {
  Tiling<Column> tiling;  // of `left`
  SpikeBatch right;
  Destination to;
};

struct Multiplier {
  using Fetched = u32;
  static constexpr bool kMaySearch = false;
  Adder<f32, false> adder;

  __device__ void begin(u32, f32) {}

  __device__ void fetch(const u32 (&firsts)[kDepth], u32 (&fetched)[kDepth]) const {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) fetched[d] = firsts[d];
  }

  __device__ void quad(u32 first, const u32 (&addresses)[4], f32 left) const {
    f32 terms[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const f32 right = *static_cast<const f32*>(__cvta_shared_to_generic(addresses[k]));
      terms[k] = right != 0 ? left * right : 0;
    }
    add_neighbours(adder, first, terms, 4);
  }

  __device__ void single(u32 entry, u32 place, f32 left) const {
    const f32 right = reinterpret_cast<const f32*>(tile_memory)[place];
    if (right != 0) adder.add(entry, left * right);
  }
};

template <class Column>
__global__ void __launch_bounds__(kThreads, 1)
    outer_tiles(const __grid_constant__ OuterTiles<Column> p) {
  const Soundness<f32> soundness{p.tiling.csr, static_cast<f32*>(p.to.sums), p.to.count};
  const Tile tile(p.tiling);
  f32* const values = reinterpret_cast<f32*>(tile_memory);
  const i64 first = tile.vector * p.right.stride + tile.first;
  if (p.right.is_graded) {
#pragma unroll 8
    for (u32 i = threadIdx.x; i < p.tiling.padded_width(); i += kThreads) {
      values[i] = p.right.template read<f32>(i < tile.width, first + i);
    }
  } else {
    for (u32 i = threadIdx.x; i < p.tiling.padded_width(); i += kThreads) {
      values[i] = as<f32>(p.right.template read<Bool>(i < tile.width, first + i));
    }
  }
  Multiplier multiplier{Adder<f32, false>(p.to)};
  visit_tile<f32>(p.tiling, tile, multiplier);
}
