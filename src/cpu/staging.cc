#include "cpu/staging.h"

#include "cpu/routing/router.h"

namespace epccl::cpu {
namespace {

// A token's items are numbered for each destination too.
uint32_t pairItem(const SlotRoute& route, int64_t item, const Tiling& tiling) {
  return route.pairIndex * tiling.tiles + static_cast<uint32_t>(item % tiling.tiles);
}

}  // namespace

Staging::Staging(Step& step, const DispatchCall& call)
    : step_(step),
      call_(call),
      tiling_(call.common.tiling),
      records_(step, call),
      items_(int64_t{call.plan.state->tokens} * tiling_.tiles) {}

std::byte* Staging::recordOf(int64_t item) const {
  return step_.ring(step_.rank()) + item % tiling_.depth * tiling_.recordBytes;
}

bool Staging::isPulled(const SlotRoute& route) const {
  const int reader = rankOf(route.target);
  return route.isLast && reader != step_.rank() && !step_.isRemote(reader);
}

void Staging::fillRing() {
  staged_ = min<int64_t>(items_, tiling_.depth);
  if (call_.common.half == Half::kSecond) return;
  for (int64_t item = 0; item < staged_; ++item) stage(item);
}

void Staging::advance(const Delivery& delivery, Round& round) {
  // Own rows go first, which frees their cell. Once they have caught up, each follows its staging at once,
  // while the row is in cache.
  if (delivered_ == staged_ && staged_ < items_) {
    // Items leave in order and the ring is no deeper than a mailbox, so the mailbox entries are free too.
    if (const int reader = awaitedReader(staged_ - tiling_.depth); reader != Round::kNobody) {
      round.await(reader);
      return;
    }
    stage(staged_++);
  }
  if (delivered_ == items_) return;
  deliverOwn(delivered_++, delivery);
  round.progressed = true;
  if (delivered_ < items_) round.await(step_.rank());
}

int Staging::awaitedReader(int64_t item) const {
  for (const SlotRoute& route : routesOf(call_.plan, item / tiling_.tiles)) {
    if (!isPulled(route)) continue;
    const int reader = rankOf(route.target);
    const uint32_t number = pairItem(route, item, tiling_);
    const uint64_t credit = step_.peek(step_.map().credit(step_.number(), reader, number));
    if (!isCredited(credit, step_.number(), number) && !step_.givesUpOn(reader)) return reader;
  }
  return Round::kNobody;
}

void Staging::stage(int64_t item) {
  const int64_t token = item / tiling_.tiles;
  const auto tile = static_cast<uint32_t>(item % tiling_.tiles);
  const std::span routes = routesOf(call_.plan, token);
  bool stays = false;
  bool leaves = false;
  for (const SlotRoute& route : routes) {
    stays |= rankOf(route.target) == step_.rank();
    leaves |= isPulled(route);
  }
  if (leaves) {
    records_.write(token, tile, recordOf(item));
  } else if (stays) {
    records_.writeForSelf(token, tile, recordOf(item));
  }

  for (const SlotRoute& route : routes) {
    if (!isPulled(route) || step_.isEvicted(rankOf(route.target))) continue;
    const uint32_t number = pairItem(route, item, tiling_);
    step_.post(rankOf(route.target), step_.map().ready(step_.number(), step_.rank(), number),
               readyValue(number, item % tiling_.depth));
  }
}

void Staging::deliverOwn(int64_t item, const Delivery& delivery) const {
  const int64_t token = item / tiling_.tiles;
  for (const SlotRoute& route : routesOf(call_.plan, token)) {
    if (!route.isLast || rankOf(route.target) != step_.rank()) continue;
    const std::byte* record = recordOf(item);
    const std::byte* data = records_.dataOf(token, item % tiling_.tiles, record);
    delivery.deliver(step_.rank(), pairItem(route, item, tiling_), record, data);
  }
}

}  // namespace epccl::cpu
