// sums += spikes @ W, where a block sums one tile of one vector's targets in shared memory.
#include "overlap.cuh"
#include "sparse/tile_sums.cuh"
#include "sparse/transpose.cuh"

template <class Weight, class Column>
struct ScatterTiles {
  Tiling<Column> tiling;
  Weights<Weight> weights;
  const Weight* samples;  // all the weights, where `weights` may hold only those of active rows
  Destination to;
  Transpose transpose;  // for the gather that follows, if the gate is shut
};

template <class Weight, class Column, class Sum, bool IsExact>
struct Deliverer {
  using Fetched = Pack<Weight, 4>;
  static constexpr bool kMaySearch = kSame<Column, i32> && !IsExact;
  const ScatterTiles<Weight, Column>& p;
  const Tile& tile;
  i64 first_sum;
  Adder<Sum, IsExact> adder;
  TileSums<Sum> sums;
  Weight sample;
  bool uses_tile = false;

  // A few entries go straight to the result, which is quicker than a pass over the tile.
  __device__ void begin(u32 length, Sum spike) {
    if (uses_tile || length < tile.width / 8) return;
    sums.expect(as<Sum>(sample), spike, p.tiling.csr.entries);
    uses_tile = true;
  }

  __device__ void fetch(const u32 (&firsts)[kDepth], Fetched (&quads)[kDepth]) const {
    Pack<i32, 4> positions[kDepth];
    if (p.weights.shared) {
#pragma unroll
      for (int i = 0; i < 4 * kDepth; ++i) quads[i / 4].set(i % 4, sample);
    } else if (kSame<Column, i32> && p.weights.positions) {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) positions[d] = read_quad(p.weights.positions + firsts[d]);
#pragma unroll
      for (int i = 0; i < 4 * kDepth; ++i) {
        quads[i / 4].set(i % 4, p.weights.at_position(positions[i / 4].get(i % 4)));
      }
    } else {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) quads[d] = read_quad(p.weights.data + firsts[d]);
    }
  }

  __device__ void quad(Fetched weights, const u32 (&addresses)[4], Sum spike) const {
    const Sum factor = spike * sums.scale;
    Sum scaled[4];
    bool takes_all = uses_tile;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      scaled[k] = as<Sum>(weights.get(k)) * factor;
      takes_all &= sums.takes(scaled[k]);
    }
    if (!takes_all) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (uses_tile && sums.takes(scaled[k])) continue;
        const u32 place = (addresses[k] - tile.address) / 4;
        const Sum term = as<Sum>(weights.get(k)) * spike;
        if (term != 0 && place < tile.width) adder.add(first_sum + place, term);
        scaled[k] = 0;
      }
      if (!uses_tile) return;
    }
    sums.add(addresses, scaled);
  }

  __device__ void single(u32 entry, u32 place, Sum spike) const {
    adder.add(first_sum + place, as<Sum>(p.weights.read(entry)) * spike);
  }

  __device__ void strays(Fetched weights, Pack<i32, 4> columns, u32 which, Sum spike) const {
#pragma unroll
    for (int k = 0; k < 4; ++k)
      if (which >> k & 1) add_to_column(columns.get(k), as<Sum>(weights.get(k)) * spike);
  }

  __device__ void anywhere(u32 entry, Sum spike) const {
    add_to_column(__ldg(p.tiling.csr.indices + entry), as<Sum>(p.weights.read(entry)) * spike);
  }

  __device__ void add_to_column(i32 column, Sum term) const {
    if (p.tiling.csr.has_column(column)) adder.add(first_sum - tile.first + column, term);
  }

  __device__ void add_to_result() const {
    for (u32 place = 4 * threadIdx.x; place < tile.width; place += 4 * kThreads) {
      Sum totals[4];
      sums.read(place / 4, totals);
      add_neighbours(adder, first_sum + place, totals, tile.width - place);
    }
  }
};

template <class Weight, class Column, class Sum, bool IsExact>
__global__ void __launch_bounds__(kThreads, 1)
    scatter_tiles(const __grid_constant__ ScatterTiles<Weight, Column> p) {
  const Chained chained(p.to.is_followed);
  const Soundness<Sum> soundness{p.tiling.csr, static_cast<Sum*>(p.to.sums), p.to.count};
  const Csr& csr = p.tiling.csr;
  const Tile tile(p.tiling);
  const i64 sampled = p.weights.shared ? 0 : csr.entries * (threadIdx.x % kWarp) / kWarp;
  const Weight sample = read_if(true, p.samples + sampled);
  // Its spikes are then on their way while it passes the gate and clears the tile.
  p.tiling.spikes.template prefetch<Sum>(tile.vector,
                                         16 * (tile.part + p.tiling.parts * threadIdx.x));
  if (!p.to.gate.template is_open<Sum>(p.tiling.spikes))
    return p.transpose.template write<Sum>(p.tiling.spikes);
  const u32 width = p.tiling.padded_width();
  for (u32 i = threadIdx.x; i < width / 4 * TileSums<Sum>::kWords; i += kThreads)
    tile_memory[i] = {};

  Deliverer<Weight, Column, Sum, IsExact> deliverer{p,
                                                    tile,
                                                    i64(tile.vector) * csr.columns + tile.first,
                                                    Adder<Sum, IsExact>(p.to),
                                                    TileSums<Sum>(width),
                                                    sample};
  visit_tile<Sum>(p.tiling, tile, deliverer);
  if (!deliverer.uses_tile) return;
  __syncthreads();
  deliverer.add_to_result();
}
