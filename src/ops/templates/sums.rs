//! Running moments on the CPU.

use std::iter;

use num_traits::AsPrimitive;

use crate::real::Real;

/// Of neighbouring features. The mean is that of the values less the pivot.
pub struct Sums<'a, R> {
    pub pivot: &'a mut [R],
    pub mean: &'a mut [R],
    pub m2: &'a mut [R],
}

impl<'a, R: Real> Sums<'a, R> {
    pub fn stripes(arrays: [&'a mut [R]; 3], size: usize) -> impl ExactSizeIterator<Item = Self> {
        let [pivots, means, m2s] = arrays.map(|array| array.chunks_mut(size));
        pivots.zip(means).zip(m2s).map(|((pivot, mean), m2)| Self { pivot, mean, m2 })
    }

    /// The first features, up to `most`.
    pub fn split_off(&mut self, most: usize) -> Self {
        let count = most.min(self.mean.len());
        let [pivot, mean, m2] = [&mut self.pivot, &mut self.mean, &mut self.m2]
            .map(|array| array.split_off_mut(..count).expect("they have one length"));
        Self { pivot, mean, m2 }
    }

    pub fn borrowed(&mut self) -> Sums<'_, R> {
        Sums { pivot: self.pivot, mean: self.mean, m2: self.m2 }
    }

    /// Chan's merge of pieces, each of which holds its three arrays in a row.
    pub fn merge(&mut self, pieces: &[(usize, &[u32], Vec<R>)], first: usize) {
        let (features, wide) = (pieces[0].2.len() / 3, AsPrimitive::<f64>::as_);
        for (i, feature) in (first..first + self.mean.len()).enumerate() {
            let (mut count, mut mean, mut m2) = (0.0, 0.0, 0.0);
            for (_, windows, sums) in pieces {
                let (more, distance) =
                    (windows.len() as f64, wide(sums[features + feature]) - mean);
                let step = distance * (more / (count + more));
                m2 += wide(sums[2 * features + feature]) + step * count * distance;
                (count, mean) = (count + more, mean + step);
            }
            (self.pivot[i], self.mean[i], self.m2[i]) =
                (pieces[0].2[feature], R::of(mean), R::of(m2));
        }
    }

    /// Leaves the whole mean in place of the pivot, and what rounding took from it in `mean`.
    pub fn finish(self) {
        for (pivot, shift) in iter::zip(self.pivot, self.mean) {
            let mean = *pivot + *shift;
            let added = mean - *pivot;
            (*pivot, *shift) = (mean, (*pivot - (mean - added)) + (*shift - added));
        }
    }
}

/// Adds rows to so many before them, by Chan's merge. For one, that is Welford's update.
#[inline(always)]
pub fn absorb<T: Copy, R: Real, const COUNT: usize>(
    rows: [&[T]; COUNT],
    deviation: impl Fn(T, R) -> R,
    before: usize,
    (pivots, means, m2s): (&[R], &mut [R], &mut [R]),
) {
    let [before, count]: [R; 2] = [before, COUNT].map(|n| (n as f32).into());
    let (share, length) = (count / (before + count), means.len());
    let (rows, pivots, m2s) =
        (rows.map(|row| &row[..length]), &pivots[..length], &mut m2s[..length]);
    for i in 0..length {
        let (mut values, mut own, mut squares) = ([R::zero(); COUNT], R::zero(), R::zero());
        for k in 0..COUNT {
            values[k] = deviation(rows[k][i], pivots[i]);
            own = own + values[k];
        }
        own = own * count.recip();
        for value in values {
            squares = squares + (value - own) * (value - own);
        }
        let step = (own - means[i]) * share;
        m2s[i] = m2s[i] + (squares + step * before * (own - means[i]));
        means[i] = means[i] + step;
    }
}
