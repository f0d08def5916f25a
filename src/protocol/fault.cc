#include "protocol/fault.h"

#include <array>
#include <bit>

#include "base/error.h"
#include "epccl.h"

namespace epccl {
namespace {

template <size_t N>
std::string nameOf(const std::array<const char*, N>& names, uint64_t index) {
  return index < N ? names[index] : std::to_string(index);
}

constexpr std::array kOperations{"route", "dispatch", "combine", "all-to-all"};

constexpr std::array kBalancingCalls{"epcclAllToAllv", "epcclBalance", "epcclRebalance",
                                     "epcclCopyToReplicas", "epcclAddFromReplicas"};

std::string nameOf(Operation named) {
  const auto index = static_cast<uint32_t>(named);
  return named > Operation::kAllToAllv
             ? nameOf(kBalancingCalls, index - static_cast<uint32_t>(Operation::kAllToAllv))
             : nameOf(kOperations, index);
}

// Of a header whose flags are not known.
std::string kindOf(uint32_t operation) {
  return nameOf(kOperations, operation) +
         (operation == static_cast<uint32_t>(Operation::kAllToAllv) ? " or balancing" : "");
}

std::string both(const char* name, const auto& here, const auto& there) {
  return fmt::format("{}: {} here, {} there", name, here, there);
}

// One header word may hold several arguments; this names the one that differs.
std::string difference(Operation operation, int64_t field, uint32_t ours, uint32_t theirs) {
  if (operation >= Operation::kAllToAllv) {
    if (field == kFieldFlags)
      return both("the call", nameOf(kBalancingCalls, ours), nameOf(kBalancingCalls, theirs));
    if (field == kFieldHidden) return both("a tensor's count", ours, theirs);
    if (field == kFieldScaleCount) return both("tensorCount", ours, theirs);
    if (field == kFieldTopk) return both("spares", ours, theirs);
  }
  switch (field) {
    case kFieldOperation: return both("the operation", nameOf(operation), kindOf(theirs));
    case kFieldFlags: return both("flags", fmt::format("{:#x}", ours), fmt::format("{:#x}", theirs));
    case kFieldType: return both("type (an ncclDataType_t)", ours, theirs);
    case kFieldHidden: return both("hidden", ours, theirs);
    case kFieldScaleCount: return both("scaleCount (as given, or as quantize makes it)", ours, theirs);
    case kFieldScaleFormat:
      if ((ours ^ theirs) & 0xff00) return both("quantize", ours >> 8 & 0xff, theirs >> 8 & 0xff);
      if ((ours ^ theirs) >> 16) return both("scaleFormat", ours >> 16, theirs >> 16);
      return both("the size of scaleType", ours & 0xff, theirs & 0xff);
    case kFieldExperts:
      if ((ours ^ theirs) & 0xffff) return both("experts", ours & 0xffff, theirs & 0xffff);
      return both("localExperts", ours >> 16, theirs >> 16);
    case kFieldTopk: return both("topk", ours, theirs);
    case kFieldLayout:
      if ((ours ^ theirs) & 0xff) return both("layout", ours & 0xff, theirs & 0xff);
      return both("direct", ours >> 8, theirs >> 8);
    case kFieldRouting: return both("the plan, whose routing is that of step", ours, theirs);
    case kFieldPlacement: return "the placement table";
    default: return both("a header word", ours, theirs);
  }
}

std::string nameCounter(LateCounter late) {
  return fmt::format(
      "in->counters[{}], the counter of {}, to reach in->counterTarget", late.number - 1,
      late.expert < 0 ? "that block of rows" : fmt::format("rows of local expert {}", late.expert));
}

std::string awaited(int peer, LateCounter late) {
  if (late.number != 0) return nameCounter(late) + "; do the SM budgets leave its writer room to run?";
  if (peer == kProxyPeer)
    return "its rows to leave for other nodes; if the network is slow, raise EPCCL_TIMEOUT";
  if (peer < 0) return "its own thread blocks; is the SM budget free on this GPU?";
  return fmt::format("rank {}; if it is only slow, raise EPCCL_TIMEOUT", peer);
}

Error explain(const Fault& fault, LateCounter late = {}) {
  const int64_t a = fault.a;
  const int64_t b = fault.b;
  const std::string peer = fmt::format("rank {}", fault.peer);
  switch (fault.kind) {
    case FaultKind::kNone: break;
    case FaultKind::kBadId:
      return {ncclInvalidArgument,
              fmt::format("ids[{}] is {}, which is neither an expert nor -1; it was left unrouted", b, a)};
    case FaultKind::kBadPlacement:
      return {ncclInvalidArgument,
              fmt::format("placement[{}] is {}, which {}", b, a,
                          a < 0 ? "gives that expert no place" : "is not below ranks x localExperts")};
    case FaultKind::kBadTokenCount:
      return {ncclInvalidArgument,
              fmt::format("*deviceTokens is {}, not between 0 and tokens ({}); nothing was sent", a, b)};
    case FaultKind::kBadGlobalScale:
      return {
          ncclInvalidArgument,
          fmt::format(
              "*globalScale is {}, which is not positive and finite; the rows that this rank sent are wrong",
              std::bit_cast<float>(static_cast<uint32_t>(a)))};
    case FaultKind::kBadSendCounts:
      return {ncclInvalidArgument,
              a < 0 ? fmt::format("sendCounts holds {}; nothing was sent", a)
                    : fmt::format("sendCounts add up to {}, above sendCapacity {}; nothing was sent", a, b)};
    case FaultKind::kOverflow:
      return {ncclInvalidArgument,
              fmt::format("the demand is {} but the capacity ({}) is {}; the excess was dropped", a,
                          fault.operation == Operation::kAllToAllv ? "recvCapacity" : "out->capacity", b)};
    case FaultKind::kPlanOverflow:
      return {ncclInvalidArgument,
              fmt::format("{} tokens arrived but maxRecvTokens is {}; the excess was dropped", a, b)};
    case FaultKind::kRowsLost:
      return {
          ncclRemoteError,
          fmt::format("rank {} is gone, and part of what it sent is missing; the communicator goes on", a)};
    case FaultKind::kBadReplica:
      return {ncclInvalidArgument,
              fmt::format("table[{}] is {}, which is neither an expert nor -1; it was left out", b, a)};
    case FaultKind::kBadQuota:
      return {ncclInvalidArgument, fmt::format("quotas[{}] is {}; it counted as 0", b, a)};
    case FaultKind::kBadLoad:
      return {ncclInvalidArgument,
              fmt::format("load[{}] is {}, not between 0 and 2^40; it counted as the nearer of those", b, a)};
    case FaultKind::kSharedPlace:
      return {
          ncclInvalidArgument,
          fmt::format("placement[{}] is {}, which puts two experts in one place; this one has none", b, a)};
    case FaultKind::kOtherTable:
      return {
          ncclInvalidArgument,
          fmt::format("rank {} has another table of replicas or placement; those replicas were left out", a)};
    case FaultKind::kReplicaLost:
      return {
          ncclRemoteError,
          fmt::format("rank {} is gone, so the replica in table[{}] was not filled; set that to -1", a, b)};
    case FaultKind::kTimeout:
      return {ncclRemoteError, fmt::format("timed out after {:.3g} s waiting for {}",
                                           static_cast<double>(a) / 1e9, awaited(fault.peer, late))};
    case FaultKind::kMismatch: {
      const auto values = static_cast<uint64_t>(b);
      return {ncclInvalidUsage,
              fmt::format("{} disagrees on {}", peer,
                          difference(fault.operation, a, values >> 32, static_cast<uint32_t>(values)))};
    }
    case FaultKind::kOverlap:
      return {ncclInvalidUsage,
              "two calls on one communicator overlapped; order graph launches against its other calls"};
    case FaultKind::kPlanNotReady:
      return {ncclInvalidUsage,
              "the plan's memory holds no routing or dispatch to use; was a captured call never launched?"};
    case FaultKind::kPlanTokens:
      return {ncclInvalidUsage, fmt::format("the plan was routed with {} tokens, but tokens is {}", a, b)};
    case FaultKind::kAborted:
      return {ncclRemoteError, fault.peer >= 0 ? peer + " aborted" : "the communicator was aborted"};
    case FaultKind::kEvicted:
      return {ncclRemoteError, "this rank was evicted: " + peer + " has masked it and gone on without it"};
  }
  return {ncclInternalError, fmt::format("unknown fault {}", static_cast<uint32_t>(fault.kind))};
}

}  // namespace

std::string nameCall(int rank, Operation operation, uint32_t step) {
  return fmt::format("rank {}, {} at step {}", rank, nameOf(operation), step);
}

Error withLateCounter(const Error& error, LateCounter late) {
  if (late.number == 0) return error;
  return {error.code(), fmt::format("{}; this rank was waiting for {}", error.what(), nameCounter(late))};
}

Error describe(const Fault& fault, int rank, LateCounter late) {
  const Error what =
      fault.kind == FaultKind::kTimeout ? explain(fault, late) : withLateCounter(explain(fault), late);
  if (fault.peer == kNoStep)
    return {what.code(), fmt::format("rank {}, epcclReroute: {}", rank, what.what())};
  return {what.code(), nameCall(rank, fault.operation, fault.step) + ": " + what.what()};
}

Error describeEviction(int rank, int by) {
  const Error what = explain({.kind = FaultKind::kEvicted, .peer = by});
  return {what.code(), fmt::format("rank {}: {}", rank, what.what())};
}

}  // namespace epccl
