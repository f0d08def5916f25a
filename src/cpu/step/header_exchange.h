// The exchange of headers with which every call begins, and which decides who takes part in it.
#pragma once

#include <functional>
#include <span>

#include "cpu/step/step.h"

namespace epccl::cpu {

// The header's fields beyond those that the host knows.
struct HeaderTail {
  uint32_t routing = 0;
  uint32_t placement = 0;
  uint32_t count = 0;
  uint64_t wide = 0;  // kFieldLow and kFieldHigh
};

// All that a call tells one peer.
struct OutgoingHeader {
  HeaderTail tail;
  std::span<const int32_t> counts{};  // for each of its experts, in route and dispatch

  // To another node: what this rank will stage for the peer.
  uint32_t linkItems = 0;
  uint32_t lastRecordBytes = 0;  // 0: all of it
};

void sendHeaders(const Step& step, const std::function<OutgoingHeader(int peer)>& headerFor);

// Also passes on those that come to this rank for its group.
void awaitHeaders(Step& step);

// Once they have been awaited. Those of an absent rank are zero.
HeaderTail headerOf(const Step& step, int peer);
uint32_t countOf(const Step& step, int peer, int localExpert);

}  // namespace epccl::cpu
