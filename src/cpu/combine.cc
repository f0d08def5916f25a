// Combine: an expert's rank sums its rows for each (token, rank) pair, and the token's rank adds those sums.
#include "cpu/algorithms.h"
#include "cpu/combine_relay.h"
#include "cpu/token_sums.h"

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
  } else if (call.registeredAddresses != nullptr) {
    rows = call.registeredAddresses[reader] + call.registeredOffset;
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
    step.giveUp(FaultKind::kPlanNotReady, step.rank());
  }
  if (state.tokens > call.out.tokens) {
    step.giveUp(FaultKind::kPlanTokens, step.rank(), state.tokens, call.out.tokens);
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
  RingWriter writer(step, [&](int reader, uint32_t item, std::byte* record) {
    if (relayed && step.isRemote(reader)) return pairSums.fillForRelay(reader, item, record);
    pairSums.fill(reader, item, record);
    return true;
  });
  std::vector<Cursor> readersInPlace;
  for (int peer = 0; peer < step.ranks(); ++peer) {
    if (step.isRemote(peer)) {
      const Ring ring = relayed ? Ring::toRelay(step, peer, step.member())
                                : Ring::outbound(step, peer, step.link(peer).relayShare);
      writer.open(peer, ring, linkItems(call, peer));
    } else if (tailFor(step, call, peer).wide != 0) {
      readersInPlace.push_back({peer, 0, 1});
    } else if (peer != step.rank()) {
      writer.open(peer, Ring::ofPair(step, step.rank(), peer), pairSums.items(peer));
    }
  }
  if (call.common.half == Half::kFirst) return;

  awaitHeaders(step);
  TokenSums tokenSums(step, call, pairSums);
  RelaySums relaySums(step, call);
  step.pump([&](Round& round) {
    tokenSums.advance(round);
    writer.advance(round);
    relaySums.advance(round);
  });
  awaitReaders(step, std::move(readersInPlace));
}

}  // namespace epccl::cpu
