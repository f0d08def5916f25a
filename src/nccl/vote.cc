#include "nccl/vote.h"

#include <map>
#include <vector>

#include "base/rank_list.h"

namespace epccl::nccl {
namespace {

std::string objection(const Ballot& ballot, int rank, int ranks) {
  switch (ballot.state) {
    case Ballot::State::kSwitchedOff: return "reuse is switched off";
    case Ballot::State::kNull: return "no communicator";
    case Ballot::State::kNoLibrary: return "libnccl.so.2 is not loaded";
    case Ballot::State::kUnhealthy: return "it is in NCCL state " + std::to_string(ballot.error);
    case Ballot::State::kLive: break;
  }
  if (ballot.ranks != ranks) return "its size is " + std::to_string(ballot.ranks);
  if (ballot.rank != rank) return "its rank differs";
  if (ballot.device != ballot.engineDevice) return "it is on another device";
  return "";
}

}  // namespace

Verdict countVotes(std::span<const Ballot> ballots) {
  const int ranks = static_cast<int>(ballots.size());
  std::map<std::string, std::vector<int>> objectors;
  for (int rank = 0; rank < ranks; ++rank) {
    const std::string reason = objection(ballots[rank], rank, ranks);
    if (!reason.empty()) objectors[reason].push_back(rank);
  }
  Verdict verdict{objectors.empty(), ""};
  for (const auto& [reason, who] : objectors) {
    if (!verdict.objections.empty()) verdict.objections += "; ";
    verdict.objections.append(listRanks(who)).append(": ").append(reason);
  }
  return verdict;
}

}  // namespace epccl::nccl
