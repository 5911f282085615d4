//! The structure of a CSR matrix. Its sizes are checked; its contents are never trusted.

use std::ops::Range;

use crate::cuda::{apply, twin};
use crate::dtype::{DType, Element};
use crate::error::{Result, ensure};
use crate::simd::for_each_nonzero;
use crate::xla::{Device, DevicePointer, Host, Input, MAX_AXIS};

pub struct Structure<'a, Memory> {
    pub indices: Input<'a, Memory>,
    indptr: Input<'a, Memory>,
    pub vectors: usize,
    pub rows: usize,
    pub columns: usize,
    pub entries: usize,
}

impl<'a, Memory> Structure<'a, Memory> {
    /// `by_row` and `by_column` are the count and length of the op's vectors along each axis.
    pub fn new(
        indices: Input<'a, Memory>,
        indptr: Input<'a, Memory>,
        by_row: (usize, usize),
        by_column: (usize, usize),
    ) -> Result<Self> {
        let ((vectors, rows), (others, columns)) = (by_row, by_column);
        indices.expect_dtype(&[DType::I32])?;
        indptr.expect_dtype(&[DType::I32, DType::I64])?;
        ensure!(vectors == others, "the batch sizes must agree, got {vectors} and {others}");
        let largest = vectors.max(rows).max(columns);
        ensure!(largest <= MAX_AXIS, "an axis may be at most {MAX_AXIS} long, got {largest}");
        indptr.expect_len(rows + 1)?;
        Ok(Self { entries: indices.len(), indices, indptr, vectors, rows, columns })
    }

    pub fn has_no_work(&self) -> bool {
        [self.vectors, self.rows, self.columns, self.entries].contains(&0)
    }
}

#[apply(twin)]
pub struct DeviceCsr {
    indices: DevicePointer,
    indptr: DevicePointer,
    rows: u32,
    columns: u32,
    entries: usize,
    wide_indptr: bool,
}

impl DeviceCsr {
    pub const NONE: Self = Self {
        indices: DevicePointer::NULL,
        indptr: DevicePointer::NULL,
        rows: 0,
        columns: 0,
        entries: 0,
        wide_indptr: false,
    };
}

impl Structure<'_, Device> {
    pub fn on_device(&self) -> DeviceCsr {
        DeviceCsr {
            indices: self.indices.pointer(),
            indptr: self.indptr.pointer(),
            rows: self.rows as u32,
            columns: self.columns as u32,
            entries: self.entries,
            wide_indptr: self.indptr.dtype() == DType::I64,
        }
    }
}

impl<'a> Structure<'a, Host> {
    pub fn on_host(&self) -> Result<Csr<'a>> {
        let indptr = match self.indptr.dtype() {
            DType::I64 => Indptr::Wide(self.indptr.slice()?),
            _ => Indptr::Narrow(self.indptr.slice()?),
        };
        let (first, last) = (indptr.at(0), indptr.at(self.rows));
        ensure!(
            0 <= first && first <= last && last as usize <= self.entries,
            "indptr must not fall, and must stay from 0 to the {} entries. To change a matrix's \
             weights alone, use with_data",
            self.entries
        );
        Ok(Csr { indices: self.indices.slice()?, indptr, rows: self.rows, columns: self.columns })
    }
}

#[derive(Clone, Copy)]
enum Indptr<'a> {
    Narrow(&'a [i32]),
    Wide(&'a [i64]),
}

impl Indptr<'_> {
    #[inline]
    fn at(self, row: usize) -> i64 {
        match self {
            Self::Narrow(indptr) => indptr[row].into(),
            Self::Wide(indptr) => indptr[row],
        }
    }
}

#[derive(Clone, Copy)]
pub struct Csr<'a> {
    pub indices: &'a [i32],
    indptr: Indptr<'a>,
    pub rows: usize,
    pub columns: usize,
}

/// A stored column as an index. A negative one comes out beyond every vector.
#[inline]
pub fn column(stored: i32) -> usize {
    stored as u32 as usize
}

impl Csr<'_> {
    /// `indptr[row]`, kept within the entries.
    #[inline]
    pub fn offset(&self, row: usize) -> usize {
        (self.indptr.at(row).max(0) as usize).min(self.indices.len())
    }

    /// Takes the entries of `row` off the front of `remaining`. No entry is taken twice, so an
    /// `indptr` that falls cannot multiply the work.
    #[inline]
    pub fn take_row(&self, row: usize, remaining: &mut Range<usize>) -> Range<usize> {
        let start = self.offset(row).clamp(remaining.start, remaining.end);
        remaining.start = self.offset(row + 1).clamp(start, remaining.end);
        start..remaining.start
    }

    /// The first row that starts at or after `entry`, or `rows` if none does.
    pub fn first_row_from(&self, entry: usize) -> usize {
        match self.indptr {
            Indptr::Narrow(p) => p[..self.rows].partition_point(|&o| i64::from(o) < entry as i64),
            Indptr::Wide(p) => p[..self.rows].partition_point(|&o| o < entry as i64),
        }
    }

    /// The rows that have a part in `entries`.
    pub fn rows_holding(&self, entries: &Range<usize>) -> Range<usize> {
        let first = self.first_row_from(entries.start).saturating_sub(1);
        first..self.first_row_from(entries.end).max(first)
    }

    /// Calls `visit` with the spike of each active row, and that row's part of `entries`.
    #[inline]
    pub fn for_each_event<S: Element>(
        &self,
        spikes: &[S],
        mut entries: Range<usize>,
        mut visit: impl FnMut(S, Range<usize>),
    ) {
        let Range { start: first, end: last } = self.rows_holding(&entries);
        for_each_nonzero(&spikes[first..last], |i| {
            visit(spikes[first + i], self.take_row(first + i, &mut entries));
        });
    }
}
