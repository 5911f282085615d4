// sums += W @ spikes: each row adds up its weights from the columns that spiked.
//
// Every index must be read, so the aim is to read little else: a bit filter in shared memory says
// which columns may have spiked, and only those fetch their weight and their spike. Each warp takes
// an equal span of entries, whatever rows they are in.
#include "overlap.cuh"
#include "sparse/cursor.cuh"
#include "sparse/sums.cuh"

using namespace layout::gather;

constexpr int kTile = kWarp * kPerLane;
constexpr int kShortRow = 40;

struct Filter {
  SpikeBatch spikes;
  u32* bits;  // [vectors, words]; a column's bit is its index modulo 32 * words
  u32 words;  // a power of two, or 0 for no filter
};

template <class Spike>
__global__ void __launch_bounds__(kThreads) build_filter(const Filter p) {
  let_next_kernel_start();
  const i64 word = (i64(blockIdx.x) * kThreads + threadIdx.x) / kWarp;
  const i64 vector = word >> (__ffs(p.words) - 1);
  if (vector >= p.spikes.vectors) return;
  bool spiked = false;
  const u32 bit = (u32(word) & (p.words - 1)) * kWarp + threadIdx.x % kWarp;
#pragma unroll 4
  for (u32 column = bit; column < p.spikes.size; column += p.words * kWarp) {
    spiked |= p.spikes.read<Spike>(true, vector * p.spikes.stride + column) != Spike();
  }
  const u32 bits = __ballot_sync(kAllLanes, spiked);
  if (threadIdx.x % kWarp == 0) p.bits[word] = bits;
}

// One vector's sums.
template <class Sum, bool IsExact>
struct Sums {
  Adder<Sum, IsExact> adder;
  i64 first;
  u32 rows;

  __device__ void add(i32 row, Sum value) const {
    if (value != 0 && u32(row) < rows) adder.add(first + row, value);
  }
};

// Adds each lane's value to its row, with one atomic for each stretch of lanes in the same row.
template <class Sum, bool IsExact>
__device__ void add_across_warp(const Sums<Sum, IsExact>& sums, i32 row, Sum value) {
  const u32 lane = threadIdx.x % kWarp;
  const bool leads = __shfl_up_sync(kAllLanes, row, 1) != row || lane == 0;
  value = sum_of_stretch(value, leads);
  if (leads) sums.add(row, value);
}

// The same, where all lanes are in one row.
template <class Sum, bool IsExact>
__device__ void add_whole_warp(const Sums<Sum, IsExact>& sums, i32 row, Sum value) {
  value = sum_of_lanes(value);
  if (threadIdx.x % kWarp == 0) sums.add(row, value);
}

// Uses up the terms of a tile with any number of rows. Each lane finds its own; all end at the
// last's.
template <class Sum, bool IsExact>
__device__ void add_short_rows(const Csr& csr, const Sums<Sum, IsExact>& sums, RowCursor& cursor,
                               i64 first, Sum (&terms)[kPerLane]) {
  cursor.advance(csr, first);
  Sum total = 0;
#pragma unroll
  for (int k = 0; k < kPerLane; ++k) {
    if (terms[k] != 0 && first + k >= cursor.end) {
      sums.add(cursor.row, total);
      total = 0;
      cursor.advance(csr, first + k);
    }
    total += terms[k];
    terms[k] = 0;
  }
  add_across_warp(sums, cursor.row, total);
  cursor.row = __shfl_sync(kAllLanes, cursor.row, kWarp - 1);
  cursor.end = __shfl_sync(kAllLanes, cursor.end, kWarp - 1);
}

template <class Weight>
struct Gather {
  Csr csr;
  Weights<Weight> weights;  // with no positions
  Filter filter;
  Destination to;
  // Null, or each column's low 16 bits. Two more bits of each follow, unless they are all zero.
  const u16* short_columns;
  const u16* high_bits;
  i64 span;  // entries for each warp, a multiple of kTile
  u32 blocks_per_vector;
};

// The columns of one lane's entries, as they are read. Working them out any sooner would wait.
template <bool MayBeShort>
struct Columns {
  u32 words[kPerLane];
  bool is_short;

  // Past the last entry, they are -1.
  template <class Weight>
  __device__ Columns(const Gather<Weight>& p, i64 tile, u32 lane_offset) {
    const i64 first = tile + lane_offset;
    const i32* indices = p.csr.indices + first;
    const bool is_whole = tile + kTile <= p.csr.entries;
    is_short = MayBeShort && is_whole;
    if (is_short) {
      const uint4 low = __ldg(reinterpret_cast<const uint4*>(p.short_columns + first));
      memcpy(words, &low, sizeof(low));
      words[4] = read_if(p.high_bits, p.high_bits + first / kPerLane);
    } else if (!MayBeShort && is_whole && u64(p.csr.indices) % sizeof(uint4) == 0) {
      const uint4 halves[] = {__ldg(reinterpret_cast<const uint4*>(indices)),
                              __ldg(reinterpret_cast<const uint4*>(indices) + 1)};
      memcpy(words, halves, sizeof(halves));
    } else {
#pragma unroll
      for (int k = 0; k < kPerLane; ++k)
        words[k] = first + k < p.csr.entries ? __ldg(indices + k) : -1;
    }
  }

  __device__ void widen() {
    if (!is_short) return;
    const u32 high = words[4];
#pragma unroll
    for (int k = kPerLane - 1; k >= 0; --k) {
      words[k] = __byte_perm(words[k / 2], high >> 2 * k & 3, k % 2 ? 0x5432 : 0x5410);
    }
  }
};

template <class Weight, class Spike, class Sum, bool IsExact, bool HasShortColumns>
__global__ void __launch_bounds__(kThreads, 2) gather(const Gather<Weight> p) {
  const Chained chained(p.to.is_followed);
  const Soundness<Sum> soundness{p.csr, static_cast<Sum*>(p.to.sums), p.to.count};
  if (!p.to.gate.template is_open<Sum>(p.filter.spikes)) return;
  wait_for_earlier_kernel();
  const Csr& csr = p.csr;
  const i64 vector = blockIdx.x / p.blocks_per_vector;
  const u32 shift = kSame<Spike, Bool> ? p.filter.spikes.shift : 0;
  const Spike* spikes = pinned(static_cast<const Spike*>(p.filter.spikes.data) +
                               (vector * p.filter.spikes.stride >> shift));
  const Sums<Sum, IsExact> sums{Adder<Sum, IsExact>(p.to), vector * csr.rows, csr.rows};
  // A filter with a bit for every column, and one to spare, says all there is to know of a bool.
  const bool filter_is_all =
      kSame<Spike, Bool> && csr.columns < 32 * p.filter.words && !p.weights.shared;

  extern __shared__ u32 filter[];
  const u32 word_mask = max(p.filter.words, 1) - 1;
  for (u32 word = threadIdx.x; word <= word_mask; word += kThreads) {
    filter[word] = p.filter.words > 0 ? p.filter.bits[vector * p.filter.words + word] : ~0u;
  }
  __syncthreads();

  const u32 warp = (blockIdx.x % p.blocks_per_vector * kThreads + threadIdx.x) / kWarp;
  const i64 begin = warp * p.span, end = min(begin + p.span, csr.entries);
  if (begin >= end) return;
  const u32 lane_offset = threadIdx.x % kWarp * kPerLane;
  Columns<HasShortColumns> next(p, begin, lane_offset);

  // Between tiles all lanes are at the same row, and `partial` is a lane's share of its sum.
  RowCursor cursor = RowCursor::find(csr, begin);
  RowCursor following = cursor.next(csr);
  Sum partial = 0;
  const Weight* const data = p.weights.of_vector(vector).data;
  const Sum first_weight = read<Sum>(data);
  for (i64 tile = begin; tile < end; tile += kTile) {
    const i64 first = tile + lane_offset;
    auto columns = next;
    columns.widen();
    if (tile + kTile < end) next = {p, tile + kTile, lane_offset};

    Sum terms[kPerLane];
    const Weight* weights = pinned(data + first);
    if (filter_is_all) {
#pragma unroll
      for (int k = 0; k < kPerLane; ++k) {
        const u32 column = min(columns.words[k], csr.columns);
        terms[k] = as<Sum>(read_if(filter[column / 32] >> column % 32 & 1, weights + k));
      }
    } else {
      Spike arriving[kPerLane];
      Weight own[kPerLane];
#pragma unroll
      for (int k = 0; k < kPerLane; ++k) {
        const u32 column = columns.words[k], word = filter[column / 32 & word_mask];
        const bool hit = (word >> column % 32 & 1) != 0 && csr.has_column(column);
        arriving[k] = read_if(hit, spikes + (column >> shift));
        own[k] = read_if(hit && !p.weights.shared, weights + k);
      }
      if (shift) {
#pragma unroll
        for (int k = 0; k < kPerLane; ++k) {
          arriving[k] = Spike(u8(arriving[k]) >> columns.words[k] % 8 & 1);
        }
      }
#pragma unroll
      for (int k = 0; k < kPerLane; ++k) {
        const Sum weight = p.weights.shared ? first_weight : as<Sum>(own[k]);
        terms[k] = arriving[k] != Spike() ? as<Sum>(arriving[k]) * weight : 0;
      }
    }

    // The warp closes long rows together, one by one. At the first short one, the lanes part ways.
    for (bool is_short = false; !is_short && cursor.end < tile + kTile;) {
      const i32 before_end = i32(max(cursor.end - tile, 0ll)) - i32(lane_offset);
#pragma unroll
      for (int k = 0; k < kPerLane; ++k) {
        if (k < before_end) partial += terms[k], terms[k] = 0;
      }
      add_whole_warp(sums, cursor.row, partial);
      partial = 0;
      is_short = following.end - cursor.end < kShortRow;
      cursor = following;
      if (is_short) add_short_rows(csr, sums, cursor, first, terms);
      following = cursor.next(csr);
    }
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) partial += terms[k];
  }
  add_whole_warp(sums, cursor.row, partial);
}
