// What a generated hook reads and writes, for one edge. See src/ops/sim/rule.rs.
#pragma once
#include "program/values.cuh"
#include "sim/tables.cuh"

template <class Real>
struct Edge {
  using Reals = Vector<Real, 1>;

  const Trial<Real>& trial;
  const Rule& rule;
  const Hook& hook;
  u32 position, source_at, target_at;  // among its variables, and in the channels of its ends
  u32 steps;                           // of the run so far
  bool is_valid;                       // its delay

  // Each read and each write has its array.
  __device__ Real* operand(u32 k) const {
    return trial.operand(hook.first_operand + k).template of<Real>(trial.index);
  }

  __device__ Reals variable(u32 k) const { return {operand(k)[position]}; }
  __device__ void update(u32 k, Reals value) const { operand(k)[position] = value[0]; }
  __device__ Reals target(u32 k) const { return {operand(k)[target_at]}; }
  __device__ Reals now() const { return {reinterpreted<Real>(u64(steps))}; }
  __device__ Reals scalar(u32 k) const { return {trial.scalars[hook.first_scalar + k]}; }

  __device__ Reals source(u32 k) const {
    const Real value = operand(k)[source_at];
    return {is_valid ? value : spoiled<Real>()};
  }

  __device__ Reals row(u32 k) const {
    const Real* rows = rule.rows.of<Real>(trial.index);
    return {__ldg(rows + (u64(hook.first_row + k) * rule.entries + position))};
  }
};
