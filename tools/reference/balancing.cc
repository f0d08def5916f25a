#include "reference/balancing.h"

#include <algorithm>
#include <bit>
#include <map>

#include "reference/numbers.h"

namespace epccl::reference {

int Replicas::homeOf(int expert) const {
  if (!placement.empty()) {
    const int place = placement[expert];
    return place < 0 ? -1 : place / localExperts * placesARank() + place % localExperts;
  }
  for (int rank = 0;; ++rank) {
    const int owned = experts / ranks + (rank < experts % ranks ? 1 : 0);
    if (expert < owned) return rank * placesARank() + expert;
    expert -= owned;
  }
}

std::vector<int> Replicas::placesOf(int expert) const {
  if (homeOf(expert) < 0) return {};
  std::vector<int> found{homeOf(expert)};
  for (int entry = 0; entry < std::ssize(table); ++entry) {
    if (table[entry] == expert) found.push_back(placeOfEntry(entry));
  }
  return found;
}

std::vector<int64_t> loadsOf(int experts, const std::vector<Batch>& batches) {
  std::vector<int64_t> loads(experts);
  for (const Batch& batch : batches) {
    for (const int64_t id : batch.ids) {
      if (id >= 0 && id < experts) ++loads[id];
    }
  }
  return loads;
}

std::vector<Batch> fillQuotas(const Replicas& replicas, std::vector<Batch> batches) {
  std::vector<std::vector<int>> placesOf(replicas.experts);
  for (int expert = 0; expert < replicas.experts; ++expert) placesOf[expert] = replicas.placesOf(expert);
  std::vector<int32_t> left = replicas.quotas;
  const auto take = [&](int64_t id) {
    if (id < 0 || id >= replicas.experts || placesOf[id].empty()) return -1;
    for (const int place : placesOf[id]) {
      if (left[place]-- > 0) return place;
    }
    return replicas.places();
  };
  for (Batch& batch : batches) std::ranges::transform(batch.ids, batch.ids.begin(), take);
  return batches;
}

std::vector<double> sharesOf(const Replicas& replicas, int rank, const std::vector<int>& nodeOfRank) {
  const auto nodeAt = [&](int place) { return nodeOfRank[replicas.rankAt(place)]; };
  const auto wantedBy = [&](int node) {
    return static_cast<double>(std::ranges::count(nodeOfRank, node)) /
           static_cast<double>(replicas.ranks - std::ranges::count(nodeOfRank, -1));
  };
  std::vector<double> shares(replicas.places());
  for (int expert = 0; expert < replicas.experts; ++expert) {
    std::vector<int> places = replicas.placesOf(expert);
    std::erase_if(places, [&](int place) { return nodeAt(place) < 0; });
    if (places.empty() && replicas.homeOf(expert) >= 0) shares[replicas.homeOf(expert)] = 1;

    double whole = 0;
    for (const int place : places) whole += replicas.quotas.empty() ? 0 : replicas.quotas[place];
    const auto partOf = [&](int place) {
      return whole > 0 ? replicas.quotas[place] / whole : 1 / static_cast<double>(places.size());
    };
    std::map<int, double> offered;
    for (const int place : places) offered[nodeAt(place)] += partOf(place);
    const auto leftOverIn = [&](int node) { return std::max(offered.at(node) - wantedBy(node), 0.0); };
    double leftOver = 0;
    for (const auto& entry : offered) leftOver += leftOverIn(entry.first);

    const int own = nodeOfRank[rank];
    const double staying = std::min(offered[own] / wantedBy(own), 1.0);
    for (const int place : places) {
      const int node = nodeAt(place);
      const double toNode =
          node == own ? staying : (1 - staying) * leftOverIn(node) / std::max(leftOver, 1e-12);
      shares[place] = partOf(place) > 0 ? toNode * partOf(place) / offered[node] : 0;
    }
  }
  return shares;
}

// A set of ranks must take all the rows of the experts that have no place outside it.
double leastBusiestLoad(const Replicas& replicas, const std::vector<int64_t>& loads) {
  std::vector<uint32_t> ranksOf(replicas.experts);
  for (int expert = 0; expert < replicas.experts; ++expert) {
    for (const int place : replicas.placesOf(expert)) ranksOf[expert] |= 1U << replicas.rankAt(place);
  }
  double least = 0;
  for (uint32_t set = 1; set < 1U << replicas.ranks; ++set) {
    int64_t confined = 0;
    for (int expert = 0; expert < replicas.experts; ++expert)
      confined += ranksOf[expert] != 0 && (ranksOf[expert] & ~set) == 0 ? loads[expert] : 0;
    least = std::max(least, static_cast<double>(confined) / std::popcount(set));
  }
  return least;
}

void addElements(void* sum, const void* term, ncclDataType_t type, int64_t count) {
  std::vector<float> sums(count);
  std::vector<float> terms(count);
  toFloats(sum, type, sums);
  toFloats(term, type, terms);
  for (int64_t index = 0; index < count; ++index) sums[index] += terms[index];
  fromFloats(sums, type, sum);
}

}  // namespace epccl::reference
