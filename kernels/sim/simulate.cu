// All the steps of a network in one launch.
//
// A warp advances a tile of neurons. Its block then delivers the short rows of those that fired,
// and queues the others. The team meets; if there are tasks, it shares them out and meets again.
#include "sim/links.cuh"
#include "sim/team.cuh"
#include "sim/tile.cuh"
// This defines `advance`, in the terms of the headers above.
#include "generated.cuh"

constexpr u32 kMaxWarps = 32, kMaxWidth = 4;

// The spikes of a block's current tiles. It has room for all of their neurons.
struct Fired {
  u16 neurons[kMaxWarps * kWarp * kMaxWidth];
  uint2 tiles[kMaxWarps];  // each warp's population and first neuron
  u32 counts[2];           // which take turns, so that one can be reset
};

// Runs `visit(place, unit)` on this thread's share of all slots.
template <class Real, class Visit>
__device__ inline void for_each_sum(const Member<Real>& member, const Team& team, Visit visit) {
  for (u32 k = 0; k < member.p.rings; ++k) {
    const Ring ring = member.ring(k);
    const u64 end = ring.at + (ring.mask + 1ull) * ring.padded;
    for (u64 place = ring.at + team.rank * blockDim.x + threadIdx.x; place < end;
         place += member.p.team_size * blockDim.x)
      visit(place, member.units[k]);
  }
}

// `Cached` says how much lives in shared memory: 1 for tables and scalars, 2 for variables too.
// A thread has `Width` neurons: one is done soonest, and four take the fewest instructions.
template <class Real, int Cached, int Width>
struct Block {
  static constexpr u32 kTile = Width * kWarp;

  const Run& p;
  Member<Real>& member;
  Team& team;
  Fired& fired;
  Real* cache;

  __device__ u32 tile_number(u32 local) const { return local * p.team_size + team.rank; }

  __device__ Tile<Real, Width> tile(u32 local, u32 index, bool is_cached) const {
    const Population& population = member.population(index);
    const u32 lane = threadIdx.x % kWarp * Width;
    const u32 first = (tile_number(local) - population.first_tile) * kTile + lane;
    if (is_cached)
      return {member, population, first, cache + local * p.cached_variables * kTile + lane, kTile};
    Real* variables = p.variables.of<Real>(member.index) + population.variables_at + first;
    return {member, population, first, variables, population.padded};
  }

  __device__ void move_variables(bool to_cache) const {
    if constexpr (Cached == 2) {
      for (u32 local = threadIdx.x / kWarp; tile_number(local) < p.tiles;
           local += blockDim.x / kWarp) {
        const u32 index = member.population_of(tile_number(local));
        const Tile<Real, Width> from = tile(local, index, !to_cache),
                                to = tile(local, index, to_cache);
        for (u32 k = 0; k < from.population.variables; ++k) to.update(k, from.variable(k));
      }
    }
  }

  __device__ void load() const {
    const Real* pending = p.pending.of<Real>(member.index);
    const Real* remainder = p.remainder.of<Real>(member.index);
    for_each_sum(member, team, [&](u64 place, Real unit) {
      // Other ways to advance a state leave the remainder as it was, and it may then not belong.
      const Real high = pending[place], low = remainder[place];
      member.sums()[place] = in_units(high, unit) + (high + low == high ? in_units(low, unit) : 0);
    });
    move_variables(true);
  }

  __device__ void store() const {
    Real* pending = p.pending.of<Real>(member.index);
    Real* remainder = p.remainder.of<Real>(member.index);
    for_each_sum(member, team, [&](u64 place, Real unit) {
      const i64 sum = __ldcg(member.sums() + place);
      pending[place] = Real(sum) * unit;
      remainder[place] = Real(sum - llrint(Real(sum))) * unit;
    });
    move_variables(false);
  }

  // Returns a bit for each of this thread's neurons that fired.
  __device__ u32 advance_tile(const Tile<Real, Width>& mine, u32 index, u32& count) const {
    const u32 size = mine.population.size;
    if (threadIdx.x % kWarp == 0) fired.tiles[threadIdx.x / kWarp] = {index, mine.first};
    const Vector<Real, Width> spikes = advance(mine.population.routine, mine);
    u32 bits = 0;
    EACH_NEURON bits |= u32((spikes[i] != 0) & (mine.first + i < size)) << i;
    for (u32 rest = bits; rest; rest &= rest - 1)
      fired.neurons[atomicAdd(&count, 1)] = threadIdx.x * Width + __ffs(rest) - 1;
    return bits;
  }

  // A group of lanes takes one link of one spike. The last warps go first: they may have no tile.
  __device__ void spread(u32 spikes) const {
    const u32 lanes = 1 << p.lanes_log2, lane = threadIdx.x & (lanes - 1);
    for (u32 pair = (blockDim.x - 1 - threadIdx.x) >> p.lanes_log2; pair < spikes << p.fan_log2;
         pair += blockDim.x >> p.lanes_log2) {
      const u32 k = pair & ((1 << p.fan_log2) - 1), neuron = fired.neurons[pair >> p.fan_log2];
      const uint2 origin = fired.tiles[neuron / kTile];
      const Population& population = member.population(origin.x);
      if (k >= population.links) continue;
      const Link& link = member.link(population.first_link + k);
      const u32 row = origin.y + neuron % kTile - link.first;
      if (row >= link.count) continue;
      // Traced offsets are unchecked, so they are clamped.
      const i32* offsets = link.indptr.of<i32>(member.index) + row;
      const u32 first = max(__ldg(offsets), 0);
      const u32 end = min(u32(max(__ldg(offsets + 1), 0)), link.entries);
      const Outlet<Real> outlet(member, link);
      if (end <= first + (link.kind == LinkKind::kFixed ? kLongestLocalRow : 0)) {
        deliver(member, link, outlet, first + lane, end, lanes);
        continue;
      }
      if (link.kind == LinkKind::kFixed) prefetch(member, link, first, end, lane, lanes);
      const u32 tasks = pieces(end - first, kTask);
      const u32 group = kAllLanes >> (kWarp - lanes) << (threadIdx.x % kWarp - lane);
      const u32 start = __shfl_sync(group, lane == 0 ? team.reserve(tasks) : 0, 0, lanes);
      for (u32 task = lane; task < tasks && start + task < p.queue_room; task += lanes) {
        const u32 from = first + task * kTask;
        member.queue()[start + task] = {population.first_link + k, row, from,
                                        min(from + kTask, end)};
      }
    }
  }

  __device__ void drain(u32 tasks) const {
    const u32 lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp * p.team_size;
    for (u32 k = tile_number(threadIdx.x / kWarp); k < min(tasks, p.queue_room); k += warps) {
      const Task task = member.queue()[k];
      const Link& link = member.link(task.link);
      const Outlet<Real> outlet(member, link);
      if (link.kind == LinkKind::kFixed) {
        deliver(member, link, outlet, task.first + lane, task.end, kWarp);
      } else {
        learn(member, link, outlet, task, lane);
      }
    }
  }

  __device__ void run() const {
    const u32 warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
    const u32 first_population = member.population_of(tile_number(warp));
    const i32 steps = member.integer(0);
    u32 turn = 0;
    if (threadIdx.x == 0) fired.counts[0] = 0;
    load();
    team.meet();
    for (i32 step = 0; step < steps; ++step, ++member.now) {
      for (u32 base = 0; tile_number(base) < p.tiles; base += warps, turn ^= 1) {
        if (base) __syncthreads();
        const u32 number = tile_number(base + warp);
        const u32 index = base ? member.population_of(number) : first_population;
        const Tile<Real, Width> mine = tile(base + warp, index, Cached == 2);
        const u32 bits = number < p.tiles ? advance_tile(mine, index, fired.counts[turn]) : 0;
        __syncthreads();
        if (threadIdx.x == 0) fired.counts[turn ^ 1] = 0;
        for (u32 k = 0; number < p.tiles && k < mine.population.probes; ++k)
          mine.record(member.probe(mine.population.first_probe + k), bits, step);
        spread(fired.counts[turn]);
      }
      if (const u32 tasks = team.meet()) {
        drain(tasks);
        team.meet();
      }
    }
    store();
  }
};

template <class Real, int Cached, int Width, int MostWarps>
__global__ __launch_bounds__(MostWarps* kWarp, 1) void simulate(const __grid_constant__ Run p) {
  extern __shared__ __align__(16) u64 tables[];
  __shared__ Meeting meeting;
  __shared__ Fired fired;
  Team team(p, meeting);
  Real* scalars = reinterpret_cast<Real*>(tables + p.table_words);
  Real* units = scalars + p.scalar_count;
  Real* cache = scalars + pieces(p.scalar_count + p.rings, 4) * 4;
  if constexpr (Cached > 0)
    for (u32 k = threadIdx.x; k < p.table_words; k += blockDim.x) tables[k] = p.tables[k];

  for (u32 index = team.index; index < p.members; index += gridDim.x / p.team_size) {
    Member<Real> member{p,
                        index,
                        p.tables,
                        p.scalars.of<Real>(index),
                        p.units.of<Real>(index),
                        p.scratch + team.index * p.team_bytes};
    member.now = member.integer(2);
    __syncthreads();
    if constexpr (Cached > 0) {
      for (u32 k = threadIdx.x; k < p.scalar_count; k += blockDim.x) scalars[k] = member.scalars[k];
      for (u32 k = threadIdx.x; k < p.rings; k += blockDim.x) units[k] = member.units[k];
      member.tables = tables, member.scalars = scalars, member.units = units;
      __syncthreads();
    }
    Block<Real, Cached, Width>{p, member, team, fired, cache}.run();
  }
}
