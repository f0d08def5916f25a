#pragma once

#include "net/interface/transport.h"
#include "net/verbs/gid.h"

// The verbs protocol. The receiver writes an offer for each buffer into the sender's offer table. The sender
// writes the message into that buffer in one or more pieces, on any of its queue pairs, each with a label as
// immediate data. A message is complete when all its pieces are, so a completion cannot overtake data.
namespace epccl::net::verbs {

constexpr size_t kMostQueuePairs = 128;

// What each end tells the other. The sender chooses the number of queue pairs and the class of service.
struct Endpoint {
  uint64_t tableAddress;
  uint32_t tableKey;
  uint32_t largestPiece;
  uint32_t firstPacket;
  uint16_t lid;
  Gid gid;
  uint8_t mtu;  // An ibv_mtu.
  uint8_t trafficClass;
  uint8_t serviceLevel;
  uint8_t pairCount;
  uint32_t unused;
  std::array<uint32_t, kMostQueuePairs> pairNumbers;
};
static_assert(sizeof(Endpoint) <= sizeof(Details) && std::has_unique_object_representations_v<Endpoint>);

// Small and aligned enough to arrive in one PCIe write, so that whoever sees the stamp sees the rest.
struct alignas(32) Offer {
  uint64_t address;
  uint64_t bytes;
  uint32_t key;
  int32_t tag;
  uint32_t groupSize;
  uint32_t stamp;  // Zero once the sender has taken the offer.
};

constexpr uint32_t stampOf(uint64_t receive) { return static_cast<uint32_t>(receive) * 2 + 1; }

// Receive number n uses row n % kMostReceives. It has pages of its own, as fork protection works on pages.
struct alignas(4096) OfferTable {
  std::array<std::array<Offer, kLargestGroup>, kMostReceives> rows;
};

// A piece's length needs no field: the completion reports it.
struct Label {
  uint32_t row : 5;
  uint32_t member : 3;
  uint32_t pieces : 24;  // Of the whole message; zero marks an empty one.
};
static_assert(sizeof(Label) == 4 && kMostReceives == 32 && kLargestGroup == 8);

}  // namespace epccl::net::verbs
