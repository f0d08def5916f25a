#pragma once

#include <epccl.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "reference/workload.h"

namespace epccl::perf {

// Exit statuses, numbered as in nccl-tests.
enum ExitStatus { kSuccess = 0, kFailure = 1, kUsage = 6, kWrongData = 7 };

constexpr uint64_t kSeed = 1;  // of all inputs, so that runs can be compared

struct DataType {
  std::string_view name;
  ncclDataType_t id;
  int64_t bytes;
};

struct Options {
  int processes = 0;  // local processes to start; 0: this one, with any others that a launcher started
  int ranksPerProcess = 1;
  int nodes = 0;  // 0: as the ranks lie
  int port = 0;   // 0: as the launcher implies
  epcclDevice_t device = epcclDeviceAuto;
  double timeoutSeconds = 0;

  bool allToAll = false;
  std::vector<int64_t> sizes;   // a rank's input bytes, for the all-to-all
  std::vector<int64_t> tokens;  // a rank's tokens, for dispatch and combine
  std::vector<epcclLayout_t> layouts{epcclRankMajor};
  std::vector<int> sms{0};

  DataType type{"bfloat16", ncclBfloat16, 2};
  int64_t hidden = 7168;
  int experts = 256;
  int topk = 8;
  reference::Distribution routing = reference::Distribution::kUniform;
  int64_t maxTokens = 0;  // of the plans; 0: each one's batch
  int replicas = 0;       // spare places a rank
  int64_t intermediate = 2048;
  bool reusePlan = false;
  epcclQuantize_t quantize = epcclQuantizeNone;
  bool swizzle = false;
  bool fp8Combine = false;
  bool counters = false;
  bool registered = false;
  bool weighted = false;
  bool bias = false;
  bool backward = false;
  bool inPlace = false;
  bool split = false;
  bool tokenWeights = false;
  bool masking = false;
  bool waits = false;
  bool direct = false;
  bool compareNccl = false;

  int iterations = 20;
  int warmups = 5;
  int checks = 1;
  int graphLaunches = 0;
  std::string jsonPath;

  [[nodiscard]] double patienceSeconds() const;
  [[nodiscard]] int64_t rowBytes() const { return hidden * type.bytes; }
};

// Empty after --help, which it prints. Throws an Error that names a bad argument.
std::optional<Options> parseOptions(int argc, const char* const* argv);

std::string_view nameOf(epcclLayout_t layout);
std::string_view nameOf(epcclQuantize_t quantize);
std::string_view nameOf(reference::Distribution routing);

}  // namespace epccl::perf
