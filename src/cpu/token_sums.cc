#include "cpu/token_sums.h"

#include <cstring>

#include "cpu/routing/router.h"

namespace epccl::cpu {

TokenSums::TokenSums(Step& step, const CombineCall& call, const PairSums& own)
    : step_(step),
      call_(call),
      own_(own),
      kernels_(rowKernels(call.in.type)),
      stores_(call.plan.state->tokens, call.rowBytes),
      items_(int64_t{call.plan.state->tokens} * call.common.tiling.tiles) {
  suppliers_.reserve(step.ranks());
  for (int peer = 0; peer < step.ranks(); ++peer) {
    const HeaderTail header = headerOf(step, peer);
    const Supply supply = step.isAbsent(peer)   ? Supply::kMasked
                          : header.wide != 0    ? Supply::kInPlace
                          : peer == step.rank() ? Supply::kOwn
                                                : Supply::kRing;
    suppliers_.push_back({supply, header,
                          step.isRemote(peer) ? Ring::inbound(step, peer, step.link(peer).viaShare)
                                              : Ring::ofPair(step, peer, step.rank())});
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
    if (supplier.supply != Supply::kRing || supplier.ring.hasArrived(itemOf(part, tile))) continue;
    if (!step_.givesUpOn(part.supplier)) return part.supplier;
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
  kernels_.sum(static_cast<std::byte*>(call_.out.rows) + tile.offsetIn(tile.row), terms.sum(), tile.bytes,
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
    if (supplier.supply == Supply::kOwn) own_.fill(step_.rank(), item, ownRecord_);
    const std::byte* record = supplier.supply == Supply::kOwn ? ownRecord_ : supplier.ring.record(item);
    terms.add(record + step_.tiling().dataOffset);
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
    step_.requireAlive(peer);
    step_.post(peer, step_.map().header(step_.number(), step_.rank(), kFieldFinished), 1);
  }
}

}  // namespace epccl::cpu
