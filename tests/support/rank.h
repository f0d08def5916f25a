// What a test's body is given on each rank.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <string>

#include "reference/routing.h"
#include "support/engine.h"
#include "support/require.h"

namespace epccl::test {

// What the ranks of one test share, be they threads or processes.
struct Board {
  epcclUniqueId id;
  std::atomic<uint32_t> arrived;
  std::atomic<uint32_t> generation;
  std::atomic<uint32_t> failures;
  std::atomic<uint32_t> heartbeat;
  std::atomic<int64_t> total;
};

// Thrown in the other ranks once one has failed.
struct Abandoned {};

class Rank {
 public:
  Rank(int id, int ranks, Board& board, Engine& engine, const epcclConfig_t& config);

  const int id;
  const int ranks;
  const bool onGpu;
  const epcclConfig_t config;  // config.sms is this rank's share of the GPU
  Engine& engine;
  cudaStream_t stream;
  epcclComm_t comm = nullptr;
  reference::Nodes nodes;  // a Plan or Combine takes the routing that this says when it is made

  int nodeCount() const;
  void barrier();
  int64_t sumOverRanks(int64_t value);
  epcclCommStats_t stats();  // waits first
  // All ranks call this together; `action` runs while no rank has work in flight.
  void quietly(const std::function<void()>& action);
  // For a further communicator of all ranks, whose creation and destruction are quiet.
  epcclUniqueId newId();

  void lag(int milliseconds);

  // Takes what a collective call returned.
  void launched(ncclResult_t result, const char* call);
  // Waits for this rank's calls, none of which may have failed.
  void wait();
  // Runs `calls` and waits for them: the engine must find this error while they run.
  void expectReport(ncclResult_t code, Words words, const std::function<void()>& calls);

  // Says what the rank is doing, for the message of a failure.
  void note(std::string text);
  std::string status() const;

 private:
  Board& board_;
  bool expectingReport_ = false;
  ncclResult_t returned_ = ncclSuccess;
  mutable std::mutex mutex_;
  std::string note_;
  std::atomic<const char*> latestCall_ = "none";
  std::atomic<std::chrono::steady_clock::time_point> latestReturn_ = std::chrono::steady_clock::now();
};

}  // namespace epccl::test
