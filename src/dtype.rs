//! Element types, under their XLA, Rust and CUDA names.

use half::{bf16, f16};
use serde::Deserialize;

/// A Rust type that buffers can be viewed as. Every bit pattern of it is a valid value.
pub trait Element: Copy + Default + PartialEq + Send + Sync + sealed::Sealed + 'static {
    const DTYPE: DType;
    /// The float that such values are computed in.
    type Real: Element;
}

pub type RealOf<T> = <T as Element>::Real;

mod sealed {
    pub trait Sealed {}
}

/// XLA's bool. Unlike Rust's, it may hold any byte.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub struct Bool(pub u8);

macro_rules! dtypes {
    ($($name:ident = $xla:literal, $rust:ty, $real:ty, $cuda:literal;)+) => {
        #[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash)]
        #[serde(rename_all = "lowercase")]
        pub enum DType { $($name),+ }

        impl DType {
            pub fn from_xla(code: i32) -> Option<Self> {
                match code { $($xla => Some(Self::$name),)+ _ => None }
            }

            pub fn size(self) -> usize {
                match self { $(Self::$name => size_of::<$rust>()),+ }
            }

            /// The float that such values are computed in.
            pub fn real(self) -> Self {
                match self { $(Self::$name => <$real>::DTYPE),+ }
            }

            /// The name that `kernels/types.cuh` gives it.
            pub fn cuda_name(self) -> &'static str {
                match self { $(Self::$name => $cuda),+ }
            }
        }

        $(
            impl sealed::Sealed for $rust {}
            impl Element for $rust {
                const DTYPE: DType = DType::$name;
                type Real = $real;
            }
        )+
    };
}

dtypes! {
    Bool = 1, Bool, f32, "Bool";
    I8 = 2, i8, f32, "i8";
    I16 = 3, i16, f32, "i16";
    I32 = 4, i32, f32, "i32";
    I64 = 5, i64, f32, "i64";
    U8 = 6, u8, f32, "u8";
    U16 = 7, u16, f32, "u16";
    U32 = 8, u32, f32, "u32";
    U64 = 9, u64, f32, "u64";
    F16 = 10, f16, f32, "f16";
    F32 = 11, f32, f32, "f32";
    F64 = 12, f64, f64, "f64";
    BF16 = 16, bf16, f32, "bf16";
}

impl DType {
    pub const REALS: [Self; 2] = [Self::F32, Self::F64];
    pub const FLOATS: [Self; 4] = [Self::F16, Self::BF16, Self::F32, Self::F64];
    pub const UNSIGNED: [Self; 4] = [Self::U8, Self::U16, Self::U32, Self::U64];

    /// Of the same size, for a kernel that looks only at bits.
    pub fn unsigned(self) -> Self {
        Self::UNSIGNED[self.size().ilog2() as usize]
    }
}

/// `with_type!(dtype, T in [f32, f64] => run::<T>())` compiles the expression, a `Result`, for each
/// of the types, and runs the one for `dtype`.
macro_rules! with_type {
    ($dtype:expr, $name:ident in [$($rust:ty),+] => $run:expr) => {
        match $dtype {
            $(dtype if dtype == <$rust as $crate::dtype::Element>::DTYPE => {
                type $name = $rust;
                $run
            })+
            dtype => Err($crate::Error::invalid(format!("no CPU kernel takes {dtype:?} here"))),
        }
    };
}
pub(crate) use with_type;
