//! On the CPU, a thread takes some features of one segment through all of its windows. Segments
//! with many are first summed in pieces. As on a GPU, values are taken less the segment's first.

use std::{array, iter, ops::Range};

use num_traits::AsPrimitive;

use super::arguments::{Arguments, Shape};
use super::sums::{Sums, absorb};
use crate::cuda::layout::moments::TAPS;
use crate::dtype::Element;
use crate::error::Result;
use crate::real::Real;
use crate::simd::vectorized_widely;
use crate::xla::{Host, Pool};

/// Windows. It bounds both the work of a task, and the rounding of its sums.
const PIECE: usize = 2048;
/// Windows that are read side by side.
const AT_ONCE: usize = 8;
/// Features whose sums stay in the cache.
const STRIPE: usize = 8192;

pub fn run<T: Element + AsPrimitive<R>, R: Real>(
    arguments: Arguments<Host>,
    pool: &Pool,
) -> Result<()> {
    let Arguments { data, segments, starts, channels, taps, results, shape, .. } = arguments;
    let source: Source<T, R> = Source {
        data: data.slice()?,
        starts: starts.slice()?,
        channels: channels.slice()?,
        taps: taps.slice()?,
        shape,
    };
    let (offsets, order) = grouped(segments.slice()?, shape.segments);
    let windows_of =
        |segment: usize| &order[offsets[segment] as usize..offsets[segment + 1] as usize];

    let crowded = (0..shape.segments).filter(|&segment| windows_of(segment).len() > PIECE);
    let mut pieces: Vec<_> = crowded
        .flat_map(|segment| {
            windows_of(segment).chunks(PIECE).map(move |some| (segment, some, vec![]))
        })
        .collect();
    pool.for_each(pieces.iter_mut(), |(segment, windows, sums)| {
        sums.resize(3 * shape.features, R::zero());
        let (pivot, rest) = sums.split_at_mut(shape.features);
        let (mean, m2) = rest.split_at_mut(shape.features);
        for (k, sums) in Sums::stripes([pivot, mean, m2], STRIPE).enumerate() {
            source.sum(*segment, windows_of(*segment)[0], windows, k * STRIPE, sums);
        }
    });

    let [mean, remainder, m2] = results;
    let arrays = [mean.into_slice()?, remainder.into_slice()?, m2.into_slice()?];
    // Tasks of whole segments where those are short, and enough of them to share out evenly.
    let whole = (shape.segments / 64).clamp(1, (STRIPE / shape.features).max(1)) * shape.features;
    let size = whole.min(STRIPE);
    pool.for_each(Sums::stripes(arrays, size).enumerate(), |(task, mut rest)| {
        let (mut segment, mut first) = (task * size / shape.features, task * size % shape.features);
        while !rest.mean.is_empty() {
            let (mut sums, windows) = (rest.split_off(shape.features - first), windows_of(segment));
            let own = &pieces[pieces.partition_point(|piece| piece.0 < segment)..];
            match windows.len() {
                0 => [&mut sums.pivot, &mut sums.mean, &mut sums.m2]
                    .into_iter()
                    .for_each(|x| x.fill(R::zero())),
                1..=PIECE => source.sum(segment, windows[0], windows, first, sums.borrowed()),
                count => sums.merge(&own[..count.div_ceil(PIECE)], first),
            }
            sums.finish();
            (segment, first) = (segment + 1, 0);
        }
    });
    Ok(())
}

/// Where each segment starts, and the windows in a stable order of segments.
fn grouped(segments: &[i32], count: usize) -> (Vec<u32>, Vec<u32>) {
    let kept =
        || iter::zip(0.., segments.iter().map(|&id| id as usize)).filter(|&(_, id)| id < count);
    let mut offsets = vec![0; count + 2];
    kept().for_each(|(_, id)| offsets[id + 2] += 1);
    (2..count + 2).for_each(|k| offsets[k] += offsets[k - 1]);
    let mut order = vec![0; offsets[count + 1] as usize];
    for (window, id) in kept() {
        order[offsets[id + 1] as usize] = window;
        offsets[id + 1] += 1;
    }
    (offsets, order)
}

struct Source<'a, T, R> {
    data: &'a [T],
    starts: &'a [i32],
    channels: &'a [i32],
    taps: &'a [R],
    shape: Shape,
}

impl<T: Element + AsPrimitive<R>, R: Real> Source<'_, T, R> {
    /// Sets the sums of the features from `first`, with the pivot of the window `leader`.
    fn sum(&self, segment: usize, leader: u32, windows: &[u32], first: usize, sums: Sums<R>) {
        let features = first..first + sums.mean.len();
        sums.mean.fill(R::zero());
        sums.m2.fill(R::zero());
        vectorized_widely(
            #[inline(always)]
            || match self.channels.is_empty() && self.taps.is_empty() {
                true => self.sum_in_place(leader, windows, features, sums),
                false => self.sum_copies(segment, leader, windows, features, sums),
            },
        );
    }

    #[inline(always)]
    fn rows_from(&self, window: u32, shift: isize) -> &[T] {
        let row = (self.starts[window as usize] as usize).wrapping_add_signed(shift);
        &self.data[row * self.shape.width..]
    }

    #[inline(always)]
    fn sum_in_place(&self, leader: u32, windows: &[u32], features: Range<usize>, sums: Sums<R>) {
        let Sums { pivot, mean, m2 } = sums;
        let values = |window| &self.rows_from(window, 0)[features.clone()];
        iter::zip(&mut *pivot, values(leader)).for_each(|(pivot, value)| *pivot = value.as_());
        let (groups, rest) = windows.as_chunks::<AT_ONCE>();
        let deviation = |value: T, pivot: R| value.as_() - pivot;
        for (k, group) in groups.iter().enumerate() {
            let rows: [_; AT_ONCE] = array::from_fn(|i| values(group[i]));
            absorb(rows, deviation, k * AT_ONCE, (pivot, mean, m2));
        }
        for (before, &window) in iter::zip(groups.len() * AT_ONCE.., rest) {
            absorb([values(window)], deviation, before, (pivot, mean, m2));
        }
    }

    /// For chosen channels, or resampled windows.
    #[inline(always)]
    fn sum_copies(
        &self,
        segment: usize,
        leader: u32,
        windows: &[u32],
        features: Range<usize>,
        sums: Sums<R>,
    ) {
        let (Sums { pivot, mean, m2 }, Shape { width, columns, .. }) = (sums, self.shape);
        let place = |feature: usize| {
            let channel = self.channels[segment * columns + feature % columns] as usize;
            if channel < width { feature / columns * width + channel } else { usize::MAX }
        };
        let places: Option<Vec<_>> =
            (!self.channels.is_empty()).then(|| features.clone().map(place).collect());
        let (mut copy, mut deviations) =
            (vec![T::default(); mean.len()], vec![R::zero(); mean.len()]);
        let (rows, copy) = (self.rows_from(leader, 0), &mut copy);
        let leading = chosen(rows, features.clone(), places.as_deref(), copy);
        iter::zip(&mut *pivot, leading).for_each(|(pivot, value)| *pivot = value.as_());

        for (before, &window) in windows.iter().enumerate() {
            let taps = self.taps.as_chunks::<TAPS>().0.get(window as usize);
            let only = [R::one()];
            let taps: &[R] = taps.map_or(&only, |taps| taps);
            deviations.fill(R::zero());
            for (shift, &weight) in iter::zip(-(taps.len() as isize / 2).., taps) {
                let values = chosen(
                    self.rows_from(window, shift),
                    features.clone(),
                    places.as_deref(),
                    copy,
                );
                for (sum, (value, &pivot)) in iter::zip(&mut deviations, iter::zip(values, &*pivot))
                {
                    *sum = *sum + weight * (value.as_() - pivot);
                }
            }
            absorb([&deviations], |deviation, _| deviation, before, (pivot, mean, m2));
        }
    }
}

/// The values at `places`, with zero for one that is missing, or else those of `features`.
#[inline(always)]
fn chosen<'a, T: Element>(
    rows: &'a [T],
    features: Range<usize>,
    places: Option<&[usize]>,
    copy: &'a mut [T],
) -> &'a [T] {
    let Some(places) = places else { return &rows[features] };
    for (value, &place) in iter::zip(&mut *copy, places) {
        *value = rows.get(place).copied().unwrap_or_default();
    }
    copy
}
