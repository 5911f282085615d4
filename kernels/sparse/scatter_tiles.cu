// sums += spikes @ W, where a block sums one tile of one vector's targets in shared memory.
//
// Blocks that share a tile split the sources. A block lists those that spiked, looks up the run of
// entries that each has in the tile, and shares the runs evenly among its warps, in aligned quads.
#include "overlap.cuh"
#include "pack.cuh"
#include "sparse/csr.cuh"
#include "sparse/tile.cuh"

constexpr int kThreads = 1024;  // also in src/ops/sparse/scatter_tiles.rs
constexpr int kWarps = kThreads / kWarp;

// In a round, a thread looks at this many units of 16 sources.
constexpr int kUnits = 4;
// Quads that a thread reads at a time.
constexpr int kDepth = 2;

// `Column` is i32, or u16 for only the low bits.
template <class Weight, class Column>
struct ScatterTiles {
  Csr csr;
  Weights<Weight> weights;
  Spikes spikes;
  Destination to;
  const Column* columns;  // [entries]
  const i32* cuts;        // [pieces - 1, rows]: where a row reaches each later piece of the columns
  u32 pieces;
  u32 pieces_per_tile;
  u32 tile_width;
  u32 parts;

  __device__ u32 start_of_piece(u32 row, u32 piece) const {
    if (piece == 0 || piece >= pieces) return csr.offset(row + (piece > 0));
    return min(u32(__ldg(cuts + i64(piece - 1) * csr.rows + row)), u32(csr.entries));
  }
};

// The runs of a list are laid end to end, each padded to whole quads as it lies in the matrix.
template <class Sum>
struct alignas(16) Run {
  u32 start, end;  // in that line
  u32 offset;      // from there to the matrix
  Sum spike;
};

// Ones in the halves of two words, from the one at `place` on.
__device__ inline u64 halves_from(i32 place) {
  u64 mask;
  asm("shl.b64 %0, -1, %1;" : "=l"(mask) : "r"(16 * min(max(place, 0), 4)));
  return mask;
}

// The sum of `value` over the threads up to this one. `of_warps` is free again after a barrier.
__device__ inline u32 running_sum(u32 value, u32 (&of_warps)[kWarps], u32& total) {
  const u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const u32 earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane >= distance) value += earlier;
  }
  if (lane == kWarp - 1) of_warps[warp] = value;
  __syncthreads();
  const u32 of_warp = lane < kWarps ? of_warps[lane] : 0;
  total = sum_of_lanes(of_warp);
  return value + sum_of_lanes(lane < warp ? of_warp : 0);
}

template <class T>
__device__ inline Pack<T, 4> read_quad(const T* address) {
  const auto bits = __ldg(reinterpret_cast<const typename Pack<T, 4>::Access*>(address));
  Pack<T, 4> quad;
  memcpy(quad.words, &bits, sizeof(bits));
  return quad;
}

template <class Weight, class Column, class Sum, bool IsExact>
struct Block {
  const ScatterTiles<Weight, Column>& p;
  u32 first_target, width;
  i64 first_sum;
  Adder<Sum, IsExact> adder;
  TileSums<Sum> tile;
  Weight sample;
  u32 tile_address = start_of_tile();

  // Beyond the width for a column outside the tile.
  __device__ u32 target_of(Column column) const {
    return kSame<Column, u16> ? u16(column - first_target) : u32(column) - first_target;
  }

  // Delivers the entries after the matrix's last whole quad, so that every read can be a whole one.
  __device__ void trim(u32 start, u32& end, Sum spike) const {
#pragma unroll 1
    for (; end > max(start, u32(p.csr.entries) & ~3u); --end) {
      const u32 target = target_of(p.columns[end - 1]);
      if (target < width) adder.add(first_sum + target, as<Sum>(p.weights.read(end - 1)) * spike);
    }
  }

  __device__ void read_weights(const u32 (&firsts)[kDepth],
                               Pack<Weight, 4> (&quads)[kDepth]) const {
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

  // Entries that are `unwanted`, or outside the tile, go to spare words after it: that is quicker
  // than a branch. Targets are worked out in pairs.
  __device__ void add_quad(Pack<Column, 4> columns, Pack<Weight, 4> weights, Sum spike,
                           u64 unwanted) const {
    const u32 spare = width + threadIdx.x % kWarp;
    u32 addresses[4];
    Sum terms[4];
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      u32 pair = __vsub2(columns.words[k / 2], first_target % 65536 * 0x10001);
      if constexpr (kSame<Column, i32>) {
        pair = min(target_of(columns.get(k)), spare) | min(target_of(columns.get(k + 1)), spare)
                                                           << 16;
      }
      pair = __vminu2(pair | u32(unwanted >> 16 * k), spare * 0x10001);
      addresses[k] = __dp2a_lo(pair, 4u, tile_address);
      addresses[k + 1] = __dp2a_lo(pair, 4u << 8, tile_address);
    }
    const Sum factor = spike * tile.scale;
    bool takes_all = true;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      terms[k] = as<Sum>(weights.get(k)) * factor;
      takes_all &= tile.takes(terms[k]);
    }
    if (!takes_all) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (tile.takes(terms[k])) continue;
        const u32 target = (addresses[k] - tile_address) / 4;
        const Sum term = as<Sum>(weights.get(k)) * spike;
        if (term != 0 && target < width) adder.add(first_sum + target, term);
        terms[k] = 0;
      }
    }
    tile.add(addresses, terms);
  }

  __device__ void add_to_result() const {
    for (u32 target = 4 * threadIdx.x; target < width; target += 4 * kThreads) {
      Sum totals[4];
      tile.read(target / 4, totals);
      if (totals[0] == 0 && totals[1] == 0 && totals[2] == 0 && totals[3] == 0) continue;
      if (target + 4 <= width && adder.add_four(first_sum + target, totals)) continue;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        if (target + k < width && totals[k] != 0) adder.add(first_sum + target + k, totals[k]);
      }
    }
  }

  __device__ void deliver(const Run<Sum>* runs, u32 count, u32 length) const {
    constexpr u32 kStep = 4 * kWarp;
    const u32 span = pieces(length / 4, kThreads) * kStep, begin = threadIdx.x / kWarp * span;
    const u32 end = min(begin + span, length), last_quad = (u32(p.csr.entries) & ~3u) - 4;
    if (begin >= end) return;
    const u32 own = threadIdx.x % kWarp * 4;
    for (; count > 1; count -= count / 2) {
      if (runs[count / 2 - 1].end <= min(begin + own, end - 4)) runs += count / 2;
    }
    Run<Sum> run = *runs;

#pragma unroll 1
    for (u32 done = begin; done < end; done += kDepth * kStep) {
      u32 firsts[kDepth];
      u64 unwanted[kDepth];
      Sum spikes[kDepth];
      Pack<Column, 4> columns[kDepth];
      Pack<Weight, 4> weights[kDepth] = {};
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        const u32 place = done + d * kStep + own, within = min(place, end - 4);
        while (run.end <= within) run = *++runs;
        firsts[d] = min(run.offset + within, last_quad);
        unwanted[d] = ~halves_from(run.start - place) | halves_from(run.end - place);
        spikes[d] = run.spike, columns[d] = read_quad(p.columns + firsts[d]);
      }
      read_weights(firsts, weights);
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (done + d * kStep < end) add_quad(columns[d], weights[d], spikes[d], unwanted[d]);
      }
    }
  }
};

template <class Weight, class Column, class Sum, bool IsExact>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    scatter_tiles(const __grid_constant__ ScatterTiles<Weight, Column> p) {
  const Chained chained;
  if (!p.to.gate.template is_open<Sum>(p.spikes)) return;
  // Blocks that run together take the same tile, so that the cache serves the rows they share.
  const u32 vector = blockIdx.x % p.spikes.vectors, part = blockIdx.x / p.spikes.vectors % p.parts;
  const u32 tile = blockIdx.x / p.spikes.vectors / p.parts, first_target = tile * p.tile_width;
  const u32 lane = threadIdx.x % kWarp, padded_width = (pieces(p.tile_width, kWarp) + 1) * kWarp;
  Block<Weight, Column, Sum, IsExact> block{
      p,
      first_target,
      min(p.tile_width, p.csr.columns - first_target),
      i64(vector) * p.csr.columns + first_target,
      Adder<Sum, IsExact>(p.to),
      TileSums<Sum>(padded_width),
      read_if(true, p.weights.data + (p.weights.shared ? 0 : p.csr.entries * lane / kWarp))};
  for (u32 i = threadIdx.x; i < padded_width / 4 * TileSums<Sum>::kWords; i += kThreads)
    tile_memory[i] = {};

  __shared__ u32 sources[kThreads], spike_counts[kWarps], lengths[kWarps];
  __shared__ Run<Sum> runs[kThreads];
  bool has_begun = false;
  const u32 unit_stride = 16 * p.parts * kThreads;
  for (u32 round = 16 * part; round < p.csr.rows; round += kUnits * unit_stride) {
    const u32 first = round + 16 * p.parts * threadIdx.x;
    u64 active = p.spikes.template active_among<Sum, kUnits>(vector, first, unit_stride);
    u32 spiked, rank = running_sum(__popcll(active), spike_counts, spiked) - __popcll(active);
    if (spiked == 0) __syncthreads();

    for (u32 listed = 0; listed < spiked; listed += kThreads) {
      for (; active != 0 && rank < listed + kThreads; active &= active - 1) {
        const u32 bit = __ffsll(active) - 1;
        sources[rank++ - listed] = first + bit / 16 * unit_stride + bit % 16;
      }
      __syncthreads();
      const u32 count = min(spiked - listed, kThreads);
      u32 start = 0, end = 0, length;
      Sum spike = 0;
      if (threadIdx.x < count) {
        const u32 source = sources[threadIdx.x];
        start = p.start_of_piece(source, tile * p.pieces_per_tile);
        end = p.start_of_piece(source, (tile + 1) * p.pieces_per_tile);
        spike = p.spikes.is_graded ? p.spikes.template at<Sum>(vector, source) : 1;
        block.trim(start, end, spike);
      }
      if (start >= end) start = end = 0;
      const u32 padded_end = pieces(end, 4) * 4;
      const u32 offset = padded_end - running_sum(padded_end - (start & ~3u), lengths, length);
      runs[threadIdx.x] = {start - offset, end - offset, offset, spike};
      __syncthreads();
      if (!has_begun) block.tile.expect(as<Sum>(block.sample), runs[lane].spike, p.csr.entries);
      has_begun = true;
      block.deliver(runs, count, min(length, 1u << 31));
    }
  }
  if (!has_begun) return;
  __syncthreads();
  block.add_to_result();
}
