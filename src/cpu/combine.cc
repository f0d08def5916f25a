// Combine: an expert's rank sums its rows for each (token, rank) pair, and the token's rank adds those sums.
#include <cstring>

#include "cpu/algorithms.h"
#include "cpu/channel/peer_memory.h"
#include "cpu/channel/proxy.h"
#include "cpu/combine_relay.h"
#include "cpu/routing/router.h"
#include "cpu/rows/combine_rows.h"
#include "cpu/rows/counter_watch.h"
#include "cpu/step/header_exchange.h"

namespace epccl::cpu {
namespace {

// Tells `reader` where it finds its rows, if it can read them where they lie.
HeaderTail tailFor(const Step& step, const CombineCall& call, int reader) {
  const PlanView& plan = call.plan;
  HeaderTail header{.routing = plan.state->routingStep, .placement = plan.state->placement};
  if (!call.readableInPlace || step.isRemote(reader)) return header;
  uint64_t rows = 0;
  if (reader == step.rank()) {
    rows = reinterpret_cast<uintptr_t>(call.in.rows);
  } else if (call.registeredRows.exists()) {
    rows = call.registeredRows.addressFor(reader);
  }
  if (rows == 0) return header;
  const int32_t first = min(plan.rankOffsets[reader], plan.state->keptTokens);
  header.count = min(plan.rankOffsets[reader + 1], plan.state->keptTokens) - first;
  header.wide = rows + first * call.rowBytes;
  return header;
}

void checkPlan(Step& step, const CombineCall& call) {
  const PlanState& state = *call.plan.state;
  if (state.routedCookie != call.plan.cookie || state.dispatchedCookie != call.plan.cookie) {
    step.faults().giveUp(FaultKind::kPlanNotReady, step.rank());
  }
  if (state.tokens > call.out.tokens) {
    step.faults().giveUp(FaultKind::kPlanTokens, step.rank(), state.tokens, call.out.tokens);
  }
}

// The tokens' side: adds the sums of this node's ranks and of the links to other nodes.
class TokenSums {
 public:
  // The headers must have arrived.
  TokenSums(Step& step, const CombineCall& call, const PairSums& own, CounterWatch& counters);

  // The next tile, if all its terms are there.
  void advance(Round& round);

 private:
  // Where the sums of a rank, or of the link to it, are found. Those of a masked rank are zero.
  enum class Supply { kRing, kInPlace, kOwn, kMasked };
  struct Supplier {
    Supply supply;
    HeaderTail header;
    Ring ring;
  };
  // One term of a token's sum.
  struct Part {
    int supplier;
    uint32_t index;  // among this rank's tokens for it
  };

  int supplierOf(const SlotRoute& route) const;
  std::span<const Part> findParts(int64_t token);
  uint32_t itemOf(const Part& part, const CombineTile& tile) const {
    return part.index * step_.tiling().tiles + tile.index;
  }
  int awaitedPeer(std::span<const Part> parts, const CombineTile& tile);
  void sum(std::span<const Part> parts, const CombineTile& tile);
  void add(const Part& part, const CombineTile& tile, Terms& terms);
  float* gradsOf(const CombineTile& tile) const;
  void takeGrads(int supplier, const CombineTile& tile, const std::byte* record) const;
  void finishReading() const;

  Step& step_;
  const CombineCall& call_;
  const PairSums& own_;
  CounterWatch& counters_;
  const SumFormat format_;
  const OutputStores stores_;
  const int64_t items_;
  int64_t next_ = 0;
  std::vector<Supplier> suppliers_;  // [R]
  std::array<Part, EPCCL_MAX_TOPK> parts_;
  alignas(64) std::byte ownRecord_[EPCCL_MAX_TOPK * sizeof(float) + kMaxTileBytes];  // bypasses the ring
};

TokenSums::TokenSums(Step& step, const CombineCall& call, const PairSums& own, CounterWatch& counters)
    : step_(step),
      call_(call),
      own_(own),
      counters_(counters),
      format_(call),
      stores_(call.plan.state->tokens, call.rowBytes),
      items_(int64_t{call.plan.state->tokens} * call.common.tiling.tiles) {
  suppliers_.reserve(step.ranks());
  for (int peer = 0; peer < step.ranks(); ++peer) {
    const HeaderTail header = headerOf(step, peer);
    const Supply supply = step.membership().isAbsent(peer) ? Supply::kMasked
                          : header.wide != 0               ? Supply::kInPlace
                          : peer == step.rank()            ? Supply::kOwn
                                                           : Supply::kRing;
    suppliers_.push_back({supply, header,
                          step.isRemote(peer) ? inboundRing(step, peer, step.link(peer).viaShare)
                                              : pairRing(step, peer, step.rank())});
  }
  if (items_ == 0) finishReading();
}

void TokenSums::advance(Round& round) {
  if (next_ == items_) return;
  const CombineTile tile(call_, next_);
  const std::span parts = findParts(tile.row);
  if (const int peer = awaitedPeer(parts, tile); peer != Round::kNobody) {
    round.await(peer);
    return;
  }
  sum(parts, tile);
  round.progressed = true;
  ++next_ < items_ ? round.await(step_.rank()) : finishReading();
}

int TokenSums::supplierOf(const SlotRoute& route) const {
  const int rank = rankOf(route.target);
  return rank >= 0 && step_.isRemote(rank) ? step_.link(rank).via : rank;
}

// In the order of each supplier's last slot.
std::span<const TokenSums::Part> TokenSums::findParts(int64_t token) {
  const std::span routes = routesOf(call_.plan, token);
  size_t count = 0;
  for (size_t slot = 0; slot < routes.size(); ++slot) {
    const SlotRoute& route = routes[slot];
    if (!route.isLast) continue;
    const int32_t index =
        step_.isRemote(rankOf(route.target)) ? linkIndicesOf(call_.plan, token)[slot] : route.pairIndex;
    if (index >= 0) parts_[count++] = {supplierOf(route), static_cast<uint32_t>(index)};
  }
  return {parts_.data(), count};
}

int TokenSums::awaitedPeer(std::span<const Part> parts, const CombineTile& tile) {
  for (const Part& part : parts) {
    Supplier& supplier = suppliers_[part.supplier];
    if (supplier.supply == Supply::kOwn && !counters_.hasRows(own_.pairOf(step_.rank(), itemOf(part, tile))))
      return step_.rank();
    if (supplier.supply != Supply::kRing || supplier.ring.hasArrived(itemOf(part, tile))) continue;
    if (!step_.membership().givesUpOn(part.supplier)) return part.supplier;
    supplier.supply = Supply::kMasked;
  }
  return Round::kNobody;
}

void TokenSums::sum(std::span<const Part> parts, const CombineTile& tile) {
  if (float* grads = gradsOf(tile)) std::memset(grads, 0, call_.plan.topk * sizeof(float));
  Terms terms;
  for (const void* bias : call_.out.biases) {
    if (bias != nullptr) terms.add(tile.in(bias, tile.row));
  }
  for (const Part& part : parts) add(part, tile, terms);
  format_.add(static_cast<std::byte*>(call_.out.rows) + tile.offsetIn(tile.row), terms.sum(), tile.bytes,
              stores_.kind());
  for (const Part& part : parts) {
    const Supplier& supplier = suppliers_[part.supplier];
    if (supplier.supply == Supply::kRing) supplier.ring.release(itemOf(part, tile));
  }
}

void TokenSums::add(const Part& part, const CombineTile& tile, Terms& terms) {
  const Supplier& supplier = suppliers_[part.supplier];
  if (supplier.supply == Supply::kMasked) return terms.addZero();
  if (supplier.supply == Supply::kInPlace) {
    if (part.index >= supplier.header.count) return terms.addZero();
    terms.add(tile.in(reinterpret_cast<const void*>(supplier.header.wide), part.index));
  } else {
    const uint32_t item = itemOf(part, tile);
    if (supplier.supply == Supply::kOwn) own_.fill(own_.pairOf(step_.rank(), item), item, ownRecord_);
    const std::byte* record = supplier.supply == Supply::kOwn ? ownRecord_ : supplier.ring.record(item);
    terms.add(format_.termOf(record));
    takeGrads(part.supplier, tile, record);
  }
  if (part.supplier == step_.rank() || tile.index != 0) return;
  step_.countPeerRow();
  if (step_.isRemote(part.supplier)) step_.countNetRow();
}

float* TokenSums::gradsOf(const CombineTile& tile) const {
  if (call_.out.weightGrads == nullptr || tile.index != 0) return nullptr;
  return call_.out.weightGrads + tile.row * call_.plan.topk;
}

void TokenSums::takeGrads(int supplier, const CombineTile& tile, const std::byte* record) const {
  float* grads = gradsOf(tile);
  if (grads == nullptr) return;
  const std::span routes = routesOf(call_.plan, tile.row);
  for (size_t slot = 0; slot < routes.size(); ++slot) {
    if (supplierOf(routes[slot]) == supplier) grads[slot] = reinterpret_cast<const float*>(record)[slot];
  }
}

void TokenSums::finishReading() const {
  for (int peer = 0; peer < step_.ranks(); ++peer) {
    if (suppliers_[peer].supply != Supply::kInPlace) continue;
    step_.membership().requireAlive(peer);
    step_.post(peer, step_.map().header(step_.number(), step_.rank(), kFieldFinished), 1);
  }
}

// The caller may overwrite its rows as soon as the call returns.
void awaitReaders(Step& step, std::vector<Cursor> readers) {
  step.pump([&](Round& round) {
    advanceEach(step, readers, round, [&](const Cursor& reader) {
      const Signals header = step.signals(step.rank(), step.map().header(step.number(), reader.peer, 0));
      return header.arrived(kFieldFinished) ? Round::kNobody : reader.peer;
    });
  });
}

}  // namespace

void runCombine(Step& step, const CombineCall& call) {
  checkPlan(step, call);
  if (call.common.half != Half::kSecond) {
    sendHeaders(step, [&](int peer) -> OutgoingHeader {
      return {.tail = tailFor(step, call, peer),
              .linkItems = step.link(peer).relay == step.rank() ? linkItems(call, peer) : 0};
    });
  }

  const PairSums pairSums(call);
  const bool relayed = step.map().spansNodes() && !step.isAlone();
  const auto pairOf = [&](int reader, uint32_t item) {
    return relayed && step.isRemote(reader) ? pairSums.relayedPairOf(reader, item)
                                            : pairSums.pairOf(reader, item);
  };
  CounterWatch counters(step, call);
  RingWriter writer(
      step,
      [&](int reader, uint32_t item, std::byte* record) {
        const int64_t pair = pairOf(reader, item);
        if (pair >= 0) pairSums.fill(pair, item, record);
        return pair >= 0;
      },
      [&](int reader, uint32_t item) {
        return call.in.counters == nullptr || counters.hasRows(pairOf(reader, item));
      });
  std::vector<Cursor> readersInPlace;
  for (int peer = 0; peer < step.ranks(); ++peer) {
    if (step.isRemote(peer)) {
      const Ring ring = relayed ? ringToRelay(step, peer, step.member())
                                : outboundRing(step, peer, step.link(peer).relayShare);
      writer.open(peer, ring, linkItems(call, peer));
    } else if (tailFor(step, call, peer).wide != 0) {
      readersInPlace.push_back({peer, 0, 1});
    } else if (peer != step.rank()) {
      writer.open(peer, pairRing(step, step.rank(), peer), pairSums.items(peer));
    }
  }
  if (call.common.half == Half::kFirst) {
    return step.pump([&](Round& round) {
      writer.advanceDeferred(round);
      counters.endRound();
    });
  }

  awaitHeaders(step);
  TokenSums tokenSums(step, call, pairSums, counters);
  CombineRelay relay(step, call);
  step.pump([&](Round& round) {
    tokenSums.advance(round);
    writer.advance(round);
    relay.advance(round);
    counters.endRound();
  });
  awaitReaders(step, std::move(readersInPlace));
}

}  // namespace epccl::cpu
