// Visits the entries that one vector's active rows have in one tile of the columns. The block keeps
// a word or two for each column of the tile in shared memory.
//
// Blocks that share a tile split the rows. A block lists those that spiked, looks up the run of
// entries that each has in the tile, and shares the runs evenly among its warps, in aligned quads.
#pragma once

#include "lanes.cuh"
#include "pack.cuh"
#include "sparse/csr.cuh"
#include "sparse/spikes.cuh"

using namespace layout::tiles;
constexpr int kWarps = kThreads / kWarp;

// In a round, a thread looks at this many units of 16 rows.
constexpr int kUnits = 4;
// Quads that a thread reads at a time.
constexpr int kDepth = 2;

extern __shared__ uint4 tile_memory[];

// `Column` is i32, or u16 for only the low bits.
template <class Column>
struct Tiling {
  Csr csr;
  SpikeBatch spikes;
  const Column* columns;  // [entries]
  const i32*
      tile_starts;  // [pieces - 1, rows]: where a row reaches each later piece of the columns
  u32 pieces;
  u32 pieces_per_tile;
  u32 width;
  u32 parts;          // of the rows
  bool is_regrouped;  // `columns` and the weights are copies, in which each row is in order of tile
  bool is_searched;   // there are no tile starts, and `columns` are whole

  // Tile starts are complemented if they are those of rows that have yet to be sorted.
  __device__ bool are_starts_true() const {
    return is_regrouped || pieces_per_tile >= pieces || __ldg(tile_starts) >= 0;
  }

  __device__ u32 start_of_piece(u32 row, u32 piece) const {
    if (piece == 0 || piece >= pieces) return csr.offset(row + (piece > 0));
    const i32 cut = __ldg(tile_starts + i64(piece - 1) * csr.rows + row);
    return min(u32(cut ^ cut >> 31), u32(csr.entries));
  }

  // Bisects a row for two columns at once. The result never falls as a column rises, whatever the
  // row's order, so each entry belongs to one tile. In a sorted row that is its column's.
  __device__ void search(u32 row, u32 first, u32& start, u32& end) const {
    const u32 begin = csr.offset(row), keys[] = {first, first + width};
    const u32 length = max(min(csr.offset(row + 1), handover(begin, kLongChunk)) - begin, 0ll);
    const bool is_inner[] = {first > 0, first + width < csr.columns};
    u32 below[] = {0, is_inner[1] ? 0 : length};
    for (u32 step = length ? 1u << 31 - __clz(length) : 0; step; step /= 2) {
      u32 found[2];
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const bool exists = is_inner[k] && below[k] + step <= length;
        found[k] = exists ? __ldg(csr.indices + (begin + below[k] + step - 1)) : ~0u;
      }
#pragma unroll
      for (int k = 0; k < 2; ++k) below[k] += found[k] < keys[k] ? step : 0;
    }
    start = begin + below[0], end = begin + below[1];
  }

  // Entries that are not wanted go to spare words after the tile, which is quicker than a branch.
  __device__ u32 padded_width() const { return (::pieces(width, kWarp) + 1) * kWarp; }
};

// `__dp2a_lo`, which NVRTC cannot link before 12.3.
__device__ inline u32 dot_of_halves(u32 halves, u32 bytes, u32 sum) {
  asm("dp2a.lo.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(halves), "r"(bytes));
  return sum;
}

// What a block looks after. Blocks that run together take the same tile, so that the cache serves
// the rows they share.
struct Tile {
  u32 vector, part, index, first, width;
  u32 address;  // in shared memory

  template <class Column>
  __device__ explicit Tile(const Tiling<Column>& p)
      : vector(blockIdx.x % p.spikes.vectors),
        part(blockIdx.x / p.spikes.vectors % p.parts),
        index(blockIdx.x / p.spikes.vectors / p.parts),
        first(index * p.width),
        width(min(p.width, p.csr.columns - first)),
        address(__cvta_generic_to_shared(tile_memory)) {
    asm("" : "+r"(address));  // Otherwise it is worked out again at every use.
  }

  // At least the width, for a column outside the tile.
  __device__ u32 place_of(u16 column) const { return u16(column - first); }
  __device__ u32 place_of(i32 column) const { return u32(column) - first; }

  // Of each column's first word. `unwanted` has 16 bits for each, since they are taken in pairs.
  // Returns whether a wanted one, if columns are whole, lies outside the tile.
  template <class Column>
  __device__ bool find(Pack<Column, 4> columns, u64 unwanted, u32 (&addresses)[4]) const {
    const u32 spare = width + threadIdx.x % kWarp;
    u32 farthest = 0;
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      u32 pair = __vsub2(columns.words[k / 2], first % 65536 * 0x10001);
      if constexpr (kSame<Column, i32>) {
        const u32 low = place_of(columns.get(k)), high = place_of(columns.get(k + 1));
        pair = __byte_perm(min(low, spare), min(high, spare), 0x5410);
        farthest = __vmaxu2(farthest, pair & ~u32(unwanted >> 16 * k));
      }
      pair = __vminu2(pair | u32(unwanted >> 16 * k), spare * 0x10001);
      addresses[k] = dot_of_halves(pair, 4, address);
      addresses[k + 1] = dot_of_halves(pair, 4 << 8, address);
    }
    return farthest >= width << 16 || u16(farthest) >= width;
  }
};

// The runs of a list are laid end to end, each padded to whole quads as it lies in the matrix.
template <class Sum>
struct alignas(16) Run {
  u32 start, end;  // in that line
  u32 offset;      // from there to the matrix
  Sum spike;
};

// Ones in the 16-bit parts of a word, from the one at `place` on.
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
  return read_whole<Pack<T, 4>>(address);
}

template <class Column, class Sum, class Visitor>
__device__ void visit_runs(const Tiling<Column>& p, const Tile& tile, const Run<Sum>* runs,
                           u32 count, u32 length, const Visitor& visitor) {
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
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const u32 place = done + d * kStep + own, within = min(place, end - 4);
      while (run.end <= within) run = *++runs;
      firsts[d] = min(run.offset + within, last_quad);
      unwanted[d] = ~halves_from(run.start - place) | halves_from(run.end - place);
      spikes[d] = run.spike, columns[d] = read_quad(p.columns + firsts[d]);
    }
    typename Visitor::Fetched fetched[kDepth] = {};
    visitor.fetch(firsts, fetched);
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (done + d * kStep >= end) break;
      u32 addresses[4];
      const bool has_strays = tile.find(columns[d], unwanted[d], addresses);
      visitor.quad(fetched[d], addresses, spikes[d]);
      if constexpr (Visitor::kMaySearch) {
        if (!has_strays || !p.is_searched) continue;
        u32 strays = 0;
#pragma unroll
        for (int k = 0; k < 4; ++k)
          strays |=
              u32(tile.place_of(columns[d].get(k)) >= tile.width && !(unwanted[d] >> 16 * k & 1))
              << k;
        visitor.strays(fetched[d], columns[d], strays, spikes[d]);
      }
    }
  }
}

// The chunks of long rows that `search` leaves out, as in events.cuh. A block takes whole ones.
template <class Sum, class Column, class Visitor>
__device__ void visit_chunks(const Tiling<Column>& p, const Tile& tile, Run<Sum>* runs,
                             const Visitor& visitor) {
  const u32 chunks = (p.csr.entries - 1) / kLongChunk, blocks = gridDim.x / p.spikes.vectors;
  for (u32 first = blockIdx.x / p.spikes.vectors; first < chunks; first += kThreads * blocks) {
    const i64 chunk = first + i64(threadIdx.x) * blocks, start = (chunk + 1) * kLongChunk;
    const i64 row = chunk < chunks ? row_holding(p.csr, start - kLongChunk, start) : -1;
    const Sum spike = p.spikes.template at<Sum>(tile.vector, row, row >= 0 && row < p.csr.rows);
    if (!__syncthreads_or(spike != 0)) continue;
    const u32 end = spike != 0 ? min(p.csr.offset(row + 1), start + kLongChunk) : 0;
    runs[threadIdx.x] = {u32(start), end, 0, spike};
    __syncthreads();
    for (u32 k = 0; k < min(pieces(chunks - first, blocks), kThreads); ++k) {
#pragma unroll 4
      for (u32 entry = runs[k].start + threadIdx.x; entry < runs[k].end; entry += kThreads)
        visitor.anywhere(entry, runs[k].spike);
    }
  }
}

// The tile's words may still be on their way when this is called. The visitor has these:
//   begin(length, spike)           before each list, with the same 32 spikes in every warp
//   fetch(firsts, fetched)         reads what it needs for the quads that start at those entries
//   quad(fetched, addresses, spike)
//   single(entry, place, spike)    for the entries after the matrix's last whole quad
// One that `kMaySearch` also takes entries outside the tile:
//   strays(fetched, columns, which, spike)
//   anywhere(entry, spike)
template <class Sum, class Column, class Visitor>
__device__ void visit_tile(const Tiling<Column>& p, const Tile& tile, Visitor& visitor) {
  __shared__ u32 rows[kThreads], spike_counts[kWarps], lengths[kWarps];
  __shared__ Run<Sum> runs[kThreads];
  const bool is_searched = Visitor::kMaySearch && p.is_searched;
  // Rows overlap only if indptr falls, which must not multiply the work.
  u32 unvisited = pieces(p.csr.entries, 4) * 4;
  const u32 apart = 16 * p.parts * kThreads;
  for (u32 round = 16 * tile.part; round < p.csr.rows; round += kUnits * apart) {
    const u32 first = round + 16 * p.parts * threadIdx.x;
    u64 active = p.spikes.template active_among<Sum, kUnits>(tile.vector, first, apart);
    u32 spiked, rank = running_sum(__popcll(active), spike_counts, spiked) - __popcll(active);
    if (spiked == 0) __syncthreads();

    for (u32 listed = 0; listed < spiked; listed += kThreads) {
      for (; active != 0 && rank < listed + kThreads; active &= active - 1) {
        const u32 bit = __ffsll(active) - 1;
        rows[rank++ - listed] = first + bit / 16 * apart + bit % 16;
      }
      __syncthreads();
      const u32 count = min(spiked - listed, kThreads);
      u32 start = 0, end = 0, length;
      Sum spike = 0;
      if (threadIdx.x < count) {
        const u32 row = rows[threadIdx.x];
        spike = p.spikes.is_graded ? p.spikes.template at<Sum>(tile.vector, row) : 1;
        if (is_searched) {
          p.search(row, tile.first, start, end);
        } else {
          start = p.start_of_piece(row, tile.index * p.pieces_per_tile);
          end = p.start_of_piece(row, (tile.index + 1) * p.pieces_per_tile);
        }
        // Only unsorted leaves that were loaded into a sorted matrix take this slow way.
        if (!is_searched && !p.are_starts_true()) {
#pragma unroll 1
          for (start = p.csr.offset(row), end = p.csr.offset(row + 1); start < end; ++start) {
            const u32 place = tile.place_of(__ldg(p.csr.indices + start));
            if (place < tile.width) visitor.single(start, place, spike);
          }
        }
      }
#pragma unroll 1
      for (; end > max(start, u32(p.csr.entries) & ~3u); --end) {
        const u32 place = tile.place_of(p.columns[end - 1]);
        if (place < tile.width) {
          visitor.single(end - 1, place, spike);
        } else if constexpr (Visitor::kMaySearch) {
          if (is_searched) visitor.anywhere(end - 1, spike);
        }
      }
      if (start >= end) start = end = 0;
      const u32 padded_end = pieces(end, 4) * 4;
      const u32 offset = padded_end - running_sum(padded_end - (start & ~3u), lengths, length);
      runs[threadIdx.x] = {start - offset, end - offset, offset, spike};
      __syncthreads();
      visitor.begin(length, runs[threadIdx.x % kWarp].spike);
      const u32 padding = 8 * count;
      length = min(length, unvisited + padding);
      unvisited -= max(length, padding) - padding;
      visit_runs(p, tile, runs, count, length, visitor);
    }
  }
  if constexpr (Visitor::kMaySearch) {
    if (is_searched) visit_chunks(p, tile, runs, visitor);
  }
}
