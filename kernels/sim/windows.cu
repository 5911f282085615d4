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
    if (kHasRounds) mine.prefetch_sums(length);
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

  // Each lane has a whole row, or none. The warp cuts them up together.
  __device__ void write_tasks(Task row, Task* to) const {
    const u32 lane = threadIdx.x % kWarp;
    const u32 tasks = row.end > row.first ? tasks_of(trial.link(row.link), row.first, row.end) : 0;
    u32 through = tasks;
    for (u32 apart = 1; apart < kWarp; apart *= 2) {
      const u32 earlier = __shfl_up_sync(kAllLanes, through, apart);
      through += lane < apart ? 0 : earlier;
    }
    const u32 total = __shfl_sync(kAllLanes, through, kWarp - 1);
    const u32 start = lane == 0 && total ? team.reserve(total) : 0;
#pragma unroll 1
    for (u32 k = lane; k - lane < total; k += kWarp) {
      u32 owner = 0;
      for (u32 apart = kWarp / 2; apart; apart /= 2)
        owner += __shfl_sync(kAllLanes, through, owner + apart - 1) <= k ? apart : 0;
      const auto of_owner = [&](u32 value) { return __shfl_sync(kAllLanes, value, owner); };
      const u32 number = of_owner(row.link);
      const Task task =
          task_of(trial.link(number), number, of_owner(row.steps), of_owner(row.row),
                  of_owner(row.first), of_owner(row.end), k - of_owner(through - tasks));
      const u32 place = __shfl_sync(kAllLanes, start, 0) + k;
      if (k < total && place < p.queue_capacity) to[place] = task;
    }
  }

  // A lane takes one link of one neuron that fired.
  __device__ void enqueue(u32 local, u32 index, u64 steps, Task* to) const {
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
      const u32 k = pair & ((1 << kFanLog2) - 1);
      const Burst burst = bursts[min(pair >> kFanLog2, count - 1)];
      const bool has_link = pair < count << kFanLog2 && k < population.links;
      const u32 number = has_link ? population.first_link + k : 0;
      const Link& link = trial.link(number);
      const u32 row =
          (strip_number(local) - population.first_strip) * kStrip + burst.neuron - link.first;
      const auto [first, end] = has_link && row < link.count
                                    ? this->entries(link, row, local, k, burst.neuron)
                                    : Entries{};
      write_tasks({u16(number), burst.steps, row, first, end}, to);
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
        deliver(trial, link, outlet, task.row, task.first + lane, task.end, lanes);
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
        enqueue(local, index, advance_window(local, index, step, length), queue(parity));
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
