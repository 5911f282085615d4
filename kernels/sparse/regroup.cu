// Copies each unsorted row that is active in any vector, with its entries in the order of their
// tiles. The tile starts say where each tile's go, and within a tile they are in no fixed order.
//
// A block lists the active ones among its rows and cuts them into chunks. In each round a warp
// takes one, and the block orders them in shared memory, since scattered writes cost as much as
// atomics. Lane t of a warp keeps the counts of tile t.
#include "sparse/tiles.cuh"

using namespace layout::regroup;
constexpr int kChunk = kInFlight * kWarp;

template <class Bits>
struct Regroup {
  Tiling<u16> tiling;
  const Bits* weights;  // null if all share one
  u16* to_columns;
  Bits* to_weights;
  u32 rows;        // of a block: at most its threads
  u32 tiles;       // at most one for each lane
  u32 per_column;  // 2^32 / width, rounded up

  __device__ u32 tile_of(u32 column) const {
    const u32 guess = __umulhi(column, per_column);
    return min(guess - (guess * tiling.width > column), tiles - 1);
  }
};

struct Listed {
  u32 row, start, end;
  u32 chunks;  // of this row and those before it
};

// Returns how many rows it has listed.
template <class Sum, class Bits>
__device__ inline u32 list_active(const Regroup<Bits>& p, Listed* listed, u32& chunks) {
  __shared__ u32 active_counts[kWarps], chunk_counts[kWarps];
  __shared__ bool is_active[kThreads];
  const Csr& csr = p.tiling.csr;
  const u32 own = threadIdx.x % p.rows, row = min(blockIdx.x * p.rows + own, csr.rows);
  const u32 start = csr.offset(row), end = csr.offset(min(row + 1, csr.rows));
  is_active[threadIdx.x] = false;
  __syncthreads();
  bool spiked = false;
#pragma unroll 8
  for (u32 k = threadIdx.x / p.rows; k < p.tiling.spikes.vectors; k += kThreads / p.rows)
    spiked |= p.tiling.spikes.template at<Sum>(k, row, row < csr.rows) != 0;
  if (spiked && start < end) is_active[own] = true;
  __syncthreads();

  u32 count;
  spiked = is_active[threadIdx.x];
  const u32 rank = running_sum(spiked, active_counts, count);
  const u32 so_far = running_sum(spiked * pieces(end - start, kChunk), chunk_counts, chunks);
  if (spiked) listed[rank - 1] = {row, start, end, so_far};
  __syncthreads();
  // Rows overlap only if indptr falls, which must not multiply the work.
  chunks = min(chunks, u32(csr.entries / kChunk) + p.rows);
  return count;
}

template <class Bits>
struct Chunk {
  u32 k;           // of its row in the list
  u32 before;      // the chunks of the rows before that
  u32 first, end;  // this lane's first entry, and the end of the row
  u32 cut;         // where the row reaches this lane's tile
  u32 columns[kInFlight];
  Bits weights[kInFlight];

  // It is empty if it is past the last row. Its row is less than a round after the `from`-th.
  __device__ Chunk(const Regroup<Bits>& p, const Listed* listed, u32 count, u32 from, u32 number) {
    const u32 lane = threadIdx.x % kWarp, next = min(from + lane, count - 1);
    k = from +
        __popc(__ballot_sync(kAllLanes, from + lane + 1 < count && listed[next].chunks <= number));
    const Listed row = listed[k];
    before = k ? listed[k - 1].chunks : 0;
    first = row.start + (number - before) * kChunk + lane, end = number < row.chunks ? row.end : 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      columns[i] = read_if(has(i), p.tiling.csr.indices + first + i * kWarp);
      weights[i] = read_if(has(i) && p.weights, p.weights + first + i * kWarp);
    }
    cut = lane < p.tiles ? p.tiling.start_of_piece(row.row, lane * p.tiling.pieces_per_tile) : 0;
  }

  __device__ bool has(int i) const { return first + i * kWarp < end; }
};

template <class Bits, class Sum>
__global__ void __launch_bounds__(kThreads, 1) regroup(const __grid_constant__ Regroup<Bits> p) {
  __shared__ Listed listed[kThreads];
  // For each row in a round, under its first warp. Rounds alternate.
  __shared__ u32 counts[2][kWarps][kWarp];
  // Where a row that goes on from the round before has got to.
  __shared__ u32 carried[kWarp];
  // The low half of each, below its tile.
  u32* columns = reinterpret_cast<u32*>(tile_memory);
  Bits* weights = reinterpret_cast<Bits*>(columns + kWarps * kChunk);
  const u32 lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  counts[0][warp][lane] = 0;
  u32 chunks;
  const u32 count = list_active<Sum>(p, listed, chunks);
  if (count == 0) return;

  Chunk<Bits> next(p, listed, count, 0, warp);
  for (u32 done = 0, transpose = 0; done < chunks; done += kWarps, transpose ^= 1) {
    Chunk<Bits> own = next;
    next = Chunk<Bits>(p, listed, count, own.k, done + kWarps + warp);
    const u32 leader = max(own.before, done) - done;
    u32 ranks[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      // A bad column stays just outside the matrix, in the last tile.
      const u32 column = min(own.columns[i], p.tiling.csr.columns), tile = p.tile_of(column);
      ranks[i] = own.has(i) ? atomicAdd(&counts[transpose][leader][tile], 1) : 0;
      own.columns[i] = __byte_perm(column, tile, 0x5410);
    }
    counts[transpose ^ 1][warp][lane] = 0;
    __syncthreads();

    const u32 total = counts[transpose][leader][lane],
              to = own.before < done ? carried[lane] : own.cut;
    u32 from = total;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const u32 earlier = __shfl_up_sync(kAllLanes, from, distance);
      if (lane >= distance) from += earlier;
    }
    from += leader * kChunk - total;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 place = __shfl_sync(kAllLanes, from, own.columns[i] >> 16) + ranks[i];
      if (own.has(i)) columns[place] = own.columns[i], weights[place] = own.weights[i];
    }
    __syncthreads();

    if (warp == kWarps - 1) carried[lane] = to + total;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const u32 place = warp * kChunk + i * kWarp + lane, column = columns[place];
      const u32 entry = __shfl_sync(kAllLanes, to - from, column >> 16) + place;
      if (!own.has(i) || entry >= own.end) continue;
      p.to_columns[entry] = column;
      if (p.weights) p.to_weights[entry] = weights[place];
    }
  }
}
