#pragma once

#include <cstdint>

#include "epccl.h"

namespace epccl::comm {

// A rank's configuration and settings, checked and merged.
struct Options {
  epcclDevice_t device;  // see settleDevice()
  int sms;
  bool reuseNccl;
  double timeoutSeconds;
  uint64_t ringBytes;      // 0: the engine's default
  uint64_t linkRingBytes;  // likewise
  uint32_t firstStep;
  int64_t splitTokens;
  int64_t splitRowBytes;
  bool masking;
  bool growsAcrossNodes;
  int maxRanks;  // R
};

// `ranks` are those that it starts with.
Options resolveOptions(const epcclConfig_t& config, int ranks);

void checkTimeout(double seconds, const char* name);

}  // namespace epccl::comm
