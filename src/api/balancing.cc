// The calls that choose replicas, route to them, and move their weights and gradients.
#include <algorithm>
#include <vector>

#include "api/arguments.h"
#include "api/entry.h"
#include "protocol/balancing/calls.h"

namespace epccl::api {
namespace {

// What all these calls have. Each then adds its own.
struct ReplicasCall {
  comm::Communicator& communicator;
  Buffers buffers;
  CallCommon common;
  Replicas replicas;
};

ReplicasCall readReplicas(Balancing kind, const epcclReplicas_t* given, epcclComm_t comm,
                          cudaStream_t stream) {
  comm::Communicator& communicator = communicatorOf(comm);
  communicator.status().check();
  if (kind != Balancing::kReroute) communicator.inFlightCalls().checkRoom();

  epcclReplicas_t in = readStruct<epcclReplicas_t>(given, EPCCL_REPLICAS_INITIALIZER, "replicas");
  const int ranks = communicator.ranks();
  const int mostPlaces = EPCCL_MAX_EXPERTS / ranks;
  constexpr const char* kWhy = "the places of all ranks are at most EPCCL_MAX_EXPERTS";
  checkRange(in.experts, 1, int64_t{mostPlaces} * ranks, "replicas->experts", kWhy);
  const int fewestLocal = ceilDiv(in.experts, ranks);
  if (in.localExperts == 0) in.localExperts = fewestLocal;
  checkRange(in.localExperts, fewestLocal, mostPlaces, "replicas->localExperts", kWhy);
  checkRange(in.spares, 0, mostPlaces - in.localExperts, "replicas->spares", kWhy);
  checkRange(in.sms, 0, kMaxIndex, "replicas->sms");
  const Buffers buffers(communicator.engine(), stream);
  buffers.allow(in.placement, true, "replicas->placement");
  buffers.need(in.table, in.spares > 0, "replicas->table");
  buffers.allow(in.quotas, true, "replicas->quotas");

  CallCommon common{.half = Half::kWhole, .sms = in.sms};
  common.fields[kFieldOperation] = static_cast<uint32_t>(Operation::kAllToAllv);
  common.fields[kFieldFlags] = static_cast<uint32_t>(kind);
  common.fields[kFieldExperts] = in.experts | in.localExperts << 16;
  common.fields[kFieldTopk] = in.spares;
  return {communicator,
          buffers,
          common,
          {ranks, in.experts, in.localExperts, in.spares,
           Placement<uint32_t>::make(in.experts, in.localExperts, ranks), in.placement, in.table, in.quotas}};
}

// A rank's loads go to each peer as one item.
BalanceCall startBalance(const ReplicasCall& from) {
  BalanceCall call{.common = from.common, .replicas = from.replicas};
  if (call.isLocal()) return call;
  const WorkspaceMap& map = from.communicator.map();
  constexpr int64_t kLoadBytes = sizeof(uint32_t);
  checkRange(call.replicas.experts, 1, tileAllToAll(map).tileBytes / kLoadBytes, "replicas->experts",
             "with this many ranks");
  call.common.tiling = tileCombine(map, call.replicas.experts * kLoadBytes, 0, false, NetPath::kDirect);
  return call;
}

void placeSlots(const ReplicasCall& from, const epcclSlots_t* given, cudaStream_t stream) {
  epcclSlots_t slots = readStruct<epcclSlots_t>(given, EPCCL_SLOTS_INITIALIZER, "slots");
  const int idBytes = idTypeBytes(slots.idType, "slots->idType");
  checkRange(slots.topk, 1, EPCCL_MAX_TOPK, "slots->topk");
  checkRange(slots.tokens, 0, std::min(kMaxBalancedSlots, kMaxIndex / from.replicas.ranks) / slots.topk,
             "slots->tokens", "times topk below 2^26, and that times the ranks below 2^31");
  from.buffers.need(slots.ids, slots.tokens > 0, "slots->ids", idBytes);
  from.buffers.need(slots.places, slots.tokens > 0, "slots->places", idBytes);
  from.buffers.allow(slots.deviceTokens, true, "slots->deviceTokens");
  from.buffers.allow(slots.load, true, "slots->load");
  const int64_t bytes = slots.tokens * slots.topk * idBytes;
  checkApart(slots.ids, bytes, slots.places, bytes, "slots->ids and slots->places");

  BalanceCall call = startBalance(from);
  call.in = {
      .tokens = slots.tokens, .deviceTokens = slots.deviceTokens, .ids = slots.ids, .idType = slots.idType};
  call.topk = slots.topk;
  call.places = slots.places;
  call.addedLoad = slots.load;
  from.communicator.balance(call, stream);
}

// Without a placement table, a rank with fewer experts than places needs memory only for those.
int ownedExperts(const Replicas& replicas, int rank) {
  return replicas.placement != nullptr ? replicas.localExperts : replicas.owners.expertsOf(rank);
}

ReplicaTransferCall readTensor(const ReplicasCall& from, const epcclExpertTensor_t& given) {
  epcclExpertTensor_t tensor;
  std::memcpy(&tensor, &given, sizeof tensor);  // its type may be no value of the enum
  ReplicaTransferCall call{.common = from.common, .replicas = from.replicas};
  const int elementBytes = typeBytes(tensor.type, "type");
  if (call.adds() && !isSummable(tensor.type))
    fail(ncclInvalidArgument, "type must be ncclBfloat16, ncclFloat16 or ncclFloat32");
  checkRange(tensor.count, 1, kMaxIndex / elementBytes, "count", "an expert's tensor is below 2 GiB");
  call.expertBytes = tensor.count * elementBytes;
  const int64_t ownedBytes = ownedExperts(call.replicas, from.communicator.rank()) * call.expertBytes;
  const int64_t spareBytes = call.replicas.spares * call.expertBytes;
  from.buffers.need(tensor.owned, ownedBytes > 0, "owned", elementBytes);
  from.buffers.need(tensor.spare, spareBytes > 0, "spare", elementBytes);
  checkApart(tensor.owned, ownedBytes, tensor.spare, spareBytes, "owned and spare");

  call.owned = static_cast<std::byte*>(tensor.owned);
  call.spare = static_cast<std::byte*>(tensor.spare);
  call.type = tensor.type;
  call.registeredSpare = from.communicator.registry().find(tensor.spare, spareBytes);
  call.common.fields[kFieldType] = tensor.type;
  call.common.fields[kFieldHidden] = tensor.count;
  call.common.tiling = tileCombine(from.communicator.map(), call.expertBytes, 0, false, NetPath::kDirect);
  return call;
}

// All tensors are checked before any moves.
void transferTensors(ReplicasCall from, const int32_t* held, const epcclExpertTensor_t* tensors, int count,
                     cudaStream_t stream) {
  checkRange(count, 1, kMaxIndex, "tensorCount");
  required(tensors, "tensors");
  from.buffers.allow(held, from.replicas.spares > 0, "held");
  from.common.fields[kFieldScaleCount] = count;
  std::vector<ReplicaTransferCall> calls;
  for (int index = 0; index < count; ++index) {
    try {
      calls.push_back(readTensor(from, tensors[index]));
      calls.back().held = held;
    } catch (const Error& error) {
      fail(error.code(), "tensors[{}]: {}", index, error.what());
    }
  }
  from.communicator.transfer(calls, stream);
}

}  // namespace
}  // namespace epccl::api

using namespace epccl;
using namespace epccl::api;

ncclResult_t epcclBalance(const epcclReplicas_t* replicas, const epcclSlots_t* slots, epcclComm_t comm,
                          cudaStream_t stream) {
  return enterCollective(__func__, comm, [&] {
    placeSlots(readReplicas(Balancing::kBalance, replicas, comm, stream), slots, stream);
  });
}

ncclResult_t epcclReroute(const epcclReplicas_t* replicas, const epcclSlots_t* slots, epcclComm_t comm,
                          cudaStream_t stream) {
  return enter(__func__,
               [&] { placeSlots(readReplicas(Balancing::kReroute, replicas, comm, stream), slots, stream); });
}

ncclResult_t epcclRebalance(const epcclReplicas_t* replicas, const int64_t* load, epcclComm_t comm,
                            cudaStream_t stream) {
  return enterCollective(__func__, comm, [&] {
    const ReplicasCall from = readReplicas(Balancing::kRebalance, replicas, comm, stream);
    from.buffers.need(load, true, "load");
    BalanceCall call = startBalance(from);
    call.givenLoad = load;
    from.communicator.balance(call, stream);
  });
}

ncclResult_t epcclCopyToReplicas(const epcclReplicas_t* replicas, const int32_t* held,
                                 const epcclExpertTensor_t* tensors, int tensorCount, epcclComm_t comm,
                                 cudaStream_t stream) {
  return enterCollective(__func__, comm, [&] {
    transferTensors(readReplicas(Balancing::kCopyToReplicas, replicas, comm, stream), held, tensors,
                    tensorCount, stream);
  });
}

ncclResult_t epcclAddFromReplicas(const epcclReplicas_t* replicas, const epcclExpertTensor_t* tensors,
                                  int tensorCount, epcclComm_t comm, cudaStream_t stream) {
  return enterCollective(__func__, comm, [&] {
    transferTensors(readReplicas(Balancing::kAddFromReplicas, replicas, comm, stream), nullptr, tensors,
                    tensorCount, stream);
  });
}
