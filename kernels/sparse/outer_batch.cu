// sums[entry] = left[:, row] . right[:, column], for many vectors. The sums start at zero.
//
// One side holds the spikes, which transpose.cuh has made into bits, and an entry goes through its
// active vectors alone. Sums stay in registers, in a fixed order. Rows are cut into fractions, and
// a block takes the same fraction of many: if columns are sorted, the first cache then serves most
// reads.
#include "sparse/spikes.cuh"
#include "sparse/tasks.cuh"

using namespace layout::outer_batch;
constexpr int kChunkFractions = 4;

template <class Sum>
struct OuterBatch {
  Tasks tasks;
  SpikeBatch left, right;
  const u32* bits;  // [neurons, words]
  Sum* sums;        // [parts, entries]
  u32 fractions;
  u32 parts, part_words;  // of the vectors; a part has an even number of words
  bool events_are_rows;
};

// Calls `visit` with each vector of the part in which the neuron is active.
template <class Sum, class Visit>
__device__ void for_each_active(const OuterBatch<Sum>& p, u32 part, u32 neuron, Visit visit) {
  const u32 words = pieces(p.left.vectors, 32);
  const u32* bits = p.bits + i64(neuron) * words;
  const u32 end = min((part + 1) * p.part_words, words);
  for (u32 word = part * p.part_words; word < end; word += 2) {
    u64 left = __ldg(bits + word) | u64(read_if(word + 1 < words, bits + word + 1)) << 32;
    for (; left != 0; left &= left - 1) visit(32 * word + __ffsll(left) - 1);
  }
}

template <class Sum, class Right>
__device__ void sum_entries(const OuterBatch<Sum>& p, u32 part, u32 row,
                            const i32 (&columns)[kDepth], Sum (&totals)[kDepth]) {
  const Csr& csr = p.tasks.csr;
  if (p.events_are_rows) {
    for_each_active(p, part, row, [&](u32 vector) {
      Right values[kDepth];
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        values[d] = p.right.template read<Right>(csr.has_column(columns[d]),
                                                 vector * p.right.stride + u32(columns[d]));
      }
      const Sum spike =
          p.left.is_graded ? p.left.template read<Sum>(true, vector * p.left.stride + row) : 1;
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (values[d] != Right()) totals[d] += spike * as<Sum>(values[d]);
      }
    });
    return;
  }
#pragma unroll
  for (int d = 0; d < kDepth; ++d) {
    if (!csr.has_column(columns[d])) continue;
    for_each_active(p, part, columns[d], [&](u32 vector) {
      const Sum spike = kSame<Right, Bool> ? 1
                                           : p.right.template read<Sum>(
                                                 true, vector * p.right.stride + columns[d]);
      const Sum value = p.left.template at<Sum>(vector, row);
      if (value != 0) totals[d] += spike * value;
    });
  }
}

template <class Sum, class Right>
__device__ void sum_fraction(const OuterBatch<Sum>& p, Task task, u32 part, u32 fraction,
                             u32 fractions) {
  const u32 end = task.length * (fraction + 1) / fractions;
  const i32* indices = p.tasks.csr.indices + task.start;
  Sum* const sums = p.sums + part * p.tasks.csr.entries + task.start;
  for (u32 first = task.length * fraction / fractions + threadIdx.x % kTeam; first < end;
       first += kDepth * kTeam) {
    i32 columns[kDepth];
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      columns[d] = first + d * kTeam < end ? __ldg(indices + first + d * kTeam) : -1;
    }
    Sum totals[kDepth] = {};
    sum_entries<Sum, Right>(p, part, task.row, columns, totals);
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      if (totals[d] != 0) sums[first + d * kTeam] = totals[d];
    }
  }
}

template <class Right, class Sum>
__global__ void __launch_bounds__(kThreads, 1) outer_batch(const OuterBatch<Sum> p) {
  const Tasks& tasks = p.tasks;
  const Soundness<Sum> soundness{tasks.csr, p.sums, tasks.csr.entries};
  if (!tasks.csr.is_sound()) return;  // or its stores could replace the NaN
  const u32 team = threadIdx.x / kTeam;
  const i64 of_part = i64(p.fractions) * tasks.csr.rows, count = p.parts * of_part;
  const i64 span = (count + gridDim.x - 1) / gridDim.x;
  for (i64 i = blockIdx.x * span + team; i < min((blockIdx.x + 1) * span, count); i += kTeams) {
    i64 row = i;
    const u32 part = split_off_row(row, of_part), fraction = split_off_row(row, tasks.csr.rows);
    sum_fraction<Sum, Right>(p, tasks.of_row(row), part, fraction, p.fractions);
  }
  // The last teams had the least to do so far.
  const i64 chunk_tasks = kChunkFractions * tasks.chunks;
  for (i64 i = i64(kTeams - 1 - team) * gridDim.x + blockIdx.x; i < p.parts * chunk_tasks;
       i += i64(kTeams) * gridDim.x) {
    i64 index = i;
    const u32 part = split_off_row(index, chunk_tasks);
    sum_fraction<Sum, Right>(p, tasks.of_chunk(index / kChunkFractions), part,
                             index % kChunkFractions, kChunkFractions);
  }
}

// A team adds an entry's parts into the first.
template <class Sum>
__global__ void add_parts(const OuterBatch<Sum> p) {
  const i64 entries = p.tasks.csr.entries;
  const i64 entry = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / kTeam;
  const u32 lane = threadIdx.x % kTeam, parts = entry < entries ? p.parts : 0;
  Sum total = 0;
#pragma unroll 8
  for (u32 part = lane; part < parts; part += kTeam) total += p.sums[part * entries + entry];
  for (int distance = 1; distance < kTeam; distance *= 2)
    total += __shfl_xor_sync(kAllLanes, total, distance);
  if (lane == 0 && entry < entries) p.sums[entry] = total;
}
