// The mean and the second central moment of each segment's windows.
//
// Windows are sorted by segment, and cut into chunks of one length whatever the segments. `gather`
// sums each chunk. `finish` merges the parts of the segments that cross chunks, in a fixed order.
// All values are taken less the segment's first, its pivot, so that an offset costs no precision.
#include "pack.cuh"

using namespace layout::moments;

template <class Real>
struct Moments {
  const void* data;             // [rows, width]
  const i32* segments;          // of each window, in order
  const i32* offsets;           // where each segment starts, and where the last ends
  const i32* starts;            // each window's first row
  const i32* channels;          // [segment_count, columns], or null for all
  const Real* taps;             // [windows, Taps], around each row
  Real *mean, *remainder, *m2;  // [segment_count, features]
  Real* parts;  // [chunks, 2, 2, features]: the mean and m2 of a chunk's first and last segment
  u32 segment_count, width, columns, features, chunk, chunks;
  u32 lanes;  // of `finish`, that share a feature

  __device__ Real* part(u32 index, bool is_first_part, u32 feature) const {
    return parts + (4ull * index + 2 * is_first_part) * features + feature;
  }
};

// Adds a group of values to so many before it, by Chan's merge. For one, that is Welford's update.
template <int Count, class Real>
__device__ inline void absorb(const Real (&values)[Count], Real share, u32 before, Real& mean,
                              Real& m2) {
  Real own = 0, squares = 0;
#pragma unroll
  for (int k = 0; k < Count; ++k) own += values[k];
  own *= Real(1) / Count;
#pragma unroll
  for (int k = 0; k < Count; ++k) squares += (values[k] - own) * (values[k] - own);
  const Real step = (own - mean) * share;
  m2 += squares + step * before * (own - mean);
  mean += step;
}

// One thread's neighbouring features of one segment.
template <class T, class Real, int Width, int Taps>
struct Sums {
  using Raw = Vector<T, Width>;

  const Moments<Real>& p;
  const T* data;
  Real pivot[Width], mean[Width], m2[Width];
  u32 count;

  __device__ Raw at(i64 row) const { return *reinterpret_cast<const Raw*>(data + row * p.width); }

  template <int Count>
  __device__ void take(u32 first) {
    Real values[Width][Count] = {};
#pragma unroll
    for (int tap = 0; tap < Taps; ++tap) {
      Raw raw[Count];
#pragma unroll
      for (int k = 0; k < Count; ++k) raw[k] = at(__ldg(p.starts + first + k) + tap - Taps / 2);
#pragma unroll
      for (int k = 0; k < Count; ++k) {
        const Real weight = Taps == 1 ? 1 : __ldg(p.taps + u64(first + k) * Taps + tap);
#pragma unroll
        for (int i = 0; i < Width; ++i) {
          const Real deviation = as<Real>(raw[k][i]) - pivot[i];
          values[i][k] = tap == 0 ? weight * deviation : values[i][k] + weight * deviation;
        }
      }
    }
    const Real share = Real(Count) / (count + Count);
#pragma unroll
    for (int i = 0; i < Width; ++i) absorb(values[i], share, count, mean[i], m2[i]);
    count += Count;
  }
};

template <class Real>
__device__ inline void write(const Moments<Real>& p, u64 place, Real pivot, Real shift, Real m2) {
  const Real mean = pivot + shift, added = mean - pivot;
  p.mean[place] = mean;
  p.remainder[place] = (pivot - (mean - added)) + (shift - added);
  p.m2[place] = m2;
}

template <class T, class Real, int Width, int Taps>
__global__ __launch_bounds__(kThreads) void gather(const __grid_constant__ Moments<Real> p) {
  constexpr int kAtOnce = Taps > 1 ? 1 : sizeof(T) * Width > 16 ? 4 : 8;
  i64 vector = i64(blockIdx.x) * kThreads + threadIdx.x;
  const i64 index = split_off_row(vector, p.features / Width);
  if (index >= p.chunks) return;
  const u32 feature = vector * Width, row = feature / p.columns, column = feature % p.columns;
  const u32 first = index * p.chunk;
  const u32 last = min(first + p.chunk, u32(__ldg(p.offsets + p.segment_count)));

  for (u32 next = first, end; next < last; next = end) {
    const u32 segment = __ldg(p.segments + next);
    const u32 begin = __ldg(p.offsets + segment), stop = __ldg(p.offsets + segment + 1);
    end = min(stop, last);
    const u32 channel = p.channels ? __ldg(p.channels + u64(segment) * p.columns + column) : column;
    Sums<T, Real, Width, Taps> sums{p,
                                    static_cast<const T*>(p.data) + u64(row) * p.width + channel};
    if (channel < p.width) {
      const Vector<T, Width> pivots = sums.at(__ldg(p.starts + begin));
#pragma unroll
      for (int i = 0; i < Width; ++i) sums.pivot[i] = as<Real>(pivots[i]);
      for (; next + kAtOnce <= end; next += kAtOnce) sums.template take<kAtOnce>(next);
      for (; next < end; ++next) sums.template take<1>(next);
    }
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      const u64 place = u64(segment) * p.features + feature + i;
      if (begin >= first && stop == end) {
        write(p, place, sums.pivot[i], sums.mean[i], sums.m2[i]);
        continue;
      }
      Real* part = p.part(index, begin >= first, feature + i);
      part[0] = sums.mean[i], part[p.features] = sums.m2[i];
      if (begin >= first) p.mean[place] = sums.pivot[i];
    }
  }
}

// Over the threads of a block that share a feature.
__device__ inline f64 total(f64 value, u32 lanes) {
  __shared__ f64 values[kThreads];
  const u32 features = kThreads / lanes;
  __syncthreads();
  values[threadIdx.x] = value;
  for (u32 half = kThreads / 2; half >= features; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) values[threadIdx.x] += values[threadIdx.x + half];
  }
  __syncthreads();
  return values[threadIdx.x % features];
}

// Blocks go by segment, or by the chunk that one starts in, whichever are fewer.
template <class Real>
__global__ __launch_bounds__(kThreads) void finish(const __grid_constant__ Moments<Real> p) {
  const u32 features = kThreads / p.lanes, slabs = pieces(p.features, features);
  const u32 job = blockIdx.x / slabs;
  const bool is_by_chunk = p.chunks < p.segment_count;
  const u32 after = (job + 1) * p.chunk;
  if (is_by_chunk && after >= p.offsets[p.segment_count]) return;
  const u32 segment = is_by_chunk ? p.segments[after] : job;
  const u32 begin = p.offsets[segment], stop = p.offsets[segment + 1];
  const u32 first = begin / p.chunk, last = (stop - 1) / p.chunk;
  if (begin == stop || first == last || (is_by_chunk && first != job)) return;

  const u32 own = blockIdx.x % slabs * features + threadIdx.x % features;
  const u32 feature = min(own, p.features - 1), lane = threadIdx.x / features;
  f64 mean = 0, m2 = 0;
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    f64 sum = 0;
#pragma unroll 4
    for (u32 k = first + lane; k <= last; k += p.lanes) {
      const Real* part = p.part(k, k == first, feature);
      const f64 count = min(stop, (k + 1) * p.chunk) - max(begin, k * p.chunk);
      const f64 distance = part[0] - mean;
      sum += pass == 0 ? count * distance : part[p.features] + count * distance * distance;
    }
    sum = total(sum, p.lanes);
    if (pass == 0) mean = sum / (stop - begin);
    m2 = sum;
  }
  const u64 place = u64(segment) * p.features + feature;
  if (lane == 0 && own == feature) write(p, place, p.mean[place], Real(mean), Real(m2));
}
