//! Element types, under their XLA, Rust and CUDA names.

use half::{bf16, f16};

/// A Rust type that buffers can be viewed as. Every bit pattern of it is a valid value.
pub trait Element: Copy + Default + PartialEq + Send + Sync + sealed::Sealed + 'static {
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

/// XLA's bool. Unlike Rust's, it may hold any byte.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(transparent)]
pub struct Bool(pub u8);

macro_rules! dtypes {
    ($($name:ident = $xla:literal, $rust:ty, $cuda:literal;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum DType { $($name),+ }

        impl DType {
            pub fn from_xla(code: i32) -> Option<Self> {
                match code { $($xla => Some(Self::$name),)+ _ => None }
            }

            pub fn size(self) -> usize {
                match self { $(Self::$name => size_of::<$rust>()),+ }
            }

            /// The name that `kernels/types.cuh` gives it.
            pub fn cuda_name(self) -> &'static str {
                match self { $(Self::$name => $cuda),+ }
            }
        }

        $(
            impl sealed::Sealed for $rust {}
            impl Element for $rust { const DTYPE: DType = DType::$name; }
        )+
    };
}

dtypes! {
    Bool = 1, Bool, "Bool";
    I8 = 2, i8, "i8";
    I16 = 3, i16, "i16";
    I32 = 4, i32, "i32";
    I64 = 5, i64, "i64";
    U8 = 6, u8, "u8";
    U16 = 7, u16, "u16";
    U32 = 8, u32, "u32";
    U64 = 9, u64, "u64";
    F16 = 10, f16, "f16";
    F32 = 11, f32, "f32";
    F64 = 12, f64, "f64";
    BF16 = 16, bf16, "bf16";
}
