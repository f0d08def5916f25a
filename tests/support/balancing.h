// One rank's calls that balance, with their buffers and the checks of all that they write.
#pragma once

#include <vector>

#include "reference/balancing.h"
#include "reference/workload.h"
#include "support/block.h"
#include "support/rank.h"

namespace epccl::test {

// Owners in order or anywhere, and any experts in the spare places, twice on a rank or beside their owner
// too.
reference::Replicas randomReplicas(reference::Random& random, int ranks, int mostExperts, int mostSpares);

// The buffers of an epcclReplicas_t.
class ReplicaTables {
 public:
  ReplicaTables(Block& block, const reference::Replicas& replicas, bool hasQuotas);
  epcclReplicas_t load(const reference::Replicas& replicas, int sms);  // between the block's reset and upload
  void accept(reference::Replicas& replicas);  // takes the table and quotas as the block has found them

 private:
  Buffer &placement_, &table_, &quotas_;
};

struct PlacingOptions {
  ncclDataType_t idType = ncclInt64;
  int sms = 0;
  int64_t tokenRoom = -1;  // if given, T; the token count is then in memory
};

// epcclBalance, epcclRebalance and epcclReroute.
class Placing {
 public:
  Placing(Rank& rank, reference::Replicas given, const reference::Batch& batch, int topk,
          const PlacingOptions& options = {});

  void load(const reference::Batch& batch);  // and the tables as they are in `replicas`
  void balance();
  void reroute();
  void rebalance(const std::vector<int64_t>& loads);

  // Once the call has finished. The batches of lost ranks are empty. These two leave the plan in `replicas`.
  std::vector<reference::Batch> checkBalance(const std::vector<reference::Batch>& batches);
  void checkRebalance();
  void checkReroute(const std::vector<int>& nodeOfRank);

  int64_t busiestQuota() const;

  reference::Replicas replicas;
  epcclReplicas_t in{};
  epcclSlots_t slots = EPCCL_SLOTS_INITIALIZER;

 private:
  void acceptPlan();
  void expectLoad();

  Rank& rank_;
  const PlacingOptions options_;
  reference::Batch batch_;
  Block block_;
  ReplicaTables tables_;
  Buffer &deviceTokens_, &ids_, &places_, &load_;
};

// Throws unless all ranks give the same.
void requireSameOnAllRanks(Rank& rank, const std::vector<int32_t>& values);

}  // namespace epccl::test
