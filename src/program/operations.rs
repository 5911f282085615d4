//! Every operation of the IR, with its code for CUDA and for the CPU.
//!
//! Names are those of JAX's primitives, and results are XLA's. `jax_ops/_program` reads this table,
//! and decomposes whatever a back end or a type does not have here.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, pod_read_unaligned};
use half::{bf16, f16};

use super::block::STRIDE;
use crate::dtype::{DType, Element};
use crate::math::Transcendental;
use crate::simd::vectorized_widely;

/// From some whole strides of each operand to as many of the result.
type Loop = fn([&[u8]; 3], &mut [u8]);

pub struct Operation {
    pub name: &'static str,
    pub operands: &'static [DType],
    pub result: DType,
    /// An expression in `a`, `b`, `c` and the result's type `R`, with `kernels/program/values.cuh`.
    pub cuda: &'static str,
    pub cpu: Option<Loop>,
}

impl Operation {
    pub fn find(name: &str, operands: &[DType], result: DType) -> Option<&'static Self> {
        OPERATIONS.iter().find(|x| (x.result, x.operands, x.name) == (result, operands, name))
    }
}

/// A bool on the CPU, where it is as wide as the values beside it and has all bits set or none.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct Mask<T>(T);

impl<T: Element + Pod> Mask<T> {
    #[inline(always)]
    fn of(is_set: bool) -> Self {
        pod_read_unaligned(&u64::from(is_set).wrapping_neg().to_ne_bytes()[..size_of::<T>()])
    }
}

trait Typed {
    const TYPE: DType;
}

impl<T: Element> Typed for T {
    const TYPE: DType = T::DTYPE;
}

impl<T> Typed for Mask<T> {
    const TYPE: DType = DType::Bool;
}

/// A row without its last part is one that the CPU lacks.
macro_rules! operations {
    ($(for $alias:ident in $types:tt $rows:tt)+) => {
        [$(operations!(@types $alias $types $rows)),+].into_iter().flatten().collect()
    };
    (@types $alias:ident [$($type:ty),+] $rows:tt) => {
        [$({ type $alias = $type; operations!(@rows $rows) }),+].into_iter().flatten().collect::<Vec<_>>()
    };
    (@rows { $(for $alias:ident in $types:tt $rows:tt)+ }) => {
        [$(operations!(@types $alias $types $rows)),+].into_iter().flatten().collect::<Vec<_>>()
    };
    (@rows { $($name:ident $operands:tt -> $result:ty = $cuda:literal $(, $cpu:expr)?;)+ }) => {
        [$(operations!(@row $name $operands $result, $cuda $(, $cpu)?)),+]
    };
    (@row $name:ident ($($x:ident: $type:ty),+) $result:ty, $cuda:literal) => {
        Operation {
            name: stringify!($name),
            operands: &[$(<$type>::TYPE),+],
            result: <$result>::TYPE,
            cuda: $cuda,
            cpu: None,
        }
    };
    (@row $name:ident ($($x:ident: $type:ty),+) $result:ty, $cuda:literal, $cpu:expr) => {
        Operation {
            cpu: Some(|[$($x,)+ ..], out| {
                $(let $x = cast_slice::<_, $type>($x).as_chunks::<STRIDE>().0;)+
                let out = cast_slice_mut::<_, $result>(out).as_chunks_mut::<STRIDE>().0;
                vectorized_widely(#[inline(always)] || for (k, out) in out.iter_mut().enumerate() {
                    $(let $x = $x[k];)+
                    for i in 0..STRIDE {
                        $(let $x = $x[i];)+
                        out[i] = $cpu;
                    }
                });
            }),
            ..operations!(@row $name ($($x: $type),+) $result, $cuda)
        }
    };
}

pub static OPERATIONS: LazyLock<Vec<Operation>> = LazyLock::new(|| {
    operations! {
        for T in [f32, f64] {
            add(a: T, b: T) -> T = "a + b", a + b;
            sub(a: T, b: T) -> T = "a - b", a - b;
            mul(a: T, b: T) -> T = "rounded_product(a, b)", a * b;
            div(a: T, b: T) -> T = "a / b", a / b;
            rem(a: T, b: T) -> T = "fmod(a, b)", a % b;
            pow(a: T, b: T) -> T = "pow(a, b)", a.powf(b);
            min(a: T, b: T) -> T = "a < b || isnan(a) ? a : b", if (a < b) | a.is_nan() { a } else { b };
            max(a: T, b: T) -> T = "a > b || isnan(a) ? a : b", if (a > b) | a.is_nan() { a } else { b };
            neg(a: T) -> T = "-a";
            abs(a: T) -> T = "fabs(a)";
            floor(a: T) -> T = "floor(a)", a.floor();
            ceil(a: T) -> T = "ceil(a)", a.ceil();
            round_to_even(a: T) -> T = "rint(a)", a.round_ties_even();
            round_away(a: T) -> T = "round(a)", a.round();
            sqrt(a: T) -> T = "sqrt(a)", a.sqrt();
            cbrt(a: T) -> T = "cbrt(a)", a.cbrt();
            exp(a: T) -> T = "exp(a)", a.exponentials()[0];
            expm1(a: T) -> T = "expm1(a)", a.exponentials()[1];
            exp2(a: T) -> T = "exp2(a)", a.exp2();
            log(a: T) -> T = "log(a)", a.logarithm();
            log1p(a: T) -> T = "log1p(a)", a.logarithm_of_one_plus();
            sin(a: T) -> T = "sin(a)", a.sin();
            cos(a: T) -> T = "cos(a)", a.cos();
            tan(a: T) -> T = "tan(a)", a.tan();
            asin(a: T) -> T = "asin(a)", a.asin();
            acos(a: T) -> T = "acos(a)", a.acos();
            atan(a: T) -> T = "atan(a)", a.atan();
            atan2(a: T, b: T) -> T = "atan2(a, b)", a.atan2(b);
            tanh(a: T) -> T = "tanh(a)", a.hyperbolic_tangent();
            sinh(a: T) -> T = "sinh(a)";
            cosh(a: T) -> T = "cosh(a)";
            asinh(a: T) -> T = "asinh(a)";
            acosh(a: T) -> T = "acosh(a)";
            atanh(a: T) -> T = "atanh(a)";
            erf(a: T) -> T = "erf(a)", libm::Libm::<T>::erf(a);
            erfc(a: T) -> T = "erfc(a)", libm::Libm::<T>::erfc(a);
        }
        for T in [i32, i64, u32, u64] {
            add(a: T, b: T) -> T = "u64(a) + b", a.wrapping_add(b);
            sub(a: T, b: T) -> T = "u64(a) - b", a.wrapping_sub(b);
            mul(a: T, b: T) -> T = "u64(a) * b", a.wrapping_mul(b);
            div(a: T, b: T) -> T = "quotient(a, b)", if b == 0 { !0 } else { a.wrapping_div(b) };
            rem(a: T, b: T) -> T = "a - u64(quotient(a, b)) * b", if b == 0 { a } else { a.wrapping_rem(b) };
            and(a: T, b: T) -> T = "a & b", a & b;
            or(a: T, b: T) -> T = "a | b", a | b;
            xor(a: T, b: T) -> T = "a ^ b", a ^ b;
        }
        for T in [u32, u64] {
            shift_left(a: T, b: T) -> T = "b < 8 * sizeof(a) ? a << b : 0", if b < T::BITS as T { a << b } else { 0 };
            shift_right_logical(a: T, b: T) -> T = "b < 8 * sizeof(a) ? a >> b : 0", if b < T::BITS as T { a >> b } else { 0 };
            population_count(a: T) -> T = "__popcll(a)", a.count_ones() as T;
        }
        for T in [i32, i64] {
            shift_right_arithmetic(a: T, b: T) -> T = "a >> min(u64(b), u64(8 * sizeof(a) - 1))", a >> (b as u64).min(u64::from(T::BITS - 1));
        }
        for T in [f32, f64, i32, i64, u32, u64] {
            lt(a: T, b: T) -> Mask<T> = "a < b", Mask::of(a < b);
            le(a: T, b: T) -> Mask<T> = "a <= b", Mask::of(a <= b);
            eq(a: T, b: T) -> Mask<T> = "a == b", Mask::of(a == b);
            ne(a: T, b: T) -> Mask<T> = "a != b", Mask::of(a != b);
            select(a: Mask<T>, b: T, c: T) -> T = "a ? b : c", if a.0 != T::default() { b } else { c };
        }
        // The CPU takes these as operations on masks.
        for T in [Mask<i32>] {
            and(a: T, b: T) -> T = "a & b", Mask(a.0 & b.0);
            or(a: T, b: T) -> T = "a | b", Mask(a.0 | b.0);
            xor(a: T, b: T) -> T = "a ^ b", Mask(a.0 ^ b.0);
        }
        for T in [f32, f64, i32, i64, u32, u64] {
            for R in [f32, f64, i32, i64, u32, u64] {
                convert(a: T) -> R = "converted<R>(a)", a as R;
            }
        }
        // Narrower types are only stored.
        for T in [f16, bf16] {
            convert(a: T) -> f32 = "as<R>(a)", a.to_f32();
            convert(a: f32) -> T = "nearest<R>(a)", T::from_f32(a);
        }
        for T in [i8, i16, u8, u16] {
            convert(a: T) -> i32 = "a", a.into();
            convert(a: i32) -> T = "a", a as T;
        }
    }
});
