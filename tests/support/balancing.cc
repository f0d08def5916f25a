#include "support/balancing.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace epccl::test {
namespace {

constexpr int64_t kEarlierLoad = 1000;

template <class T>
void setAll(Buffer& buffer, const std::vector<T>& values) {
  for (size_t index = 0; index < values.size(); ++index) buffer.setInteger(index, values[index]);
}

std::vector<int32_t> acceptAll(Buffer& buffer) {
  std::vector<int32_t> values(buffer.rows());
  for (int64_t index = 0; index < buffer.rows(); ++index) values[index] = buffer.foundAt<int32_t>(index);
  setAll(buffer, values);
  return values;
}

}  // namespace

reference::Replicas randomReplicas(reference::Random& random, int ranks, int mostExperts, int mostSpares) {
  reference::Replicas replicas{ranks, static_cast<int>(random.between(1, mostExperts)),
                               static_cast<int>(random.between(0, mostSpares))};
  if (random.chance(0.4)) {
    replicas.localExperts += static_cast<int>(random.between(0, 2));
    std::vector<int32_t>& places = replicas.placement;
    places.resize(static_cast<size_t>(ranks) * replicas.localExperts);
    std::iota(places.begin(), places.end(), 0);
    for (int64_t index = 1; index < std::ssize(places); ++index)
      std::swap(places[index], places[random.between(0, index)]);
    places.resize(replicas.experts);
  }
  const int64_t popular = random.between(1, replicas.experts);
  for (int32_t& entry : replicas.table)
    entry = random.chance(0.2) ? -1 : static_cast<int32_t>(random.between(0, popular - 1));
  return replicas;
}

ReplicaTables::ReplicaTables(Block& block, const reference::Replicas& replicas, bool hasQuotas)
    : placement_(block.add("placement", ncclInt32, std::ssize(replicas.placement))),
      table_(block.add("table", ncclInt32, std::ssize(replicas.table))),
      quotas_(block.add("quotas", ncclInt32, hasQuotas ? replicas.places() : 0)) {}

epcclReplicas_t ReplicaTables::load(const reference::Replicas& replicas, int sms) {
  setAll(placement_, replicas.placement);
  setAll(table_, replicas.table);
  setAll(quotas_, replicas.quotas);
  epcclReplicas_t in = EPCCL_REPLICAS_INITIALIZER;
  in.experts = replicas.experts;
  in.localExperts = replicas.placement.empty() ? 0 : replicas.localExperts;
  in.spares = replicas.spares;
  in.sms = sms;
  in.placement = placement_.address<int32_t>();
  in.table = table_.address<int32_t>();
  in.quotas = quotas_.address<int32_t>();
  return in;
}

void ReplicaTables::accept(reference::Replicas& replicas) {
  replicas.table = acceptAll(table_);
  replicas.quotas = acceptAll(quotas_);
}

Placing::Placing(Rank& rank, reference::Replicas given, const reference::Batch& batch, int topk,
                 const PlacingOptions& options)
    : replicas(std::move(given)),
      rank_(rank),
      options_(options),
      block_(rank.engine),
      tables_(block_, replicas, true),
      deviceTokens_(block_.add("deviceTokens", ncclInt32, options.tokenRoom >= 0 ? 1 : 0)),
      ids_(block_.add("ids", options.idType, std::max(batch.tokens, options.tokenRoom), topk)),
      places_(block_.add("places", options.idType, ids_.rows(), topk)),
      load_(block_.add("load", ncclInt64, replicas.experts)) {
  load(batch);
  slots.tokens = ids_.rows();
  slots.deviceTokens = deviceTokens_.address<int32_t>();
  slots.ids = ids_.address();
  slots.idType = options.idType;
  slots.topk = topk;
  slots.places = places_.address();
  slots.load = load_.address<int64_t>();
}

void Placing::load(const reference::Batch& batch) {
  batch_ = batch;
  block_.reset();
  in = tables_.load(replicas, options_.sms);
  deviceTokens_.setInteger(0, batch.tokens);
  setAll(ids_, batch.ids);
  setAll(load_, std::vector(replicas.experts, kEarlierLoad));
  block_.upload();
}

void Placing::balance() {
  rank_.launched(epcclBalance(&in, &slots, rank_.comm, rank_.stream), "epcclBalance");
}

void Placing::reroute() {
  epcclReplicas_t given = in;
  if (replicas.quotas.empty()) given.quotas = nullptr;
  rank_.launched(epcclReroute(&given, &slots, rank_.comm, rank_.stream), "epcclReroute");
}

void Placing::rebalance(const std::vector<int64_t>& loads) {
  load(batch_);
  setAll(load_, loads);
  block_.upload();
  rank_.launched(epcclRebalance(&in, slots.load, rank_.comm, rank_.stream), "epcclRebalance");
}

// No rank holds an expert twice, and only places that hold one have a quota.
void Placing::acceptPlan() {
  block_.download();
  tables_.accept(replicas);
  for (const int32_t entry : replicas.table) REQUIRE(entry >= -1 && entry < replicas.experts);
  std::vector<int32_t> unclaimed = replicas.quotas;
  for (int expert = 0; expert < replicas.experts; ++expert) {
    std::vector<bool> holds(replicas.ranks);
    for (const int place : replicas.placesOf(expert)) {
      REQUIRE(!holds[replicas.rankAt(place)] && replicas.quotas[place] >= 0);
      holds[replicas.rankAt(place)] = true;
      unclaimed[place] = 0;
    }
  }
  REQUIRE(unclaimed == std::vector<int32_t>(unclaimed.size()));
}

void Placing::expectLoad() {
  const std::vector<int64_t> loads = reference::loadsOf(replicas.experts, {batch_});
  for (int expert = 0; expert < replicas.experts; ++expert)
    load_.setInteger(expert, kEarlierLoad + loads[expert]);
}

std::vector<reference::Batch> Placing::checkBalance(const std::vector<reference::Batch>& batches) {
  acceptPlan();
  const std::vector<int64_t> loads = reference::loadsOf(replicas.experts, batches);
  for (int expert = 0; expert < replicas.experts; ++expert) {
    int64_t sum = 0;
    for (const int place : replicas.placesOf(expert)) sum += replicas.quotas[place];
    REQUIRE_EQ(sum, replicas.homeOf(expert) >= 0 ? loads[expert] : 0);
  }
  std::vector<reference::Batch> placed = reference::fillQuotas(replicas, batches);
  setAll(places_, placed[rank_.id].ids);
  expectLoad();
  block_.verify("epcclBalance");
  return placed;
}

void Placing::checkRebalance() {
  acceptPlan();
  block_.verify("epcclRebalance");
}

// Each place gets its share, rounded up or down, and an expert's slots take its places in order.
void Placing::checkReroute(const std::vector<int>& nodeOfRank) {
  block_.download();
  reference::Replicas dealt = replicas;
  dealt.quotas.assign(replicas.places(), 0);
  for (int64_t slot = 0; slot < std::ssize(batch_.ids); ++slot) {
    const int64_t place =
        options_.idType == ncclInt64 ? places_.foundAt<int64_t>(slot) : places_.foundAt<int32_t>(slot);
    if (place >= 0 && place < replicas.places()) ++dealt.quotas[place];
  }
  setAll(places_, reference::fillQuotas(dealt, {batch_}).front().ids);
  expectLoad();
  block_.verify("epcclReroute");

  const std::vector<double> shares = reference::sharesOf(replicas, rank_.id, nodeOfRank);
  const std::vector<int64_t> loads = reference::loadsOf(replicas.experts, {batch_});
  for (int expert = 0; expert < replicas.experts; ++expert) {
    for (const int place : replicas.placesOf(expert)) {
      const double owed = shares[place] * static_cast<double>(loads[expert]);
      REQUIRE(std::abs(dealt.quotas[place] - owed) < (owed > 0 ? 1.001 : 0.5));
    }
  }
}

int64_t Placing::busiestQuota() const {
  std::vector<int64_t> loads(replicas.ranks);
  for (int place = 0; place < replicas.places(); ++place)
    loads[replicas.rankAt(place)] += replicas.quotas[place];
  return std::ranges::max(loads);
}

void requireSameOnAllRanks(Rank& rank, const std::vector<int32_t>& values) {
  uint64_t hash = 0;
  for (const int32_t value : values) hash = reference::mix({hash, static_cast<uint64_t>(value)});
  const auto ours = static_cast<int64_t>(hash >> 16);
  REQUIRE_EQ(rank.sumOverRanks(ours), ours * rank.ranks);
}

}  // namespace epccl::test
