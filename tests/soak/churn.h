// The soak of membership: ranks serve checked steps without end, while a supervisor stops, kills, cuts off,
// readmits, replaces, adds and suspends them.
#pragma once

#include "soak/episode.h"

namespace epccl::soak {

using RankBits = uint32_t;
inline constexpr RankBits kAllRanks = (1U << kWorkers) - 1;
inline constexpr RankBits kFarRanks = 0b11000;  // in the second namespace, where a job has two

struct Churn {
  enum class Order : uint8_t { kNone, kSuspend, kEnd };

  // The life of one communicator.
  struct Job {
    uint64_t seed;
    int firstRanks;
    std::array<int, kWorkers> nodeOfRank;
    bool spansNamespaces;
    int64_t ringBytes;
    double timeoutSeconds;
  };
  struct Worker {
    std::atomic<int64_t> rounds;       // that it has finished as a member
    std::atomic<RankBits> mask;        // of the latest
    std::atomic<int64_t> toldAt;       // that it was evicted
    std::atomic<int64_t> suspensions;  // that it has begun
    std::atomic<int64_t> requests;     // for admission, likewise
    std::atomic<int64_t> lives;        // processes that have been started for it
    epcclUniqueId token;               // once it has served
  };

  Job job;
  std::atomic<bool> hasId;
  std::atomic<int> sponsor;       // whose token a new process takes; kNobody: it helps to create
  std::atomic<RankBits> victims;  // the only ranks that may be out, or fail
  std::atomic<bool> mayReturn;
  std::atomic<bool> upsetsSetUp;  // a victim goes while ranks set themselves up, which may fail an admission
  std::atomic<Order> order;
  std::array<std::atomic<uint64_t>, 16>
      orders;                  // round << 8 | Order, as the first rank to get there found it
  std::atomic<int64_t> round;  // for those who come in
  std::atomic<int64_t> checkedSteps;
  std::atomic<int64_t> repeatedSteps;
  std::atomic<int64_t> flaggedCalls;  // of Echo
  test::Board board;
  std::array<Worker, kWorkers> workers;
};

// The body of a worker process; returns its exit status.
int serve(Churn& churn, int rank, epcclDevice_t device);

}  // namespace epccl::soak
