#pragma once

#include "net/interface/rma.h"
#include "plugin/interface/connection.h"

// The verbs protocol. The receiver writes a clear-to-send for each buffer into the sender's clear-to-send
// table. The sender writes the message into that buffer in one or more pieces, on any of its queue pairs,
// each with immediate data that says where it belongs. A message is complete when all its pieces are, so a
// completion cannot overtake data.
namespace epccl::plugin::verbs {

// Small and aligned enough to arrive in one PCIe write, so that whoever sees the stamp sees the rest.
struct alignas(32) ClearToSend {
  uint64_t address;
  uint64_t bytes;
  uint32_t key;
  int32_t tag;
  uint32_t groupSize;
  uint32_t stamp;  // Zero once the sender has taken the clear-to-send.
};

constexpr uint32_t stampOf(uint64_t receive) { return static_cast<uint32_t>(receive) * 2 + 1; }

// Receive number n uses row n % kMostReceives. It has pages of its own, as fork protection works on pages.
struct alignas(4096) ClearToSendTable {
  std::array<std::array<ClearToSend, kLargestGroup>, kMostReceives> rows;
};

// For adaptive routing, a piece's whole pages may go ahead of it as a plain write. The completion reports the
// length of the rest.
constexpr uint32_t kPageBytes = 4096;
constexpr uint32_t kLargestPiece = 8 << 20;

struct ImmData {
  uint32_t row : 5;
  uint32_t member : 3;
  uint32_t pieces : 12;  // Of the whole message; zero marks an empty one.
  uint32_t pagesAhead : 12;
};
static_assert(sizeof(ImmData) == 4 && kMostReceives == 32 && kLargestGroup == 8);
static_assert(kLargestMessage / net::kLargestPut < 1 << 12 && kLargestPiece / kPageBytes < 1 << 12);

}  // namespace epccl::plugin::verbs
