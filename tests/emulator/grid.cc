#include "emulator/grid.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "protocol/portable.h"

namespace epccl::emulator {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 * 1024 + 320;  // odd, so that the stacks' tops use all cache sets
constexpr size_t kSharedPages = roundUp<size_t>(kMaxSharedBytes, kPageBytes);

struct Sm {
  std::atomic<bool> busy;
  std::byte* stacks;
  std::byte* shared;
};

namespace {

using Clock = std::chrono::steady_clock;

std::mutex kernelsMutex;
std::map<std::pair<int, const void*>, uint32_t> allowedSharedBytes;  // by device and kernel
Sm sms[kMaxDevices][kSms];

void releaseIfComplete(Block& block, Barrier& barrier) {
  const int needed = barrier.threads == 0 ? block.liveWarps : barrier.threads / kWarpSize;
  if (barrier.warps == 0 || std::popcount(barrier.warps) < needed) return;
  for (Warp& warp : block.warps) {
    if ((barrier.warps >> warp.index & 1) != 0) warp.runnable = kFullMask;
  }
  barrier = {};
  finishStores(nullptr);
  noteProgress();
}

[[noreturn]] void runThread() {
  Grid& grid = *currentGrid;
  grid.body();
  Warp& warp = *grid.warp;
  if (warp.met != 0) misuse("exits while lanes %#x wait for it at %s", warp.met, warp.collective);
  if (!grid.running().vectorLoads.empty()) misuse("exits with vector loads that nothing awaits");
  warp.live &= ~(1U << grid.lane);
  if (warp.live == 0) {
    --warp.block->liveWarps;
    releaseIfComplete(*warp.block, warp.block->barriers[0]);
  }
  if (warp.block->liveWarps == 0 && std::ranges::any_of(warp.block->effects, [](const Effect& effect) {
        return effect.kind == Effect::kLoad || effect.kind == Effect::kBulkRead;
      })) {
    misuse("is its block's last, and exits while a copy still uses the shared memory");
  }
  noteProgress();
  suspend();
  std::abort();
}

// As on a GPU, a block waits for a free SM.
void tryToStart(Grid& grid, Block& block) {
  Sm* const sm = std::ranges::find_if(sms[grid.device], [](Sm& each) { return !each.busy.exchange(true); });
  if (sm == std::end(sms[grid.device])) return;
  if (sm->stacks == nullptr) {
    sm->stacks = mapGuarded(roundUp(kMaxThreads * kStackBytes, kPageBytes), PROT_READ | PROT_WRITE);
    sm->shared = mapGuarded(kSharedPages, PROT_READ | PROT_WRITE);
    if (sm->stacks == nullptr || sm->shared == nullptr) misuse("no memory for an SM");
  }
  block.sm = sm;
  block.shared = sm->shared + kSharedPages - roundUp(grid.shape.sharedBytes, 128U);  // an overrun faults
  std::memset(block.shared, kPoison, grid.shape.sharedBytes);
  block.liveWarps = grid.shape.threads / kWarpSize;
  block.warps.resize(block.liveWarps);
  const uint64_t firstRound = grid.round + grid.delay();
  std::byte* stackTop = sm->stacks;
  for (Warp& warp : block.warps) {
    warp.block = &block;
    warp.index = static_cast<int>(&warp - block.warps.data());
    warp.wakeRound = firstRound + grid.below(3);
    for (Lane& lane : warp.lanes) lane.fiber = makeFiber(stackTop += kStackBytes, runThread);
  }
  grid.progressed = true;
}

void runTurn(Grid& grid, Warp& warp) {
  // A warp that rests at least this often, and does nothing that others see, is taken to be spinning.
  constexpr uint32_t kLongestSpin = 256;

  warp.runnable |= std::exchange(warp.resting, 0);
  for (uint32_t lanes = warp.awaiting; lanes != 0; lanes &= lanes - 1) {
    const int lane = std::countr_zero(lanes);
    if (warp.lanes[lane].awaited->phase == warp.lanes[lane].parity) continue;
    warp.awaiting &= ~(1U << lane);
    warp.runnable |= 1U << lane;
  }

  const bool othersProgressed = std::exchange(grid.progressed, false);
  for (uint32_t passes = 1 + grid.below(48); passes != 0 && warp.runnable != 0; --passes) {
    const uint32_t lanes = warp.runnable;
    const uint32_t order = grid.below(kWarpSize);
    for (uint32_t turn = 0; turn < kWarpSize; ++turn) {
      if ((lanes >> (turn ^ order) & 1) != 0) resume(grid, warp, static_cast<int>(turn ^ order));
    }
    if (++warp.passesSinceRest > kLongestSpin) grid.progressed = true;
  }
  if (grid.progressed) warp.wakeRound = grid.round + grid.delay();
  grid.progressed |= othersProgressed;
}

// Returns whether any block is left.
bool runRound(Grid& grid, std::vector<Warp*>& order) {
  order.clear();
  bool unfinished = false;
  for (Block& block : grid.blocks) {
    if (block.finished) continue;
    if (block.sm == nullptr) tryToStart(grid, block);
    landDueEffects(grid, block);
    if (block.sm != nullptr && block.liveWarps == 0 && block.effects.empty()) {
      block.finished = true;
      block.sm->busy = false;
      continue;
    }
    unfinished = true;
    for (Warp& warp : block.warps) {
      if ((warp.runnable | warp.resting | warp.awaiting) == 0) continue;
      if (warp.wakeRound > grid.round) {
        grid.progressed = true;
      } else {
        order.push_back(&warp);
      }
    }
  }
  std::ranges::shuffle(order, grid.random);
  for (Warp* warp : order) runTurn(grid, *warp);
  ++grid.round;
  return unfinished;
}

bool isDeadlocked(const Grid& grid) {
  return std::ranges::all_of(grid.blocks, [](const Block& block) {
    return block.sm != nullptr && std::ranges::all_of(block.warps, [](const Warp& warp) {
             return (warp.runnable | warp.resting) == 0;
           });
  });
}

void runGrid(GridShape shape, int device, const std::function<void()>& body) {
  static const auto timeout = std::chrono::seconds(setting("EPCCL_TEST_STALL_SECONDS", 5));
  static std::atomic<uint64_t> nextSeed = setting("EPCCL_TEST_EMULATOR_SEED", 1) << 20;
  const uint64_t seed = nextSeed++;
  Grid grid{shape, body, seed, std::minstd_rand(std::mt19937_64(seed)() >> 33), device};
  grid.blocks.resize(shape.blocks);
  for (int index = 0; index < shape.blocks; ++index) grid.blocks[index].index = index;
  currentGrid = &grid;
  gridDim = {static_cast<unsigned>(shape.blocks), 1, 1};
  blockDim = {static_cast<unsigned>(shape.threads), 1, 1};

  // Other ranks need the cores, so a grid that only spins sleeps, the longer the more.
  constexpr int kPatientRounds = 4;
  std::vector<Warp*> order;
  int quietRounds = 0;
  Clock::time_point reportAt;
  while (runRound(grid, order)) {
    quietRounds = std::exchange(grid.progressed, false) ? 0 : quietRounds + 1;
    if (quietRounds < kPatientRounds) continue;
    if (quietRounds == kPatientRounds) reportAt = Clock::now() + timeout;
    if (isDeadlocked(grid) && quietRounds > kPatientRounds) {
      reportWaits(grid, "deadlock");
      std::abort();
    }
    if (Clock::now() > reportAt) {
      reportWaits(grid, "no progress for EPCCL_TEST_STALL_SECONDS");
      reportAt = Clock::time_point::max();
    }
    std::this_thread::sleep_for(std::chrono::microseconds(std::min(quietRounds * 10, 200)));
  }
  currentGrid = nullptr;
}

// Returns the warp's meeting, and whether this lane completes it.
std::pair<Meeting*, bool> join(const char* collective, int line, uint64_t value) {
  Grid& grid = *currentGrid;
  Warp& warp = *grid.warp;
  Meeting& meeting = warp.meetings[warp.generation % 2];
  if (warp.met == 0) {
    if (warp.live != kFullMask) misuse("calls %s, but lanes %#x have exited", collective, ~warp.live);
    warp.collective = collective;
    warp.line = line;
    meeting.ballot = 0;
  } else if (warp.line != line ||
             (warp.collective != collective && std::strcmp(warp.collective, collective) != 0)) {
    misuse("calls %s (%d), but lanes %#x wait at %s (%d)", collective, line, warp.met, warp.collective,
           warp.line);
  }
  meeting.values[grid.lane] = value;
  meeting.ballot |= uint32_t{value != 0} << grid.lane;
  warp.met |= 1U << grid.lane;
  if (warp.met != kFullMask) return {&meeting, false};
  warp.met = 0;
  ++warp.generation;
  return {&meeting, true};
}

}  // namespace

void resume(Grid& grid, Warp& warp, int lane) {
  warp.runnable &= ~(1U << lane);
  grid.warp = &warp;
  grid.lane = lane;
  threadIdx.x = warp.index * kWarpSize + lane;
  blockIdx.x = warp.block->index;
  epcclSwitchFiber(&grid.scheduler, warp.lanes[lane].fiber);
  grid.warp = nullptr;
}

void suspend() {
  Grid& grid = *currentGrid;
  epcclSwitchFiber(&grid.running().fiber, grid.scheduler);
  while (grid.trace != nullptr) [[unlikely]] {
      *grid.trace = backtraceHere();
      epcclSwitchFiber(&grid.running().fiber, grid.scheduler);
    }
}

std::byte* blockSharedMemory() { return currentGrid->warp->block->shared; }

void noteProgress() { currentGrid->progressed = true; }

void rest() {
  Grid& grid = *currentGrid;
  grid.warp->resting |= 1U << grid.lane;
  grid.warp->passesSinceRest = 0;
  suspend();
}

void interleave() {
  Grid& grid = *currentGrid;
  if (grid.below(4) != 0) return;
  grid.warp->runnable |= 1U << grid.lane;
  suspend();
}

const Meeting& meet(const char* collective, int line, uint32_t mask, uint64_t value) {
  if (mask != kFullMask) misuse("calls %s with the mask %#x; only full masks are emulated", collective, mask);
  const auto [meeting, complete] = join(collective, line, value);
  if (complete) currentGrid->warp->runnable = kFullMask;
  suspend();
  return *meeting;
}

bool voteAtBarrier(int barrier, int threads, bool vote) {
  static thread_local std::set<std::pair<unsigned, int>> voted;  // a kernel's fibers share one thread
  const std::pair where(blockIdx.x, barrier);
  syncBarrier(barrier, threads);
  if (vote) voted.insert(where);
  syncBarrier(barrier, threads);
  const bool any = voted.contains(where);
  syncBarrier(barrier, threads);
  voted.erase(where);
  return any;
}

void syncBarrier(int barrier, int threads) {
  Warp& warp = *currentGrid->warp;
  if (barrier < 0 || barrier >= std::ssize(warp.block->barriers) || threads % kWarpSize != 0) {
    misuse("names barrier %d for %d threads", barrier, threads);
  }
  if (join("barrier", barrier, 0).second) {
    Barrier& state = warp.block->barriers[barrier];
    if (state.warps != 0 && state.threads != threads) {
      misuse("joins barrier %d for %d threads, but others did for %d", barrier, threads, state.threads);
    }
    state.threads = threads;
    state.warps |= 1U << warp.index;
    releaseIfComplete(*warp.block, state);
  }
  suspend();
}

cudaError_t allowSharedBytes(const void* kernel, uint32_t sharedBytes) {
  if (sharedBytes > kMaxSharedBytes) return cudaErrorInvalidValue;
  reportCrashes();
  const std::lock_guard lock(kernelsMutex);
  allowedSharedBytes[{currentDevice(), kernel}] = sharedBytes;
  return cudaSuccess;
}

cudaError_t launchGrid(const void* kernel, GridShape shape, cudaStream_t stream, std::function<void()> body) {
  if (shape.blocks < 1 || shape.threads < 1 || shape.threads > kMaxThreads ||
      shape.threads % kWarpSize != 0) {
    return cudaErrorInvalidConfiguration;
  }
  const int device = currentDevice();
  {
    const std::lock_guard lock(kernelsMutex);
    const auto allowed = allowedSharedBytes.find({device, kernel});
    if (allowed == allowedSharedBytes.end()) return cudaErrorInvalidDeviceFunction;  // it would load lazily
    if (shape.sharedBytes > allowed->second) return cudaErrorInvalidValue;
  }
  return enqueue(stream, [shape, device, body = std::move(body)] { runGrid(shape, device, body); });
}

}  // namespace epccl::emulator
