//! Structs that the host fills and a kernel reads. Compiling a kernel checks them against its own.

use crate::xla::DevicePointer;

pub struct Layout {
    pub size: usize,
    /// With their names and offsets.
    pub fields: &'static [(&'static str, usize, &'static Layout)],
}

/// A type whose CUDA twin has the same size, and fields of the same names in the same places.
pub trait Twin: Copy {
    const LAYOUT: &'static Layout = &Layout { size: size_of::<Self>(), fields: &[] };
}

impl Twin for bool {}
impl Twin for f32 {}
impl Twin for i32 {}
impl Twin for i64 {}
impl Twin for u32 {}
impl Twin for u64 {}
impl Twin for usize {}
impl Twin for DevicePointer {}

impl<T: Twin, const N: usize> Twin for [T; N] {
    const LAYOUT: &'static Layout =
        &Layout { size: size_of::<Self>(), fields: &[("0", 0, T::LAYOUT)] };
}

/// `#[apply(twin)]` on a struct.
macro_rules! twin {
    (
        $(#[$about:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$of_field:meta])* $seen:vis $field:ident: $type:ty),+ $(,)?
        }
    ) => {
        #[derive(Clone, Copy)]
        #[repr(C)]
        $(#[$about])*
        $visibility struct $name { $($(#[$of_field])* $seen $field: $type),+ }

        impl $crate::cuda::Twin for $name {
            const LAYOUT: &'static $crate::cuda::Layout = &$crate::cuda::Layout {
                size: size_of::<Self>(),
                fields: &[$((
                    stringify!($field),
                    std::mem::offset_of!(Self, $field),
                    <$type as $crate::cuda::Twin>::LAYOUT,
                )),+],
            };
        }
    };
}
pub(crate) use twin;

impl Layout {
    /// C++ that compiles only if this is the layout of the type `twin`.
    pub fn assertions(&self, twin: &str) -> String {
        self.assertions_at(twin, "", 0)
    }

    fn assertions_at(&self, twin: &str, path: &str, start: usize) -> String {
        let (field, size) = (format!("(*({twin}*)0){path}"), self.size);
        let own = format!(
            "static_assert(sizeof({field}) == {size} && __INTADDR__(&{field}) == {start}, \
             \"Rust has {size} bytes at {start} for {twin}{path}\");\n"
        );
        self.fields.iter().fold(own, |text, &(name, offset, layout)| {
            let path = if name == "0" { format!("{path}[0]") } else { format!("{path}.{name}") };
            text + &layout.assertions_at(twin, &path, start + offset)
        })
    }
}
