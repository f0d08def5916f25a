#include "comm/options.h"

#include <algorithm>
#include <mutex>

#include "base/enum_number.h"
#include "base/error.h"
#include "base/settings.h"
#include "protocol/tiling.h"

namespace epccl::comm {
namespace {

constexpr double kLongestTimeoutSeconds = 365 * 24 * 3600;
constexpr uint64_t kMaxBankBytes = uint64_t{64} << 30;

epcclDevice_t chooseDevice(const epcclConfig_t& config) {
  const int device = numberIn(config.device);
  if (device < epcclDeviceAuto || device > epcclDeviceHost) {
    fail(ncclInvalidArgument, "config->device is {}, which is no epcclDevice_t", device);
  }
  if (device != epcclDeviceAuto) return static_cast<epcclDevice_t>(device);
  const std::string setting = settings::choice("EPCCL_DEVICE");
  return setting == "cuda" ? epcclDeviceCuda : setting == "host" ? epcclDeviceHost : epcclDeviceAuto;
}

int chooseMaxRanks(const epcclConfig_t& config, int ranks) {
  if (config.maxRanks != 0 && (config.maxRanks < ranks || config.maxRanks > EPCCL_MAX_RANKS)) {
    fail(ncclInvalidArgument, "config->maxRanks is {}; it must be 0, or from nranks ({}) to {}",
         config.maxRanks, ranks, EPCCL_MAX_RANKS);
  }
  if (config.masking == 0 && (config.maxRanks > ranks || config.growsAcrossNodes != 0))
    fail(ncclInvalidArgument, "config->maxRanks and config->growsAcrossNodes need config->masking");
  return std::max(static_cast<int>(config.maxRanks), ranks);
}

void checkSplitCapacity(const epcclConfig_t& config, int ranks) {
  for (const auto& [name, value] :
       {std::pair{"splitTokens", config.splitTokens}, std::pair{"splitRowBytes", config.splitRowBytes}}) {
    if (value < 0 || value > INT32_MAX) {
      fail(ncclInvalidArgument, "config->{} is {}; it must be from 0 to {}", name, value, INT32_MAX);
    }
  }
  if (static_cast<uint64_t>(config.splitTokens) >
      kMaxBankBytes / ranks / stagedRowBound(config.splitRowBytes)) {
    fail(ncclInvalidArgument,
         "nranks x config->splitTokens x config->splitRowBytes is {} x {} x {}, over {} GiB", ranks,
         config.splitTokens, config.splitRowBytes, kMaxBankBytes >> 30);
  }
}

}  // namespace

void checkTimeout(double seconds, const char* name) {
  if (!(seconds > 0 && seconds <= kLongestTimeoutSeconds)) {
    fail(ncclInvalidArgument, "{} is {}; it must be above 0 and at most a year", name, seconds);
  }
}

Options resolveOptions(const epcclConfig_t& config, int ranks) {
  static std::once_flag warned;
  std::call_once(warned, settings::warnOfUnknownNames);
  settings::checkAll();
  if (config.sms < 0) fail(ncclInvalidArgument, "config->sms is {}; it must not be negative", config.sms);
  if (config.timeoutSeconds != 0) checkTimeout(config.timeoutSeconds, "config->timeoutSeconds");
  const int maxRanks = chooseMaxRanks(config, ranks);
  checkSplitCapacity(config, maxRanks);
  return {
      .device = chooseDevice(config),
      .sms = config.sms != 0 ? config.sms : static_cast<int>(settings::integer("EPCCL_SMS")),
      .reuseNccl = config.noNcclReuse == 0 && settings::flag("EPCCL_REUSE_NCCL_COMM"),
      .timeoutSeconds =
          config.timeoutSeconds != 0 ? config.timeoutSeconds : settings::seconds("EPCCL_TIMEOUT"),
      .ringBytes = settings::bytes("EPCCL_RING_BYTES"),
      .linkRingBytes = settings::bytes("EPCCL_LINK_RING_BYTES"),
      .firstStep = static_cast<uint32_t>(settings::integer("EPCCL_FIRST_STEP")),
      .splitTokens = config.splitTokens,
      .splitRowBytes = config.splitRowBytes,
      .masking = config.masking != 0,
      .growsAcrossNodes = config.growsAcrossNodes != 0,
      .maxRanks = maxRanks,
  };
}

}  // namespace epccl::comm
