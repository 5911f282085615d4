// All the steps of a network in one launch.
//
// A warp advances a strip of neurons. Its block then delivers the short rows of those that fired,
// and queues the others. After a barrier, the team shares out any tasks and the edges of rules, and
// has another. Rules that visit every edge do so before the neurons, with a barrier of their own.

// First, since it says which features the headers compile.
#include "generated.cuh"
#include "sim/links.cuh"
#include "sim/shared_work.cuh"
#include "sim/team.cuh"

// The spikes of a block's current strips. It has room for all of their neurons.
struct Fired {
  u16 neurons[kMostWarps * kWarp * kMostWidth];
  uint2 strips[kMostWarps];  // each warp's population and first neuron
  u32 counts[2];             // which alternate, so that one can be reset
};

// Runs `visit(place, scale)` on this thread's share of all slots.
template <class Real, class Visit>
__device__ inline void for_each_sum(const Trial<Real>& trial, const Team& team, Visit visit) {
  for (u32 k = 0; k < trial.p.rings; ++k) {
    const Ring ring = trial.ring(k);
    const u64 end = ring.at + (ring.mask + 1ull) * ring.padded;
    for (u64 place = ring.at + team.rank * blockDim.x + threadIdx.x; place < end;
         place += trial.p.team_size * blockDim.x)
      visit(place, trial.scales[k]);
  }
}

// `Cached` says how much lives in shared memory: 1 for tables and scalars, 2 for variables too.
// A thread has `Width` neurons: one is done soonest, and four take the fewest instructions.
template <class Real, int Cached, int Width>
struct Block {
  static constexpr u32 kStrip = Width * kWarp;

  const Run& p;
  Trial<Real>& trial;
  Team& team;
  Fired& fired;
  Real* cache;

  __device__ u32 strip_number(u32 local) const { return local * p.team_size + team.rank; }

  __device__ Neurons<Real, Width> strip(u32 local, u32 index, bool is_cached) const {
    const Population& population = trial.population(index);
    const u32 lane = threadIdx.x % kWarp * Width;
    const u32 first = (strip_number(local) - population.first_strip) * kStrip + lane;
    if (is_cached)
      return {trial, population, first, cache + local * p.cached_variables * kStrip + lane, kStrip};
    Real* variables = p.variables.of<Real>(trial.index) + population.variables_at + first;
    return {trial, population, first, variables, population.padded};
  }

  __device__ void move_variables(bool to_cache) const {
    if constexpr (Cached == 2) {
      for (u32 local = threadIdx.x / kWarp; strip_number(local) < p.strips;
           local += blockDim.x / kWarp) {
        const u32 index = trial.population_of(strip_number(local));
        const Neurons<Real, Width> from = strip(local, index, !to_cache),
                                   to = strip(local, index, to_cache);
        for (u32 k = 0; k < from.population.variables; ++k) to.update(k, from.variable(k));
      }
    }
  }

  __device__ void load() const {
    const Real* pending = p.pending.of<Real>(trial.index);
    for_each_sum(trial, team, [&](u64 place, Scale<Real> scale) {
      // Other ways to advance a state leave the sums as they were, and they then do not belong.
      const Sum<Real> sum = trial.sum(place);
      const Real expected = pending[place];
      if (sum.total(scale) == expected) return;
      *sum.words = 0;
      sum.template clear_rest<i64>(true);
      __threadfence();
      if (!sum.try_to_add(true, expected, scale)) sum.add_to_bins(expected);
    });
    move_variables(true);
  }

  __device__ void store() const {
    Real* pending = p.pending.of<Real>(trial.index);
    for_each_sum(trial, team, [&](u64 place, Scale<Real> scale) {
      pending[place] = trial.sum(place).total(scale);
    });
    move_variables(false);
  }

  // Returns a bit for each of this thread's neurons that fired.
  __device__ u32 advance_strip(const Neurons<Real, Width>& mine, u32 index, u32& count) const {
    const u32 size = mine.population.size;
    if (threadIdx.x % kWarp == 0) fired.strips[threadIdx.x / kWarp] = {index, mine.first};
    const Vector<Real, Width> spikes = advance(mine.population.routine, mine);
    u32 bits = 0;
    EACH_ELEMENT bits |= u32((spikes[i] != 0) & (mine.first + i < size)) << i;
    for (u32 rest = bits; rest; rest &= rest - 1)
      fired.neurons[atomicAdd(&count, 1)] = threadIdx.x * Width + __ffs(rest) - 1;
    return bits;
  }

  // A group of lanes takes one link of one spike. The last warps go first: they may have no strip.
  __device__ void spread(u32 spikes) const {
    const u32 lanes = 1 << p.lanes_log2, lane = threadIdx.x & (lanes - 1);
    for (u32 pair = (blockDim.x - 1 - threadIdx.x) >> p.lanes_log2; pair < spikes << p.fan_log2;
         pair += blockDim.x >> p.lanes_log2) {
      const u32 k = pair & ((1 << p.fan_log2) - 1), neuron = fired.neurons[pair >> p.fan_log2];
      const uint2 origin = fired.strips[neuron / kStrip];
      const Population& population = trial.population(origin.x);
      if (k >= population.links) continue;
      const Link& link = trial.link(population.first_link + k);
      const u32 row = origin.y + neuron % kStrip - link.first;
      if (row >= link.count) continue;
      if (kHasRules && link.kind == LinkKind::kListed) {
        if (lane == 0) trial.list(link.at, link.mask, link.count).add(trial.now, row);
        continue;
      }
      // Traced offsets are unchecked, so they are clamped.
      const i32* offsets = link.indptr.of<i32>(trial.index) + row;
      const u32 first = max(__ldg(offsets), 0);
      const u32 end = min(u32(max(__ldg(offsets + 1), 0)), link.entries);
      const Outlet<Real> outlet(trial, link);
      if (end <= first + kLongestLocalRow) {
        deliver(trial, link, outlet, row, first + lane, end, lanes);
        continue;
      }
      prefetch(trial, link, first, end, lane, lanes);
      const u32 tasks = pieces(end - first, kTask);
      const u32 group = kAllLanes >> (kWarp - lanes) << (threadIdx.x % kWarp - lane);
      const u32 start = __shfl_sync(group, lane == 0 ? team.reserve(tasks) : 0, 0, lanes);
      for (u32 task = lane; task < tasks && start + task < p.queue_capacity; task += lanes) {
        const u32 from = first + task * kTask;
        trial.queue()[start + task] = {population.first_link + k, row, from,
                                       min(from + kTask, end)};
      }
    }
  }

  __device__ void drain(u32 tasks) const {
    const u32 lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp * p.team_size;
    for (u32 k = strip_number(threadIdx.x / kWarp); k < min(tasks, p.queue_capacity); k += warps) {
      const Task task = trial.queue()[k];
      const Link& link = trial.link(task.link);
      deliver(trial, link, Outlet<Real>(trial, link), task.row, task.first + lane, task.end, kWarp);
    }
  }

  __device__ void run() const {
    const u32 warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
    const u32 first_population = trial.population_of(strip_number(warp));
    const i32 steps = trial.integer(kStepsAt);
    u32 parity = 0;
    if (threadIdx.x == 0) fired.counts[0] = 0;
    const SharedWork<Real> work(trial, team.rank);
    load();
    if constexpr (kHasRules) work.for_each_rule(0, 0, [](Visitor<Real> own) { own.clear_lists(); });
    team.sync();
    if constexpr (kHasRules || kHasSchedules) {
      work.for_each_rule(trial.now - 1, 0, [](Visitor<Real> own) { own.list_history(); });
      if (steps > 0) work.schedule(trial.clock());
      team.sync();
    }
    for (i32 step = 0; step < steps; ++step, ++trial.now) {
      if constexpr (kHasSteps) {
        work.for_each_rule(trial.now - 1, step, [](Visitor<Real> own) { own.on_step(); });
        team.sync();
      }
      for (u32 base = 0; strip_number(base) < p.strips; base += warps, parity ^= 1) {
        if (base) __syncthreads();
        const u32 number = strip_number(base + warp);
        const u32 index = base ? trial.population_of(number) : first_population;
        const Neurons<Real, Width> mine = strip(base + warp, index, Cached == 2);
        const u32 bits = number < p.strips ? advance_strip(mine, index, fired.counts[parity]) : 0;
        __syncthreads();
        if (threadIdx.x == 0) fired.counts[parity ^ 1] = 0;
        for (u32 k = 0; number < p.strips && k < mine.population.probes; ++k)
          mine.record(trial.probe(mine.population.first_probe + k), bits, step);
        spread(fired.counts[parity]);
      }
      if (kHasSchedules && step + 1 < steps) work.schedule(trial.clock() + 1);
      if (const u32 tasks = team.sync(); tasks || kHasRules) {
        if constexpr (kHasRules)
          work.for_each_rule(trial.now, step + 1, [](Visitor<Real> own) { own.on_spikes(); });
        drain(tasks);
        team.sync();
      }
      if constexpr (kHasRules)
        if (work.sample(step + 1) && kHasSteps) team.sync();
    }
    store();
  }
};

// The arrays of a trial that is alone have constant addresses, which take no registers.
template <class Real, int Cached, int Width, int MostWarps, bool IsAlone>
__global__ __launch_bounds__(MostWarps* kWarp, 1) void simulate(const __grid_constant__ Run p) {
  extern __shared__ __align__(16) u64 tables[];
  __shared__ Barrier barrier;
  __shared__ Fired fired;
  Team team(p, barrier);
  Real* scalars = reinterpret_cast<Real*>(tables + p.table_words);
  auto* scales = reinterpret_cast<Scale<Real>*>(scalars + p.scalar_count);
  Real* cache = scalars + pieces(p.scalar_count + 2 * p.rings, 4) * 4;
  if constexpr (Cached > 0)
    for (u32 k = threadIdx.x; k < p.table_words; k += blockDim.x) tables[k] = p.tables[k];

  const u32 trials = IsAlone ? 1 : p.trials, teams = IsAlone ? 1 : gridDim.x / p.team_size;
  for (u32 index = IsAlone ? 0 : team.index; index < trials; index += teams) {
    Trial<Real> trial{p,
                      index,
                      p.tables,
                      p.scalars.of<Real>(index),
                      p.scales.of<Scale<Real>>(index),
                      p.scratch + team.index * p.team_bytes};
    trial.now = trial.integer(kClockAt);
    __syncthreads();
    if constexpr (Cached > 0) {
      for (u32 k = threadIdx.x; k < p.scalar_count; k += blockDim.x) scalars[k] = trial.scalars[k];
      for (u32 k = threadIdx.x; k < p.rings; k += blockDim.x) scales[k] = trial.scales[k];
      trial.tables = tables, trial.scalars = scalars, trial.scales = scales;
      __syncthreads();
    }
    Block<Real, Cached, Width>{p, trial, team, fired, cache}.run();
  }
}
