// The values of a thread's four neurons, and the operations of src/ops/sim/program.rs on them.
#pragma once
#include "sim/tables.cuh"

#define EACH_NEURON _Pragma("unroll") for (u32 i = 0; i < kQuad; ++i)

template <class Real>
struct alignas(16) Quad {
  Real values[kQuad];

  __device__ Real& operator[](u32 i) { return values[i]; }
  __device__ Real operator[](u32 i) const { return values[i]; }

  __device__ static Quad& at(Real* address) { return *reinterpret_cast<Quad*>(address); }
};

namespace op {

#define OPERATION(name, expression, ...)           \
  template <class Real>                            \
  __device__ inline Quad<Real> name(__VA_ARGS__) { \
    Quad<Real> result;                             \
    EACH_NEURON result[i] = expression;            \
    return result;                                 \
  }
#define UNARY(name, function) OPERATION(name, function(a[i]), Quad<Real> a)
#define BINARY(name, expression) OPERATION(name, expression, Quad<Real> a, Quad<Real> b)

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
OPERATION(Select, flag[i] != 0 ? a[i] : b[i], Quad<Real> flag, Quad<Real> a, Quad<Real> b)

}  // namespace op
