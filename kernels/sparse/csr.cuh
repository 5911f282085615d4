// A CSR matrix whose contents are not trusted.
#pragma once

#include "types.cuh"

struct Csr {
  const i32* indices;
  const void* indptr;
  u32 rows;
  u32 columns;
  i64 entries;
  bool wide_indptr;

  __device__ i64 stored_offset(i64 row) const {
    return wide_indptr ? __ldg(static_cast<const i64*>(indptr) + row)
                       : __ldg(static_cast<const i32*>(indptr) + row);
  }

  // indptr[row], for 0 <= row <= rows, kept within the entries.
  __device__ i64 offset(i64 row) const { return min(max(stored_offset(row), 0ll), entries); }

  // See `is_sound` in jax_ops/_sparse/structure.py.
  __device__ bool is_sound() const {
    const u64 first = stored_offset(0), last = stored_offset(rows);
    return (first <= last) & (last <= entries);
  }

  __device__ bool has_column(i32 column) const { return u32(column) < columns; }

  // Several at once, so that their reads overlap. An entry of -1 gives -1.
  template <int N>
  __device__ void read_columns(const i64 (&entries)[N], i32 (&columns)[N]) const {
#pragma unroll
    for (int k = 0; k < N; ++k) columns[k] = entries[k] < 0 ? -1 : __ldg(indices + entries[k]);
  }
};

// Spoils a kernel's results on the way out, unless its matrix is sound. One warp looks, once it has
// nothing else to do, so that a sound matrix waits for nothing.
template <class T>
struct Soundness {
  const Csr& csr;
  T* results;
  i64 count;

  __device__ ~Soundness() {
    if (blockIdx.x != 0 || threadIdx.x < blockDim.x - kWarp || csr.is_sound()) return;
#pragma unroll 1
    for (i64 i = threadIdx.x % kWarp; i < count; i += kWarp) results[i] = spoiled<T>();
  }
};

// Where a row that begins at `start` leaves the rest of its entries to those who take chunks.
__device__ inline i64 handover(i64 start, i64 chunk) {
  return ((start + chunk - 1) & -chunk) + chunk;
}

// The row that holds every entry from `first` to `last`. It is outside [0, rows) if there is none.
//
// Interpolating takes a read or two where rows are alike. Bisecting in between bounds the rest.
__device__ inline i64 row_holding(const Csr& csr, i64 first, i64 last) {
  i64 low = -1, high = i64(csr.rows) + 1;
  i64 low_offset = 0, high_offset = csr.entries;
  for (int step = 0; high - low > 1; ++step) {
    f32 share = __fdividef(f32((first + last) / 2 - low_offset), f32(high_offset - low_offset));
    if (step >= 4 && step % 2 == 0) share = 0.5f;
    const i64 row = min(max(low + i64(share * f32(high - low) + 0.5f), low + 1), high - 1);
    const i64 start = csr.offset(row);
    if (start <= first) {
      low = row, low_offset = start;
    } else if (start > last) {
      high = row, high_offset = start;
    } else {
      return -1;
    }
  }
  return low;
}

// One weight for each entry, or one for all.
template <class Weight>
struct Weights {
  const Weight* data;
  const i32* positions;  // of each entry's weight, in a column-major view; otherwise null
  u32 last_position;
  bool shared;
  // For a batch of matrices: the weights of one, or else 0, and the vectors that it takes.
  i64 member_width;
  u32 member_vectors;

  // With entries counted from `first`.
  __device__ Weights from(i64 first) const {
    if (positions) return {data, positions + first, last_position, shared};
    return {shared ? data : data + first, nullptr, 0, shared};
  }

  __device__ Weights of_vector(u32 vector) const {
    const Weight* own = member_width ? data + vector / member_vectors * member_width : data;
    return {own, positions, last_position, shared};
  }

  __device__ Weight at_position(i32 position, bool wanted = true) const {
    return read_if(wanted, data + min(u32(position), last_position));
  }

  __device__ Weight read(i64 entry, bool wanted = true) const {
    if (positions) return at_position(read_if(wanted, positions + entry), wanted);
    return read_if(wanted, shared ? data : data + entry);
  }

  // Several at once, so that their reads overlap. An entry of -1 gives zero.
  template <class Entry, int N>
  __device__ void read(const Entry (&entries)[N], Weight (&weights)[N]) const {
    if (positions) {
      i32 places[N];
#pragma unroll
      for (int k = 0; k < N; ++k) places[k] = read_if(i64(entries[k]) >= 0, positions + entries[k]);
#pragma unroll
      for (int k = 0; k < N; ++k) weights[k] = at_position(places[k], i64(entries[k]) >= 0);
    } else {
#pragma unroll
      for (int k = 0; k < N; ++k)
        weights[k] = read_if(i64(entries[k]) >= 0, shared ? data : data + entries[k]);
    }
  }
};
