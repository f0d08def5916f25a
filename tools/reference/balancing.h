// Replicas and quotas, worked out with all ranks' ids in view.
#pragma once

#include "reference/routing.h"

namespace epccl::reference {

// An epcclReplicas_t whose tables are sound.
struct Replicas {
  int ranks = 1;
  int experts = 1;
  int spares = 0;
  int localExperts = (experts + ranks - 1) / ranks;
  std::vector<int32_t> placement;  // empty: in order
  std::vector<int32_t> table = std::vector<int32_t>(static_cast<size_t>(ranks) * spares, -1);
  std::vector<int32_t> quotas;  // empty: none

  int placesARank() const { return localExperts + spares; }
  int places() const { return ranks * placesARank(); }
  int rankAt(int place) const { return place / placesARank(); }
  int placeOfEntry(int entry) const { return entry / spares * placesARank() + localExperts + entry % spares; }
  int homeOf(int expert) const;                 // -1 if it has none
  std::vector<int> placesOf(int expert) const;  // its home, then its replicas in the table's order
};

// [E] slots of all batches.
std::vector<int64_t> loadsOf(int experts, const std::vector<Batch>& batches);

// The batches with places for ids, as epcclBalance promises them. A row that no quota takes gets `places()`.
std::vector<Batch> fillQuotas(const Replicas& replicas, std::vector<Batch> batches);

// [places] the part of its expert's rows that epcclReroute on `rank` owes each place. `nodeOfRank` is -1 for
// a rank that is masked.
std::vector<double> sharesOf(const Replicas& replicas, int rank, const std::vector<int>& nodeOfRank);

// The least that the busiest rank can get with these replicas. It tries every set of ranks.
double leastBusiestLoad(const Replicas& replicas, const std::vector<int64_t>& loads);

// sum += term, rounded to a summable type.
void addElements(void* sum, const void* term, ncclDataType_t type, int64_t count);

}  // namespace epccl::reference
