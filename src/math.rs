//! Exponentials and logarithms with no call and no branch, so that loops of them vectorise.

pub trait Transcendental: Sized {
    /// `exp(x)` and `exp(x) - 1`.
    fn exponentials(self) -> [Self; 2];
    fn logarithm(self) -> Self;
    fn logarithm_of_one_plus(self) -> Self;
    fn hyperbolic_tangent(self) -> Self;
}

macro_rules! transcendental {
    ($real:ident, $bits:ty, $signed:ty, $range:expr, $ln_2:expr, $degrees:expr) => {
        const _: () = {
            const FRACTION: u32 = $real::MANTISSA_DIGITS - 1;
            const BIAS: $bits = $real::MAX_EXP as $bits - 1;
            /// Adding this leaves the nearest whole number in the low bits.
            const ROUNDER: $real = 1.5 / $real::EPSILON;
            /// The first has so few bits that its multiples are exact.
            const LN_2: [$real; 2] = $ln_2;
            /// 1 / n! down to n = 2.
            const EXP_TERMS: [$real; $degrees.0 - 1] = {
                let (mut terms, mut n, mut factorial) = ([0.0; $degrees.0 - 1], 2, 1.0);
                while n <= $degrees.0 {
                    factorial *= n as $real;
                    terms[$degrees.0 - n] = 1.0 / factorial;
                    n += 1;
                }
                terms
            };

            impl Transcendental for $real {
                #[inline(always)]
                fn exponentials(self) -> [Self; 2] {
                    let x = self.clamp($range.0, $range.1);
                    let shifted = x * std::$real::consts::LOG2_E + ROUNDER;
                    let power = shifted.to_bits().wrapping_sub(ROUNDER.to_bits());
                    let whole = shifted - ROUNDER;
                    let rest = x - whole * LN_2[0] - whole * LN_2[1];
                    let series = EXP_TERMS.iter().fold(0.0, |sum, term| (sum + term) * rest);
                    let growth = rest + rest * series;
                    // In two factors, since the whole power of two may not be a normal float.
                    let half = (power as $signed >> 1) as $bits;
                    let scale = |n: $bits| Self::from_bits(n.wrapping_add(BIAS) << FRACTION);
                    let (a, b) = (scale(half), scale(power.wrapping_sub(half)));
                    let exp = (growth + 1.0) * a * b;
                    let is_huge = x > (FRACTION - 3) as Self;
                    [exp, if is_huge { exp } else { growth * (a * b) + (a * b - 1.0) }]
                }

                #[inline(always)]
                fn logarithm(self) -> Self {
                    let is_subnormal = self < Self::MIN_POSITIVE;
                    let x = if is_subnormal { self / Self::EPSILON } else { self };
                    // The fraction lies within a factor of sqrt(2) of one.
                    let least = std::$real::consts::FRAC_1_SQRT_2.to_bits();
                    let power = (x.to_bits().wrapping_sub(least) as $signed >> FRACTION) as $bits;
                    let f = Self::from_bits(x.to_bits().wrapping_sub(power << FRACTION)) - 1.0;
                    let whole = Self::from_bits(power.wrapping_add(ROUNDER.to_bits())) - ROUNDER;
                    let whole = if is_subnormal { whole - FRACTION as Self } else { whole };
                    // log(1 + f) = 2 atanh(s), and 2 s = f - s f, which keeps the largest term
                    // exact.
                    let s = f / (2.0 + f);
                    let mut series = 0.0;
                    for k in (1..$degrees.1 + 1).rev() {
                        series = (series + 2.0 / (2 * k + 1) as Self) * (s * s);
                    }
                    let log = whole * LN_2[0] + (f - (s * (f - series) - whole * LN_2[1]));
                    let special = if self == 0.0 { Self::NEG_INFINITY } else { Self::NAN };
                    let log = if self > 0.0 { log } else { special };
                    if self == Self::INFINITY { self } else { log }
                }

                #[inline(always)]
                fn logarithm_of_one_plus(self) -> Self {
                    let sum = 1.0 + self;
                    let (log, lost) = (sum.logarithm(), (self - (sum - 1.0)) / sum);
                    if log.is_finite() & (self != 0.0) {
                        log + lost
                    } else if self == 0.0 {
                        self
                    } else {
                        log
                    }
                }

                #[inline(always)]
                fn hyperbolic_tangent(self) -> Self {
                    // Either sign of the exponent gives it, and each rounds less on one side.
                    let size = self.abs().clamp(0.0, 25.0);
                    let change = (size * if size < 0.3 { -2.0 } else { 2.0 }).exponentials()[1];
                    (change / (change + 2.0)).copysign(self)
                }
            }
        };
    };
}

transcendental!(f32, u32, i32, (-104.0, 89.0), [355.0 / 512.0, -2.121_944_4e-4], (7, 4));
transcendental!(
    f64,
    u64,
    i64,
    (-746.0, 710.0),
    [0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10],
    (13, 10)
);

#[cfg(test)]
mod tests {
    use num_traits::Float;

    use super::*;

    /// Against the standard library in f64, whose own rounding counts too.
    fn check<T: Float + Transcendental + std::fmt::Debug>(roundings: f64) {
        let wide = (-71_000..71_000).map(|i| f64::from(i) / 100.0);
        let near = (-30_000..30_000).map(|i| f64::from(i) / 10_007.0);
        let powers = (-1074..1024).flat_map(|n| [0.7, 1.0, -0.9].map(|x| x * 2f64.powi(n)));
        let special = [0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
        for x in wide.chain(near).chain(powers).chain(special) {
            let narrow = T::from(x).unwrap();
            let (x, [exp, expm1]) = (narrow.to_f64().unwrap(), narrow.exponentials());
            let logs = [(narrow.logarithm(), x.ln()), (narrow.logarithm_of_one_plus(), x.ln_1p())];
            let rest =
                [(exp, x.exp()), (expm1, x.exp_m1()), (narrow.hyperbolic_tangent(), x.tanh())];
            for (got, exact) in logs.into_iter().chain(rest) {
                let exact = T::from(exact).unwrap();
                let spacing = T::epsilon() * exact.abs().max(T::min_positive_value());
                let is_close = (got - exact).abs() <= spacing * T::from(roundings).unwrap();
                let is_same = got == exact || (got.is_nan() && exact.is_nan());
                assert!(
                    is_same || (is_close && exact.is_finite()),
                    "at {x}: {got:?} for {exact:?}"
                );
            }
        }
    }

    #[test]
    fn all_are_within_two_roundings() {
        check::<f32>(2.0);
        check::<f64>(2.0);
    }
}
