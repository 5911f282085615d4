//! The error that handlers return, which XLA raises in Python.

use std::fmt;

/// Whose problem it is. The values are XLA's status codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    InvalidArgument = 3,
    FailedPrecondition = 9,
    Internal = 13,
}

#[derive(Debug)]
pub struct Error {
    pub(crate) code: Code,
    message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// The call does not fit the op's signature.
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self { code: Code::InvalidArgument, message: message.into() }
    }

    /// The machine lacks something; the message says how to supply it.
    pub(crate) fn setup(message: impl Into<String>) -> Self {
        Self { code: Code::FailedPrecondition, message: message.into() }
    }

    pub(crate) fn within(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// A fault in this library.
    pub(crate) fn bug(message: impl fmt::Display) -> Self {
        let message = format!(
            "{message}. This is a bug in jax-ops: please report it with the output of \
             `python -m jax_ops`"
        );
        Self { code: Code::Internal, message }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Returns an invalid-argument error with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
