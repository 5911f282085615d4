//! Cuts a matrix into rectangles that threads can write at the same time.

use std::{marker::PhantomData, ops::Range, slice};

pub struct Tile<'a, T> {
    rows: Range<usize>,
    columns: Range<usize>,
    matrix: *mut T,
    width: usize,
    lifetime: PhantomData<&'a mut [T]>,
}

// SAFETY: a tile stands for a mutable borrow of elements that no other tile has.
unsafe impl<T: Send> Send for Tile<'_, T> {}

impl<T> Tile<'_, T> {
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// The tile's part of a row of the matrix.
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row), "the row is outside the tile");
        let start = row * self.width + self.columns.start;
        // SAFETY: `tiles` keeps both ranges within the matrix, and apart from other tiles'.
        unsafe { slice::from_raw_parts_mut(self.matrix.add(start), self.columns.len()) }
    }
}

/// The tiles of `matrix`, which is rows of `width`, one band of rows after another.
pub fn tiles<T: Send>(
    matrix: &mut [T],
    width: usize,
    [tile_rows, tile_columns]: [usize; 2],
) -> impl ExactSizeIterator<Item = Tile<'_, T>> + Send {
    let (rows, across) = (matrix.len() / width, width.div_ceil(tile_columns));
    let address = matrix.as_mut_ptr().expose_provenance();
    (0..rows.div_ceil(tile_rows) * across).map(move |i| {
        let (row, column) = (i / across * tile_rows, i % across * tile_columns);
        Tile {
            rows: row..rows.min(row + tile_rows),
            columns: column..width.min(column + tile_columns),
            matrix: std::ptr::with_exposed_provenance_mut(address),
            width,
            lifetime: PhantomData,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_cover_each_element_once() {
        let mut matrix = [0; 35];
        for mut tile in tiles(&mut matrix, 7, [2, 3]) {
            for row in tile.rows() {
                for (column, value) in tile.columns().zip(tile.row(row)) {
                    *value += 1 + row * 7 + column;
                }
            }
        }
        assert_eq!(matrix, std::array::from_fn(|i| i + 1));
    }
}
