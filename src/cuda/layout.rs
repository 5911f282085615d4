//! The constants that Rust shares with kernels or with Python.
//!
//! `gather::PER_LANE` is `layout::gather::kPerLane` in CUDA, where it is an `int` unless a type is
//! given, and `_native.layout("gather", "PER_LANE")` in Python.

/// Its group, its name, its type in CUDA, and its value.
pub type Constant = (&'static str, &'static str, &'static str, usize);

macro_rules! constants {
    ($($group:ident { $($(#[$about:meta])* $name:ident $(: $type:ident)? = $value:expr;)+ })+) => {
        $(pub mod $group { $($(#[$about])* pub const $name: usize = $value;)+ })+

        pub const CONSTANTS: &[Constant] =
            &[$($((stringify!($group), stringify!($name), stringify!($($type)?), $group::$name)),+),+];
    };
}

constants! {
    pack_bits {
        THREADS = 256;
        /// The accesses of 16 bytes that a thread makes.
        DEPTH = 4;
    }
    bit_matmul { THREADS = 256; }
    popcount {
        /// That a team takes.
        COLUMNS = 4;
    }
    bit_tiles { TILE_ROWS = 128; }
    tensor {
        /// Of a tile, whose rows hold values of int8 or eight times as many bits.
        ROW_BYTES = 128;
        /// The swizzle repeats after eight rows, and a tile must start where it does.
        TILE_ALIGNMENT = 8 * ROW_BYTES;
    }
    trains {
        THREADS = 256;
        /// The counts of a thread.
        ENCODED_UNIT = 16;
        DECODED_UNIT = 8;
    }
    threshold {
        /// That a thread keeps in registers.
        HELD_BYTES = 128;
    }
    int8 {
        /// Counts that are multiplied at once.
        BLOCK = 128;
        /// Counts of a row that share a flag.
        SECTION = 4 * BLOCK;
    }
    int8_plain { THREADS = 256; OUTPUTS = 32; }
    ampere_floats { THREADS = 128; OUTPUTS = 128; ROWS = 64; }
    ampere_stream { OUTPUTS = 32; }
    ampere_tiles { THREADS = 256; SIDE = 128; }
    hopper_stream { ROWS = 16; }
    hopper_tiles {
        /// A warp group takes 64.
        OUTPUTS = 3 * 64;
        ROWS = 128;
        SLOTS = 5;
    }
    hopper_floats { OUTPUTS = 3 * 64; ROWS = 128; SLOTS = 4; }
    require {
        /// The bools of a thread.
        UNIT = 16;
    }
    product {
        /// A `busy_from` that no activity reaches.
        NEVER = 1001;
        /// Vectors that the weight gradient takes side by side on CPU.
        CPU_LANES = 32;
    }
    events {
        THREADS = 256;
        /// The entries of long rows that a block takes.
        CHUNK: i64 = 2048;
    }
    exact { THREADS = 1024; }
    gather {
        THREADS = 512;
        /// Entries.
        PER_LANE = 8;
    }
    tasks {
        THREADS = 1024;
        /// The lanes that share a row.
        TEAM = 8;
    }
    outer_batch {
        /// Entries that a lane takes at a time.
        DEPTH = 4;
    }
    tiles {
        THREADS = 1024;
        /// Where rows are searched, a long one is shared out in chunks of this many entries.
        LONG_CHUNK: i64 = 1 << 14;
    }
    small { THREADS: u32 = 1024; }
    regroup {
        /// The entries that a thread takes in a round.
        IN_FLIGHT = 4;
    }
    transpose { THREADS = 256; }
    arrivals {
        THREADS = 256;
        /// Targets that a thread takes.
        DEPTH = 4;
    }
    k2 {
        THREADS = 256;
        MOST_K = 5;
        MOST_HEIGHT = 31;
        /// Words, whose set bits a uint16 can count.
        SUPERBLOCK = 1024;
    }
    procedural { THREADS = 256; }
    program {
        /// The elements that the CPU takes through each operation at once.
        BLOCK = 256;
    }
    scan {
        THREADS = 128;
        /// That one kernel reads and writes.
        MOST_ARRAYS = 256;
        /// The steps between checkpoints.
        MOST_PERIOD = 8;
        MOST_TRANSFERS = 16;
    }
    dense_scan {
        THREADS = 256;
        /// Of a block's tile.
        MOST_COLUMNS = 256;
        MOST_SAMPLES = 16;
        /// After each row of partial sums, so that a warp's writes reach every bank.
        PADDING = 4;
        /// The rows of a matrix that a warp takes at once.
        SPAN: u32 = 16;
        /// Where a block's weights stay.
        IN_REGISTERS = 0;
        IN_SHARED_MEMORY = 1;
        IN_GLOBAL_MEMORY = 2;
    }
    sparse_scan {
        /// Of a team.
        MOST_SAMPLES = 32;
        MOST_TEAMS = 256;
        /// A cache line for each team's counter.
        BARRIER_WORDS: u32 = 32;
        /// The floats of shared memory for each neuron of each sample.
        ELEMENT_WORDS: u32 = 2;
        /// The entries of a row that a lane has in flight.
        DEPTH: u32 = 4;
        /// Where rings are: in global memory, in shared memory, or in both, with a block's copy of
        /// the places that a step reaches.
        GLOBAL: u32 = 0;
        LOCAL: u32 = 1;
        STAGED: u32 = 2;
        /// Forward, a target's sums for so many slots share a sector, if delays have several taps.
        BUNDLED_SLOTS = 4;
        /// A row with more entries for each of its lanes is shared by the whole block.
        LONG_ROW: u32 = 64;
        /// On CPU, the samples that share a read of an entry, and the entries from which threads
        /// share out the rows in place of those samples.
        CPU_LANES = 16;
        CPU_ROWS_FROM = 1 << 16;
    }
    engine {
        MOST_TEAMS = 256;
        MOST_WARPS: u32 = 32;
        /// The neurons of a thread.
        MOST_WIDTH: u32 = 4;
        /// The entries that a lane takes at once.
        IN_FLIGHT: u32 = 4;
        /// The steps between two barriers.
        MOST_WINDOW: u32 = 16;
        /// The entries of a queued task. A procedural row is cut into no more than so many.
        TASK: u32 = 128;
        MOST_DRAWN_TASKS = 8;
        /// What a block has in shared memory, each with those before the variables: nothing, the
        /// tables, all its neurons' variables, or those of the strips that it is at.
        NOTHING = 0;
        TABLES = 1;
        ALL_VARIABLES = 2;
        CURRENT_VARIABLES = 3;
        /// Longer ones are queued.
        LONGEST_LOCAL_ROW: u32 = 256;
        /// That share a target's sum over its edges.
        MOST_SUMMING_LANES: u32 = 32;
        /// In place of the number of something that is not there.
        NONE: u32 = 0xffffffff;
        /// Of a team's two counters, each of which has a cache line.
        BARRIER_BYTES: u32 = 256;
        /// Of tables that are passed as parameters.
        INLINE_WORDS = 384;
        /// That one launch copies to the GPU.
        WRITTEN_WORDS = 480;
        /// The links and hooks whose weights one launch looks through.
        FEEDS_AT_ONCE = 64;
        /// For each ring of each trial, the bytes of its scale and of the search for that.
        SCALE_BYTES = 16;
        SURVEY_BYTES = 8;
        /// The 64-bit words of a sum of f32, and of f64.
        F32_PLANES = 3;
        F64_PLANES = 5;
        /// The places of the pairs of uint32 that a run is given. Timed inputs have a start each.
        STEPS_AT: u32 = 0;
        CLOCK_AT: u32 = 1;
        SEED_AT: u32 = 2;
        LEAST_DELAY_AT: u32 = 3;
        /// Among devices that each have a range of every population.
        PLACE_AT: u32 = 4;
        STARTS_AT: u32 = 5;
    }
    moments {
        THREADS: u32 = 256;
        /// Of a resampling filter.
        TAPS = 9;
    }
}

/// `layout.cuh`.
pub(super) fn header() -> String {
    let line = |&(group, name, dtype, value): &Constant| {
        let words = name.split('_').map(|word| word[..1].to_owned() + &word[1..].to_lowercase());
        let (name, dtype) =
            (words.collect::<String>(), if dtype.is_empty() { "int" } else { dtype });
        format!("namespace layout::{group} {{ constexpr {dtype} k{name} = {value}; }}\n")
    };
    CONSTANTS.iter().map(line).collect()
}
