//! Tables of the functions in a library that is opened at run time.

/// Declares `Functions`, with a field for each, and `Functions::find`.
macro_rules! functions {
    (returning $status:ty; $($name:ident($($argument:ty),*);)+) => {
        #[expect(non_snake_case, reason = "these are the library's names")]
        pub struct Functions { $(pub $name: unsafe extern "C" fn($($argument),*) -> $status),+ }

        impl Functions {
            fn find(library: &libloading::Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of NVIDIA's headers, the same in CUDA 12 and 13.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?),+ }) }
            }
        }
    };
}
pub(super) use functions;
