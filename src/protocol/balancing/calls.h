// The checked calls that balance, as plain values that either engine runs.
#pragma once

#include "protocol/calls.h"
#include "protocol/placement.h"

namespace epccl {

inline constexpr int64_t kMaxBalancedSlots = (1 << 26) - 1;  // of one rank; packLoad() keeps these exact

// An epcclReplicas_t. Here a place is numbered among the own and the spare ones: rank * (L + S) + local.
struct Replicas {
  static constexpr int kReciprocalBits = 24;
  static_assert(EPCCL_MAX_EXPERTS * EPCCL_MAX_EXPERTS <= 1 << kReciprocalBits);

  int32_t ranks;
  int32_t experts;
  int32_t localExperts;
  int32_t spares;
  Placement<uint32_t> owners;
  const int32_t* placement;
  int32_t* table;
  int32_t* quotas;
  uint32_t reciprocal =
      ceilDiv(1 << kReciprocalBits, localExperts + spares);  // exact for all places, and quick

  EPCCL_HD int placesARank() const { return localExperts + spares; }
  EPCCL_HD int places() const { return ranks * placesARank(); }
  EPCCL_HD int entries() const { return ranks * spares; }  // of the table
  EPCCL_HD int rankAt(int place) const {
    return static_cast<int>(uint64_t{reciprocal} * static_cast<uint32_t>(place) >> kReciprocalBits);
  }
  EPCCL_HD int firstPlace(int rank) const { return rank * placesARank(); }
  EPCCL_HD int firstSpare(int rank) const { return firstPlace(rank) + localExperts; }
  EPCCL_HD int placeOfEntry(uint32_t entry) const { return entry + (entry / spares + 1) * localExperts; }
};

// epcclBalance, epcclRebalance and epcclReroute.
struct BalanceCall {
  CallCommon common;
  Replicas replicas;
  epcclDispatchIn_t in;  // its tokens, deviceTokens, ids and idType
  int32_t topk;
  void* places;
  int64_t* addedLoad;
  const int64_t* givenLoad;   // epcclRebalance's
  const int32_t* nodeOfRank;  // [R], from the GPU engine; null on one node

  EPCCL_HD Balancing kind() const { return static_cast<Balancing>(common.fields[kFieldFlags]); }
  EPCCL_HD bool isLocal() const { return kind() == Balancing::kReroute; }
  EPCCL_HD bool readsTable(bool masking) const { return masking || kind() != Balancing::kBalance; }

  // -1 for an id that is out of range.
  EPCCL_HD int expertOf(int64_t id, uint32_t slot, FoundFault& fault) const {
    if (id >= 0 && id < replicas.experts) return static_cast<int>(id);
    if (id != kUnrouted) fault.note(FaultKind::kBadId, id, slot);
    return kUnrouted;
  }

  EPCCL_HD void setPlace(uint32_t slot, int place) const {
    if (in.idType == ncclInt64) {
      static_cast<int64_t*>(places)[slot] = place;
    } else {
      static_cast<int32_t*>(places)[slot] = place;
    }
  }
};

// One tensor of epcclCopyToReplicas or epcclAddFromReplicas.
struct ReplicaTransferCall {
  CallCommon common;
  Replicas replicas;
  const int32_t* held;
  std::byte* owned;
  std::byte* spare;
  int64_t expertBytes;
  ncclDataType_t type;
  RegisteredPointer registeredSpare;

  EPCCL_HD bool adds() const {
    return static_cast<Balancing>(common.fields[kFieldFlags]) == Balancing::kAddFromReplicas;
  }
  EPCCL_HD uint32_t bytesOf(uint32_t tile) const {
    return Tiling::share(expertBytes, common.tiling.tileBytes, tile);
  }
  // Of a tile of one expert, in `owned` or in a rank's spare places.
  EPCCL_HD int64_t offsetOf(int index, uint32_t tile) const {
    return index * expertBytes + int64_t{tile} * common.tiling.tileBytes;
  }
};

}  // namespace epccl
