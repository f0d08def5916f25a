// Whether the ranks borrow the caller's NCCL communicator. Pure, so every rank reaches the same verdict.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace epccl::nccl {

// What one rank found out about its NCCL communicator, by local queries alone.
struct Ballot {
  enum class State : int32_t { kSwitchedOff, kNull, kNoLibrary, kUnhealthy, kLive };
  State state = State::kNull;
  int32_t error = 0;  // an ncclResult_t, if unhealthy
  // If live:
  int32_t ranks = 0;
  int32_t rank = 0;
  int32_t device = 0;
  int32_t engineDevice = 0;
};

struct Verdict {
  bool reuse;
  std::string objections;  // the ranks that said no, grouped by reason
};

// `ballots` is indexed by rank.
Verdict countVotes(std::span<const Ballot> ballots);

}  // namespace epccl::nccl
