//! Launches the kernels of a recurrence through sparse matrices.

use std::iter;

use super::arrays::{Arrays, arrays, padded};
use super::codegen::sample;
use crate::cuda::layout::scan::MOST_TRANSFERS;
use crate::cuda::layout::sparse_scan::*;
use crate::cuda::{Generated, Gpu, Grid, Kernel, Start, Tier, apply, source, twin};
use crate::dtype::DType;
use crate::error::{Error, Result, ensure};
use crate::ops::scan::arguments::Arguments;
use crate::ops::scan::wiring::{self, Kind};
use crate::xla::{Buffer, Device, DevicePointer};

const WARP: usize = 32;
/// Of a block, unless a sample would otherwise not fit the GPU.
const MOST_ELEMENTS: usize = 4096;
/// That share a row which is long enough, so that they read whole lines of its entries.
const LEAST_LANES: usize = 8;

#[apply(twin)]
struct Ring {
    first: DevicePointer,
    last: DevicePointer,
    slots: u32,
    targets: u32,
    nearest: u32,
    reach: u32,
    room: u32,
    bundle_log2: u32,
    before: u64,
}

#[apply(twin)]
struct Transfer {
    slots: DevicePointer,
    weights: DevicePointer,
    places: DevicePointer,
    indptr: DevicePointer,
    gradients: DevicePointer,
    ring: u32,
    sources: u32,
    entries: u32,
    most_lanes_log2: u32,
}

#[apply(twin)]
struct Sparse {
    scan: Arrays,
    rings: [Ring; MOST_TRANSFERS],
    transfers: [Transfer; MOST_TRANSFERS],
    barriers: DevicePointer,
    sums: DevicePointer,
    places: u64,
    shared_places: u32,
    ring_count: u32,
    samples: u32,
    width: u32,
    team_size: u32,
    pooled: u32,
}

/// What one block takes through all steps.
#[derive(Clone, Copy)]
struct Share {
    neurons: usize,
    samples: usize,
    threads: usize,
    /// Of its rings.
    place: usize,
    /// Whether its team has a barrier in hardware.
    is_cluster: bool,
}

impl Share {
    fn kernel(self, real: DType, is_reversed: bool, generated: Generated) -> Kernel {
        let kernel = match is_reversed {
            true => Kernel::new::<Sparse>(source!("scan/pull.cu"), "pull", &[real]),
            false => Kernel::new::<Sparse>(source!("scan/push.cu"), "push", &[real]),
        };
        let sizes = [self.neurons, self.samples, self.threads, self.place, self.is_cluster.into()];
        let tier = if self.is_cluster { Tier::Hopper } else { Tier::Plain };
        kernel.with_sizes(&sizes).with_generated(generated).needing(tier)
    }
}

struct Job {
    samples: usize,
    width: usize,
    transfers: usize,
    /// Of all matrices, and of the largest.
    entries: usize,
    most_entries: usize,
    /// Of one sample in all rings, and those that one step may reach.
    places: usize,
    read: usize,
    /// The most that a step may reach in one ring, and one of zeros.
    staged: usize,
    /// The bytes of a place, and of a weight.
    bytes: usize,
    real: usize,
    is_reversed: bool,
}

impl Job {
    fn shared_places(&self, place: usize) -> usize {
        match place {
            LOCAL => self.places,
            STAGED => self.staged,
            _ => 0,
        }
    }

    /// For teams of at most so many blocks: the clocks that a step roughly takes, and the launch.
    fn cost(
        &self,
        samples: usize,
        blocks: usize,
        place: usize,
        gpu: &Gpu,
    ) -> Option<(usize, Share, Grid)> {
        const CLOCKS_TO_MEET: usize = 6000;
        const CLOCKS_IN_A_CLUSTER: usize = 3000;
        const CACHED_BYTES: usize = 160 << 10;
        let neurons = self.width.div_ceil(blocks).next_multiple_of(8);
        let (blocks, groups) = (self.width.div_ceil(neurons), self.samples.div_ceil(samples));
        let teams = (gpu.multiprocessors() / blocks).min(groups).min(MOST_TEAMS);
        let elements = neurons * samples;
        let rings = self.shared_places(place) * samples * self.bytes;
        let listed = elements * ELEMENT_WORDS * self.real + 4 * self.transfers * (neurons + 4);
        let fits = listed + rings + 1024 <= gpu.most_shared_bytes()
            && (place != LOCAL || blocks == 1)
            && (samples == 1 || elements <= MOST_ELEMENTS)
            && neurons <= usize::from(u16::MAX);

        // Clusters cannot fill a GPU, and one that waits for another would double the time.
        let is_cluster = (2..=gpu.largest_cluster()).contains(&blocks)
            && 2 * teams * blocks <= gpu.multiprocessors();

        let entries = self.entries / blocks;
        let hundredths = match (self.is_reversed, place != GLOBAL) {
            (true, true) => 35 + 7 * samples,
            (true, false) => {
                let is_cached = self.read * samples * self.bytes <= CACHED_BYTES;
                60 + (samples * self.bytes).div_ceil(32) * if is_cached { 40 } else { 80 }
            }
            // One neuron in twenty is taken to spike.
            (false, true) => 5 * samples,
            (false, false) => samples * (100 + teams * blocks) / 14,
        };
        let staging = if place == STAGED { self.read * samples * self.bytes / 64 } else { 0 };
        let working = entries * hundredths / 100 + staging;
        let clocks = working
            + elements
            + if is_cluster {
                CLOCKS_IN_A_CLUSTER
            } else if blocks > 1 {
                CLOCKS_TO_MEET
            } else if place == LOCAL {
                0
            } else {
                1000
            };
        let wanted = elements.max(if self.is_reversed {
            self.most_entries / blocks * samples.div_ceil(4) / DEPTH
        } else {
            256
        });
        // More than 512 have too few registers for a backward step.
        let most = if self.is_reversed && elements <= MOST_ELEMENTS { 512 } else { 1024 };
        let threads = wanted.next_power_of_two().clamp(128, most);
        let grid = Grid::new(teams * blocks, threads).sharing(listed + rings);
        let share = Share { neurons, samples, threads, place, is_cluster };
        fits.then(|| (groups.div_ceil(teams) * (clocks + 1000), share, grid))
    }

    fn best(&self, is_plain: bool, gpu: &Gpu) -> Option<(usize, Share, Grid)> {
        let most = self.samples.next_power_of_two().min(MOST_SAMPLES * 4 / self.real);
        let samples = (0..=most.ilog2()).map(|power| 1 << power);
        let pairs = samples.flat_map(|x| iter::repeat(x).zip(1..=gpu.multiprocessors()));
        let places = if is_plain { &[GLOBAL][..] } else { &[GLOBAL, LOCAL, STAGED] };
        pairs
            .flat_map(|pair| iter::repeat(pair).zip(places))
            .filter_map(|((samples, blocks), &place)| self.cost(samples, blocks, place, gpu))
            .min_by_key(|x| x.0)
    }
}

/// `is_plain` keeps the rings out of shared memory.
pub fn run(arguments: &Arguments<Device>, is_plain: bool, gpu: &Gpu) -> Result<()> {
    let Arguments { width, elements, pooled, ref recurrence, ref matrices, .. } = *arguments;
    let (wiring, real, none) = (&recurrence.wiring, recurrence.real, DevicePointer::NULL);
    let entries = |arrays: &[_]| arrays.get(1).map_or(0, |x: &crate::xla::Input<Device>| x.len());
    matrices.iter().filter_map(|x| x.get(1)).try_for_each(|x| x.expect_dtype(&DType::REALS))?;
    let is_bundled = |ring: &wiring::Ring| ring.has_taps && !wiring.is_reversed;
    let room = |ring: &wiring::Ring| {
        ring.slots.next_multiple_of(if is_bundled(ring) { BUNDLED_SLOTS } else { 1 }) * ring.targets
    };
    let job = Job {
        samples: elements / width,
        width,
        transfers: matrices.len(),
        entries: matrices.iter().map(|arrays| entries(arrays)).sum(),
        most_entries: matrices.iter().map(|arrays| entries(arrays)).max().unwrap_or(0),
        places: wiring.rings.iter().map(|ring| room(ring) + 1).sum(),
        read: wiring.rings.iter().map(|ring| ring.reach().len()).sum(),
        staged: wiring.rings.iter().map(|ring| ring.reach().len() + 1).max().unwrap_or(0),
        bytes: if wiring.is_reversed { real.size() } else { size_of::<f64>() },
        real: real.size(),
        is_reversed: wiring.is_reversed,
    };
    let (_, share, grid) = job.best(is_plain, gpu).ok_or_else(|| {
        Error::invalid(format!("this GPU is too small for {width} recurrent neurons"))
    })?;
    let is_whole = |x: &Buffer<Device>| x.is_aligned() && x.len().is_multiple_of(DEPTH);
    let mut of_entries = matrices.iter().flat_map(|x| x.iter().skip(1).take(2)).map(|x| &**x);
    ensure!(
        of_entries.all(is_whole) && arguments.gradients.iter().all(|x| is_whole(x)),
        "entries must be aligned and padded"
    );
    let scratch = arguments.scratch.as_ref().expect("a program with transfers has scratch");
    let barriers = MOST_TEAMS * BARRIER_WORDS * size_of::<u32>();
    let sums = job.samples.next_multiple_of(share.samples) * job.places * job.bytes;
    ensure!(scratch.is_aligned() && scratch.bytes() >= barriers + sums, "the scratch is too small");

    let (mut given, mut before) = (iter::zip(&arguments.first_rings, &arguments.last_rings), 0);
    let rings = Vec::from_iter(wiring.rings.iter().map(|ring| {
        let ends = (!ring.is_private).then(|| given.next()).flatten();
        let (first, last) = ends.map_or((none, none), |(a, b)| (a.pointer(), b.pointer()));
        before += room(ring) as u64 + 1;
        let is_bundled = is_bundled(ring) && share.place == GLOBAL;
        Ring {
            first,
            last,
            slots: ring.slots as u32,
            targets: ring.targets as u32,
            nearest: ring.reach().start as u32,
            reach: ring.reach().len() as u32,
            room: room(ring) as u32,
            bundle_log2: if is_bundled { BUNDLED_SLOTS.ilog2() } else { 0 },
            before: before - room(ring) as u64 - 1,
        }
    }));
    // Backward, no more than give every row of a block its own lanes at once.
    let lanes = match wiring.is_reversed {
        true => (share.threads / share.neurons)
            .max(LEAST_LANES * (share.samples * real.size()).div_ceil(16)),
        false => WARP,
    };
    let mut gradients = arguments.gradients.iter();
    let transfers = Vec::from_iter(iter::zip(&wiring.transfers, matrices).map(|(own, arrays)| {
        let [slots, weights, places, indptr] = padded(arrays.iter().map(|x| x.pointer()), none);
        let gradients = (own.kind == Kind::Learn).then(|| gradients.next()).flatten();
        Transfer {
            slots,
            weights,
            places,
            indptr,
            gradients: gradients.map_or(none, |x| x.pointer()),
            ring: own.ring as u32,
            sources: own.width as u32,
            entries: entries(arrays) as u32,
            most_lanes_log2: lanes.min(WARP).ilog2(),
        }
    }));
    let ((scan, generated, _), team_size) = (arrays(arguments), width.div_ceil(share.neurons));
    let parameters = Sparse {
        scan,
        rings: padded(rings.iter().copied(), rings[0]),
        transfers: padded(transfers.iter().copied(), transfers[0]),
        barriers: scratch.pointer(),
        sums: scratch.pointer().plus(barriers),
        places: job.places as u64,
        shared_places: job.shared_places(share.place) as u32,
        ring_count: rings.len() as u32,
        samples: job.samples as u32,
        width: width as u32,
        team_size: team_size as u32,
        pooled: pooled as u32,
    };
    let cleared = (share.place != LOCAL).then_some(scratch);
    arguments.gradients.iter().chain(cleared).try_for_each(|array| gpu.clear(array))?;
    let start = match team_size {
        1 => Start::InOrder,
        _ if share.is_cluster => Start::InClusters(team_size),
        _ => Start::Together,
    };
    gpu.launch_with(start, share.kernel(real, wiring.is_reversed, generated), grid, &parameters)
}

pub fn kernels() -> Vec<Kernel> {
    let directions = [&[Kind::Deliver, Kind::Take][..], &[Kind::Put, Kind::Pull, Kind::Learn]];
    let mut kernels = Vec::new();
    for (real, kinds) in DType::REALS.into_iter().flat_map(|real| directions.map(|x| (real, x))) {
        let is_reversed = kinds[0] == Kind::Put;
        let generated = sample(real.cuda_name(), kinds, is_reversed);
        for (samples, place) in [
            (1, LOCAL),
            (2, GLOBAL),
            (1, STAGED),
            (8, STAGED),
            (MOST_SAMPLES * 4 / real.size(), GLOBAL),
        ] {
            let share =
                Share { neurons: 40, samples, threads: 256, place, is_cluster: samples == 2 };
            kernels.push(share.kernel(real, is_reversed, generated));
        }
    }
    kernels
}
