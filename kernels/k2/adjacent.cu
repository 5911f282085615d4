// Whether each pair is an edge.
#include "k2/tree.cuh"

struct Adjacent {
  Tree tree;
  const u32 *rows, *columns;
  bool* answers;
  i64 count;
};

__global__ void __launch_bounds__(kThreads) adjacent(const Adjacent p) {
  const i64 pair = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (pair >= p.count) return;
  const u32 row = __ldg(p.rows + pair), column = __ldg(p.columns + pair);
  u32 number;
  p.answers[pair] =
      row < p.tree.rows && column < p.tree.columns && p.tree.find(row, column, 1, number);
}
