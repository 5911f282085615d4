// All the steps of a network in one launch, where every delay is two steps or more.
//
// A window is half of the least delay. In each, some warps take their neurons through all its steps
// and queue the spikes, while others deliver the queue of the window before. Then the team meets.
#include "sim/block.cuh"
#include "sim/shared_work.cuh"

// One of a strip's neurons, and a bit for each step of the window in which it fired.
struct Burst {
  u16 neuron, steps;
};

template <class Real, int Cached, int Width>
struct Windows : Block<Real, Cached, Width> {
  using Base = Block<Real, Cached, Width>;
  using Base::kStrip, Base::p, Base::strip_number, Base::team, Base::trial;

  Burst* bursts;  // this warp's

  __device__ Task* queue(u32 parity) const {
    return trial.queue() + u64(parity) * p.queue_capacity;
  }

  // Returns the steps in which each of this thread's neurons fired, in `kMostWindow` bits each.
  __device__ u64 advance_window(u32 local, u32 index, u32 step, u32 length) const {
    const u32 place = Cached == kAllVariables ? local : threadIdx.x / kWarp, now = trial.now;
    const Neurons<Real, Width> mine = this->strip(local, index, Cached >= kAllVariables, place);
    if (Cached == kCurrentVariables) this->move_strip(local, index, place, true);
    u64 steps = 0;
#pragma unroll 1
    for (u32 k = 0; k < length; ++k, ++trial.now) {
      const u32 bits = this->advance_strip(mine);
      if (kHasTraces || bits) {
        this->record(mine, bits, step + k);
        EACH_ELEMENT steps |= u64(bits >> i & 1) << (i * kMostWindow + k);
      }
    }
    trial.now = now;
    if (Cached == kCurrentVariables) this->move_strip(local, index, place, false);
    return steps;
  }

  // A lane takes one link of one neuron that fired.
  __device__ void enqueue(u32 local, u32 index, u64 steps, Task* to, bool is_urgent) const {
    if (!__any_sync(kAllLanes, steps != 0)) return;
    const Population& population = trial.population(index);
    const u32 lane = threadIdx.x % kWarp;
    u32 count = 0;
    EACH_ELEMENT {
      const u16 own = steps >> i * kMostWindow;
      const u32 fired = __ballot_sync(kAllLanes, own);
      if (own) bursts[count + __popc(fired & ((1u << lane) - 1))] = {u16(lane * Width + i), own};
      count += __popc(fired);
    }
    __syncwarp();
    for (u32 pair = lane; pair - lane < count << kFanLog2; pair += kWarp) {
      const u32 k = pair & ((1 << kFanLog2) - 1), number = population.first_link + k;
      const Burst burst = bursts[min(pair >> kFanLog2, count - 1)];
      const bool has_link = pair < count << kFanLog2 && k < population.links;
      const Link& link = trial.link(has_link ? number : 0);
      const u32 row =
          (strip_number(local) - population.first_strip) * kStrip + burst.neuron - link.first;
      const auto [first, end] =
          has_link && row < link.count ? entries_of(trial, link, row) : Entries{};
      const u32 tasks = end > first ? tasks_of(link, first, end) : 0;
      u32 through = tasks;
      for (u32 apart = 1; apart < kWarp; apart *= 2) {
        const u32 earlier = __shfl_up_sync(kAllLanes, through, apart);
        through += lane < apart ? 0 : earlier;
      }
      u32 start = lane == kWarp - 1 && through ? team.reserve(through) : 0;
      if (is_urgent && tasks) prefetch(trial, link, first, end, 0, 1);
      start = __shfl_sync(kAllLanes, start, kWarp - 1) + through - tasks;
      for (u32 task = 0; task < tasks && start + task < p.queue_capacity; ++task)
        to[start + task] = task_of(link, number, burst.steps, row, first, end, task);
    }
    __syncwarp();
  }

  // The spikes of a window that began in the step `since`. Warps that have no neurons do it, if
  // they are enough.
  __device__ void drain(const Task* from, u32 tasks, u32 since) const {
    const u32 warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp - p.first_draining_warp;
    if (warp < p.first_draining_warp) return;
    const u32 lanes = 1 << kLanesLog2, lane = threadIdx.x & (lanes - 1),
              apart = warps * p.team_size;
    const u32 group = threadIdx.x % kWarp >> kLanesLog2;
    for (u32 k = group * apart + strip_number(blockDim.x / kWarp - 1 - warp);
         k < min(tasks, p.queue_capacity); k += apart * (kWarp >> kLanesLog2)) {
      const Task task = from[k];
      const Link& link = trial.link(task.link);
      for (u32 rest = task.steps; rest; rest &= rest - 1) {
        const Outlet<Real> outlet(trial, link, since + __ffs(rest) - 1);
        deliver<kInFlight>(trial, link, outlet, task.row, task.first + lane, task.end, lanes);
      }
    }
  }

  __device__ void run() const {
    const u32 warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
    const u32 first_population = trial.population_of(strip_number(warp));
    const u32 steps = max(i32(trial.integer(kStepsAt)), 0);
    // A list of spikes has a ring of two slots.
    const u32 window = kHasSchedules ? 1 : min(u32(trial.integer(kLeastDelayAt)) / 2, kMostWindow);
    const SharedWork<Real> work(trial, team.rank);
    this->load();
    team.sync();
    if constexpr (kHasSchedules) {
      if (steps > 0) work.schedule(trial.clock());
      team.sync();
    }
    for (u32 step = 0, parity = 0, tasks = 0, since = 0; step < steps || tasks; parity ^= 1) {
      const u32 length = min(window, steps - step);
      drain(queue(parity ^ 1), tasks, since);
      for (u32 local = warp; length && strip_number(local) < p.strips; local += warps) {
        const u32 index = kHasRounds && local > warp ? trial.population_of(strip_number(local))
                                                     : first_population;
        enqueue(local, index, advance_window(local, index, step, length), queue(parity),
                window < 3);
        if (!kHasRounds) break;
      }
      if (kHasSchedules && step + 1 < steps) work.schedule(trial.clock() + 1);
      since = trial.now, trial.now += length, step += length;
      tasks = team.sync();
    }
    this->store();
  }
};

template <class Real, int Cached, int Width, int MostWarps, bool IsAlone>
__global__ __launch_bounds__(MostWarps* kWarp, 1) void windows(const __grid_constant__ Run p) {
  static_assert(kMostWindow == 8 * sizeof(Burst::steps) && Width * kMostWindow <= 64);
  __shared__ Burst bursts[MostWarps][Width * kWarp];
  for_each_trial<Real, Cached, Width, IsAlone>(
      p, true, [&](const Block<Real, Cached, Width>& block) {
        Windows<Real, Cached, Width>{block, bursts[threadIdx.x / kWarp]}.run();
      });
}
