//! A block of the weights of many outputs, transposed so that each has its own place in a vector.

use super::BLOCK;

pub const PANEL_OUTPUTS: usize = 48;

#[repr(align(64))]
pub struct Panel {
    /// Four neighbouring weights of each output, lifted by 128.
    pub(super) fours: [[u32; PANEL_OUTPUTS]; BLOCK / 4],
    pub(super) scales: [f32; PANEL_OUTPUTS],
}

impl Panel {
    pub const EMPTY: Self =
        Self { fours: [[0; PANEL_OUTPUTS]; BLOCK / 4], scales: [0.0; PANEL_OUTPUTS] };

    #[inline(always)]
    pub fn set(&mut self, output: usize, weights: &[i8; BLOCK], scale: f32) {
        for (fours, four) in self.fours.iter_mut().zip(weights.as_chunks::<4>().0) {
            fours[output] = u32::from_le_bytes(four.map(|weight| weight as u8)) ^ 0x8080_8080;
        }
        self.scales[output] = scale;
    }

    /// The weight of every output at one place in the block.
    #[inline(always)]
    pub(super) fn column(&self, place: usize) -> impl Iterator<Item = i32> {
        self.fours[place / 4].iter().map(move |four| (four >> (place % 4 * 8) & 0xff) as i32 - 128)
    }

    /// Adds the product of one count.
    #[inline(always)]
    pub fn add_one(&self, place: usize, count: i16, totals: &mut [f32; PANEL_OUTPUTS]) {
        for ((total, weight), scale) in totals.iter_mut().zip(self.column(place)).zip(&self.scales)
        {
            *total += (weight * i32::from(count)) as f32 * scale;
        }
    }
}
