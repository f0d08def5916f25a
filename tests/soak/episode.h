// An episode is the life of one communicator, whose ranks are processes. All of it follows from one seed.
#pragma once

#include <array>
#include <chrono>

#include "support/rank.h"

namespace epccl::soak {

// Of the worker processes, which outlast episodes. The first is never killed, so that it shows any growth.
inline constexpr int kWorkers = 5;
inline constexpr int kNobody = -1;

// What becomes of an episode's victim. One that aborts does so from a second thread.
enum class Fate { kNoVictim, kKilled, kAborts };

struct Episode {
  static Episode draw(uint64_t seed, int64_t steps, Fate fate, epcclDevice_t device);
  [[nodiscard]] std::string describe() const;
  [[nodiscard]] std::vector<int> nodes() const { return {nodeOfRank.begin(), nodeOfRank.begin() + ranks}; }
  [[nodiscard]] int rankOf(int worker) const { return (worker + rotation) % ranks; }

  uint64_t seed;
  int64_t steps;  // and with a victim, as many more as it takes to end it
  epcclDevice_t device;
  int ranks;  // the first so many workers
  int rotation;
  int64_t ringBytes;
  uint32_t firstStep;
  int64_t splitTokens;
  std::array<int, kWorkers> nodeOfRank;
  int64_t linkRingBytes;
  bool masking;
  int victim;  // a worker
  bool killsInCreation;
  bool aborts;
};

struct Resources {
  static Resources measure(bool onGpu);
  [[nodiscard]] std::string describe() const;

  int64_t descriptors;
  int64_t threads;
  int64_t sharedMappings;
  int64_t heapBytes;
  int64_t freeGpuBytes;  // of the whole GPU
};

// What a supervisor and its workers share.
struct Control {
  struct Worker {
    std::atomic<uint32_t> finished;  // the latest `started` that it has dealt with; 0 while it starts up
    std::atomic<int64_t> round;      // the latest that it has begun, from 1
    std::atomic<int64_t> checkedSteps;
    std::atomic<int64_t> noticedAt;  // the victim's end; 0: not yet
    Resources first;
    Resources latest;
  };

  Episode episode;
  std::atomic<uint32_t> started;  // counts episodes, from 2
  std::atomic<bool> over;
  std::atomic<bool> hasId;
  std::atomic<int64_t> killedAt;  // or told to abort
  test::Board board;
  std::array<Worker, kWorkers> workers;
};

inline int64_t nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

// The body of a worker process; returns its exit status.
int work(Control& control, int worker, epcclDevice_t device);

}  // namespace epccl::soak
