//! Blocks of counts, rewritten in place for products of bytes.
//!
//! AVX2 multiplies bytes at twice the rate of shorts, but one side must be unsigned, pairs of products
//! saturate, and sums have 16 bits. So weights are lifted by 128, and the sum of each lane
//! starts at minus what that adds. It may wrap on the way to a true sum that fits. The few counts that
//! would break those bounds are set aside.
//!
//! A compressed block holds the bytes, the starts, the number set aside, and their places and values.

pub const BLOCK: usize = 128;

pub(super) const STARTS: usize = BLOCK / 2;
const ASIDE: usize = STARTS + 16;
/// Beyond this, it is quicker to multiply the block as shorts.
pub const MOST_ASIDE: usize = 4;

/// Which pairs of neighbouring counts share a lane.
#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// For `Lanes::multiply_compressed`: every 16th.
    Row,
    /// For `Lanes::add_panel`: every second, within a quarter of the block.
    Panel,
}

/// Leaves the counts as they were if too many are large.
#[inline(always)]
pub fn compress(counts: &mut [i16; BLOCK], layout: Layout) -> bool {
    let (mut kept, mut aside) = (*counts, [[0; 2]; MOST_ASIDE]);
    for taken in 0..=MOST_ASIDE {
        if let Some(starts) = starts_if_small(&kept, layout) {
            for (short, pair) in counts.iter_mut().zip(kept.as_chunks::<2>().0) {
                *short = i16::from_ne_bytes([pair[0] as u8, pair[1] as u8]);
            }
            counts[STARTS..ASIDE].copy_from_slice(&starts);
            counts[ASIDE] = taken as i16;
            counts[ASIDE + 1..][..2 * MOST_ASIDE].copy_from_slice(aside.as_flattened());
            return true;
        }
        let place = (0..BLOCK).max_by_key(|&i| kept[i].unsigned_abs()).unwrap_or(0);
        if let Some(entry) = aside.get_mut(taken) {
            *entry = [place as i16, std::mem::take(&mut kept[place])];
        }
    }
    false
}

/// The places and values of the counts that a compressed block's product leaves out.
pub fn set_aside(compressed: &[i16; BLOCK]) -> impl Iterator<Item = (usize, i16)> {
    let entries = &compressed[ASIDE + 1..].as_chunks().0[..compressed[ASIDE] as usize];
    entries.iter().map(|&[place, value]| (place as usize, value))
}

#[inline(always)]
fn starts_if_small(counts: &[i16; BLOCK], layout: Layout) -> Option<[i16; 16]> {
    let (mut sizes, mut sums, mut largest) = ([0; 16], [0; 16], 0);
    for (quarter, pairs) in counts.as_chunks::<2>().0.as_chunks::<16>().0.iter().enumerate() {
        for (i, pair) in pairs.iter().enumerate() {
            let (a, b) = (i32::from(pair[0]), i32::from(pair[1]));
            let lane = if layout == Layout::Row { i } else { 2 * quarter + i % 2 };
            largest = largest.max(a.abs() + b.abs());
            sizes[lane] += a.abs() + b.abs();
            sums[lane] += a + b;
        }
    }
    (largest < 128 && sizes.iter().all(|&size| size < 256))
        .then(|| sums.map(|sum| (-128 * sum) as i16))
}
