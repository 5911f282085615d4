//! Operands and results. Host buffers give slices, and device buffers only addresses.

use std::{marker::PhantomData, ops::Deref, slice};

use super::shim::RawBuffer;
use crate::dtype::{DType, Element};
use crate::error::{Error, Result, ensure};

/// The longest axis that kernels can count along in 32 bits.
pub const MAX_AXIS: usize = i32::MAX as usize;

#[derive(Clone, Copy)]
pub enum Host {}
#[derive(Clone, Copy)]
pub enum Device {}

/// An address in GPU memory, laid out as a kernel's pointer.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct DevicePointer(u64);

impl DevicePointer {
    pub const NULL: Self = Self(0);

    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }

    pub fn address(self) -> usize {
        self.0 as usize
    }
}

/// A dense row-major array that XLA lends for one call.
#[derive(Clone, Copy)]
pub struct Buffer<'a, Memory> {
    name: &'static str,
    dtype: DType,
    dims: &'a [i64],
    address: usize,
    memory: PhantomData<Memory>,
}

/// A buffer that nothing writes during the call.
#[derive(Clone, Copy)]
pub struct Input<'a, Memory>(pub(super) Buffer<'a, Memory>);

/// A buffer that overlaps no other. Unless it is updated in place, its contents are arbitrary.
pub struct Output<'a, Memory>(pub(super) Buffer<'a, Memory>);

impl<'a, Memory> Buffer<'a, Memory> {
    pub(super) fn empty(name: &'static str) -> Self {
        Self { name, dtype: DType::I32, dims: &[0], address: 0, memory: PhantomData }
    }

    /// # Safety
    /// `raw` must come from a call frame that lives for `'a`, with its buffers in `Memory`.
    pub(super) unsafe fn new(name: &'static str, raw: RawBuffer) -> Result<Self> {
        let dtype = DType::from_xla(raw.dtype).ok_or_else(|| {
            Error::invalid(format!("{name} has the unsupported XLA type {}", raw.dtype))
        })?;
        let dims = match raw.rank {
            0 => &[],
            // SAFETY: the frame holds `rank` dimensions for as long as it lives.
            rank => unsafe { slice::from_raw_parts(raw.dims, rank) },
        };
        Ok(Self { name, dtype, dims, address: raw.address, memory: PhantomData })
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn len(&self) -> usize {
        self.dims.iter().map(|&dim| dim as usize).product()
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// The buffer as a stack of vectors along its last axis: how many, and how long.
    pub fn vectors(&self) -> Result<(usize, usize)> {
        let Some((&width, leading)) = self.dims.split_last() else {
            return Err(Error::invalid(format!("{} must have an axis, got a scalar", self.name)));
        };
        Ok((leading.iter().map(|&dim| dim as usize).product(), width as usize))
    }

    pub fn expect_dtype(&self, allowed: &[DType]) -> Result<()> {
        let (name, got) = (self.name, self.dtype);
        ensure!(allowed.contains(&got), "{name} must have a type in {allowed:?}, got {got:?}");
        Ok(())
    }

    pub fn expect_len(&self, expected: usize) -> Result<()> {
        let (name, got) = (self.name, self.len());
        ensure!(got == expected, "{name} must have {expected} values, got {got}");
        Ok(())
    }

    pub fn expect(&self, dtype: DType, len: usize) -> Result<()> {
        self.expect_dtype(&[dtype])?;
        self.expect_len(len)
    }

    /// For a buffer that may be left out, or that may hold one value for all.
    pub fn expect_either_len(&self, few: usize, all: usize) -> Result<()> {
        let (name, got) = (self.name, self.len());
        ensure!([few, all].contains(&got), "{name} must have {few} or {all} values, got {got}");
        Ok(())
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    pub(super) fn is_same_array(&self, other: &Self) -> bool {
        (self.dtype, self.dims) == (other.dtype, other.dims)
            && (self.address == other.address || self.len() == 0)
    }

    #[inline(always)]
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let end = |buffer: &Self| buffer.address + buffer.bytes();
        self.address.min(other.address) > 0
            && self.address.max(other.address) < end(self).min(end(other))
    }
}

impl Buffer<'_, Host> {
    /// An aligned pointer to the elements that is never null, as an empty buffer's may be.
    fn elements<T: Element>(&self) -> Result<*mut T> {
        self.expect_dtype(&[T::DTYPE])?;
        self.start()
    }

    fn start<T>(&self) -> Result<*mut T> {
        let pointer = match self.len() {
            0 => std::ptr::dangling_mut(),
            _ => self.address as *mut T,
        };
        ensure!(!pointer.is_null() && pointer.is_aligned(), "{} is misaligned", self.name);
        Ok(pointer)
    }
}

impl Buffer<'_, Device> {
    /// Null for an empty buffer, which is how a kernel knows that an optional one is left out.
    pub fn pointer(&self) -> DevicePointer {
        if self.len() == 0 { DevicePointer::NULL } else { DevicePointer(self.address as u64) }
    }

    /// Whether it can be read 16 bytes at a time.
    pub fn is_aligned(&self) -> bool {
        self.pointer().address().is_multiple_of(16)
    }
}

impl<'a> Input<'a, Host> {
    pub fn slice<T: Element>(&self) -> Result<&'a [T]> {
        // SAFETY: XLA lends `len` elements of this type for `'a`, any bits are a valid `Element`,
        // and `Call::buffers` has checked that no output overlaps them.
        Ok(unsafe { slice::from_raw_parts(self.elements()?, self.len()) })
    }

    /// Its bytes, whatever its type.
    pub fn raw(&self) -> Result<&'a [u8]> {
        // SAFETY: the same.
        Ok(unsafe { slice::from_raw_parts(self.start()?, self.bytes()) })
    }
}

impl<'a> Output<'a, Host> {
    pub fn into_slice<T: Element>(self) -> Result<&'a mut [T]> {
        // SAFETY: as for inputs; and the slice is unique, since each `Output` is made once,
        // overlaps no other buffer, and is consumed here.
        Ok(unsafe { slice::from_raw_parts_mut(self.elements()?, self.len()) })
    }

    pub fn into_raw(self) -> Result<&'a mut [u8]> {
        // SAFETY: the same.
        Ok(unsafe { slice::from_raw_parts_mut(self.start()?, self.bytes()) })
    }
}

impl<'a, Memory> Deref for Input<'a, Memory> {
    type Target = Buffer<'a, Memory>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<'a, Memory> Deref for Output<'a, Memory> {
    type Target = Buffer<'a, Memory>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
