#pragma once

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

// A piece's length needs no field: the completion reports it.
struct ImmData {
  uint32_t row : 5;
  uint32_t member : 3;
  uint32_t pieces : 24;  // Of the whole message; zero marks an empty one.
};
static_assert(sizeof(ImmData) == 4 && kMostReceives == 32 && kLargestGroup == 8);

}  // namespace epccl::plugin::verbs
