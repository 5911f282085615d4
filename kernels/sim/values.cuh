// The values of a thread's neurons, and the operations of src/ops/sim/program.rs on them.
#pragma once
#include "pack.cuh"
#include "sim/tables.cuh"

#define EACH_NEURON _Pragma("unroll") for (u32 i = 0; i < Width; ++i)

namespace op {

#define VALUES Vector<Real, Width>
#define OPERATION(name, expression, ...)       \
  template <class Real, int Width>             \
  __device__ inline VALUES name(__VA_ARGS__) { \
    VALUES result;                             \
    EACH_NEURON result[i] = expression;        \
    return result;                             \
  }
#define UNARY(name, function) OPERATION(name, function(a[i]), VALUES a)
#define BINARY(name, expression) OPERATION(name, expression, VALUES a, VALUES b)

UNARY(Abs, fabs)
UNARY(Cos, cos)
UNARY(Exp, exp)
UNARY(Expm1, expm1)
UNARY(Floor, floor)
UNARY(Log, log)
UNARY(Log1p, log1p)
UNARY(Sin, sin)
UNARY(Sqrt, sqrt)
UNARY(Tanh, tanh)
BINARY(Add, a[i] + b[i])
BINARY(Sub, a[i] - b[i])
BINARY(Mul, rounded_product(a[i], b[i]))
BINARY(Div, a[i] / b[i])
BINARY(Pow, pow(a[i], b[i]))
BINARY(Min, a[i] < b[i] || isnan(a[i]) ? a[i] : b[i])
BINARY(Max, a[i] > b[i] || isnan(a[i]) ? a[i] : b[i])
BINARY(Lt, Real(a[i] < b[i]))
BINARY(Le, Real(a[i] <= b[i]))
BINARY(Eq, Real(a[i] == b[i]))
OPERATION(Select, flag[i] != 0 ? a[i] : b[i], VALUES flag, VALUES a, VALUES b)

}  // namespace op
