// sums += spikes @ K. A thread takes the subtree of one cell, depth first, and leaves out the nodes
// whose sources are all silent. Neighbouring threads have the same sources.
#include "k2/tree.cuh"

template <class Sum>
struct Product {
  Tree tree;
  const Sum* spikes;
  const i32* counts;  // [vectors, sources + 1]: the active sources before each
  Sum* sums;
  i64 cells;
  u64 side;  // of a cell
  u32 sources, targets, source_bands, target_bands;
  bool is_by_row;
};

template <class Sum, u32 K>
__global__ void __launch_bounds__(kThreads) product(const Product<Sum> p) {
  i64 band = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (band >= p.cells) return;
  i64 line = split_off_row(band, p.target_bands);
  const i64 vector = split_off_row(line, p.source_bands);
  const i32* const counts = p.counts + vector * (p.sources + 1ll);
  const auto before = [&](u64 source) { return __ldg(counts + min(source, u64(p.sources))); };
  Tree tree = p.tree;
  tree.k = K;

  u64 source = line * p.side, target = band * p.side;
  u32 number, side = p.side / K;
  if (before(source) == before(source + p.side)) return;
  if (!tree.find(p.is_by_row ? source : target, p.is_by_row ? target : source, p.side, number))
    return;

  // The children that have an active source, of the node at `source` whose children have `side`.
  const auto active = [&] {
    constexpr u32 kRow = (1u << K) - 1, kColumn = ((1u << K * K) - 1) / kRow;
    u32 wanted = 0;
#pragma unroll
    for (u32 i = 0; i < K; ++i) {
      if (before(source + u64(i) * side) != before(source + u64(i + 1) * side))
        wanted |= p.is_by_row ? kRow << i * K : kColumn << i;
    }
    return wanted;
  };
  const auto down = [&](u32 child) { return u64(p.is_by_row ? child / K : child % K) * side; };
  const auto across = [&](u32 child) { return u64(p.is_by_row ? child % K : child / K) * side; };

  // The nodes above, whose lowest child that is left is the one being visited.
  Node above[kMostHeight], node = tree.node(number, side == 1);
  u32 left_above[kMostHeight], left = node.children & active(), depth = 0;
  while (left || depth) {
    if (!left) {
      --depth, node = above[depth], left = left_above[depth], side *= K;
      source -= down(__ffs(left) - 1), target -= across(__ffs(left) - 1);
    } else if (const u32 child = __ffs(left) - 1; side > 1) {
      above[depth] = node, left_above[depth] = left, ++depth;
      source += down(child), target += across(child), side /= K;
      node = tree.node(node.number_of(child), side == 1), left = node.children & active();
      continue;
    } else if (target + across(child) < p.targets) {
      atomicAdd(p.sums + vector * p.targets + target + across(child),
                __ldg(p.spikes + vector * p.sources + source + down(child)));
    }
    left &= left - 1;
  }
}
