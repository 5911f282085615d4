// All the steps of a network in one launch, where a spike may act in the very next step.
//
// A warp advances a strip of neurons. Its block then delivers the short rows of those that fired,
// and queues the others. After a barrier, the team shares out any tasks and the edges of rules, and
// has another. Rules that visit every edge do so before the neurons, with a barrier of their own.
#include "sim/block.cuh"
#include "sim/shared_work.cuh"

// The spikes of a block's current strips. It has room for all of their neurons.
struct Fired {
  u16 neurons[kMostWarps * kWarp * kMostWidth];
  uint2 strips[kMostWarps];  // each warp's population and first neuron
  u32 counts[2];             // which alternate, so that one can be reset
};

template <class Real, int Cached, int Width>
struct Stepper : Block<Real, Cached, Width> {
  using Base = Block<Real, Cached, Width>;
  using Base::kStrip, Base::p, Base::strip_number, Base::team, Base::trial;

  Fired& fired;

  __device__ u32 advance_and_list(const Neurons<Real, Width>& mine, u32 index, u32& count) const {
    if (threadIdx.x % kWarp == 0) fired.strips[threadIdx.x / kWarp] = {index, mine.first};
    const u32 bits = this->advance_strip(mine);
    for (u32 rest = bits; rest; rest &= rest - 1)
      fired.neurons[atomicAdd(&count, 1)] = threadIdx.x * Width + __ffs(rest) - 1;
    return bits;
  }

  // A group of lanes takes one link of one spike. The last warps go first: they may have no strip.
  __device__ void spread(u32 spikes, u32 base, u32 step) const {
    const u32 lanes = 1 << kLanesLog2, lane = threadIdx.x & (lanes - 1);
    for (u32 pair = (blockDim.x - 1 - threadIdx.x) >> kLanesLog2; pair < spikes << kFanLog2;
         pair += blockDim.x >> kLanesLog2) {
      const u32 k = pair & ((1 << kFanLog2) - 1), neuron = fired.neurons[pair >> kFanLog2];
      const uint2 origin = fired.strips[neuron / kStrip];
      const Population& population = trial.population(origin.x);
      if (k >= population.links) continue;
      const Link& link = trial.link(first_of(population.first_link) + k);
      const u32 row = origin.y + neuron % kStrip - link.first;
      if (row >= link.count) continue;
      if constexpr (kHasRules) {
        if (link.kind == LinkKind::kListed || link.kind == LinkKind::kRuled) {
          const Visitor<Real> own{
              trial, trial.rule(kRules == 1 ? 0 : link.ring), trial.now, step + 1, lane, lanes};
          if (kHasLocalRules && link.kind == LinkKind::kRuled && own.try_row(row)) continue;
          if (lane == 0) trial.list(link.at, link.mask, link.count).add(trial.now, row);
          // An empty task has the team share out the listed rows.
          if (!kHasSharedRules && lane == 0)
            if (const u32 place = team.reserve(1); place < p.queue_capacity)
              trial.queue()[place] = {u16(population.first_link + k)};
          continue;
        }
      }
      const auto [first, end] =
          this->entries(link, row, base + neuron / kStrip, k, neuron % kStrip);
      const Outlet<Real> outlet(trial, link, trial.now);
      if (end <= first + kLongestLocalRow) {
        deliver(trial, link, outlet, row, first + lane, end, lanes);
        continue;
      }
      prefetch(trial, link, first, end, lane, lanes);
      if (lane >= kWarp) continue;
      const u32 tasks = tasks_of(link, first, end), some = min(lanes, kWarp);
      const u32 group = kAllLanes >> (kWarp - some) << (threadIdx.x % kWarp - lane);
      const u32 start = __shfl_sync(group, lane == 0 ? team.reserve(tasks) : 0, 0, some);
      for (u32 task = lane; task < tasks && start + task < p.queue_capacity; task += some)
        trial.queue()[start + task] =
            task_of(link, population.first_link + k, 1, row, first, end, task);
    }
  }

  __device__ void drain(u32 tasks) const {
    const u32 lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp * p.team_size;
    for (u32 k = strip_number(threadIdx.x / kWarp); k < min(tasks, p.queue_capacity); k += warps) {
      const Task task = trial.queue()[k];
      if (kHasLocalRules && !task.steps) continue;
      const Link& link = trial.link(task.link);
      deliver(trial, link, Outlet<Real>(trial, link, trial.now), task.row, task.first + lane,
              task.end, kWarp);
    }
  }

  __device__ void run() const {
    const u32 warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
    const u32 first_population = trial.population_of(strip_number(warp));
    const i32 steps = trial.integer(kStepsAt);
    u32 parity = 0;
    if (threadIdx.x == 0) fired.counts[0] = 0;
    const SharedWork<Real> work(trial, team.rank);
    this->load();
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
      for (u32 base = 0; (kHasRounds || !base) && strip_number(base) < p.strips;
           base += kHasRounds ? warps : 1, parity ^= 1) {
        if (base) __syncthreads();
        const u32 number = strip_number(base + warp);
        const u32 index = base ? trial.population_of(number) : first_population;
        const Neurons<Real, Width> mine =
            this->strip(base + warp, index, Cached == kAllVariables, base + warp);
        const u32 bits =
            number < p.strips ? advance_and_list(mine, index, fired.counts[parity]) : 0;
        __syncthreads();
        if (threadIdx.x == 0) fired.counts[parity ^ 1] = 0;
        if (number < p.strips) this->record(mine, bits, step);
        spread(fired.counts[parity], base, step);
      }
      if (kHasSchedules && step + 1 < steps) work.schedule(trial.clock() + 1);
      if (const u32 tasks = team.sync(); tasks || kHasSharedRules) {
        if constexpr (kHasRules)
          work.for_each_rule(trial.now, step + 1, [](Visitor<Real> own) { own.on_spikes(); });
        drain(tasks);
        team.sync();
        if constexpr (kHasLocalRules && !kHasSharedRules)
          work.for_each_rule(trial.now, 0, [](Visitor<Real> own) { own.clear_list(0); });
      }
      if constexpr (kHasRules)
        if (work.sample(step + 1) && (kHasSteps || kHasLocalRules)) team.sync();
    }
    this->store();
  }
};

template <class Real, int Cached, int Width, int MostWarps, bool IsAlone>
__global__ __launch_bounds__(MostWarps* kWarp, 1) void simulate(const __grid_constant__ Run p) {
  __shared__ Fired fired;
  for_each_trial<Real, Cached, Width, IsAlone>(p, false,
                                               [&](const Block<Real, Cached, Width>& block) {
                                                 Stepper<Real, Cached, Width>{block, fired}.run();
                                               });
}
