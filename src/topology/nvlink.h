// What NVML says of NVLink. GPUs are named by PCI bus id. The library is loaded when first asked.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

namespace epccl::topology {

// The GPUs that NVLink joins across machines. All zero for a GPU that is in none.
struct Clique {
  std::array<uint8_t, 16> cluster{};
  uint32_t id = 0;

  bool operator==(const Clique&) const = default;
};

Clique cliqueOf(const std::string& gpu);

// Empty if NVML cannot tell, as when a container hides one of the two.
std::optional<bool> areJoinedByNvlink(const std::string& gpu, const std::string& other);

// The GB/s that the GPU's active links carry each way, or 0 without any. Empty if NVML cannot tell.
std::optional<int> nvlinkRateOf(const std::string& gpu);

}  // namespace epccl::topology
