// Between which GPUs of a machine EPCCL_P2P_DISABLE and EPCCL_P2P_LEVEL allow peer access.
#pragma once

#include <optional>
#include <string>

#include "topology/machine.h"
#include "topology/nvlink.h"

namespace epccl::topology {

class PeerRules {
 public:
  using NvlinkTest = decltype(&areJoinedByNvlink);

  // Without a machine, this one is looked at if need be.
  explicit PeerRules(std::optional<Machine> machine = std::nullopt, NvlinkTest joined = areJoinedByNvlink);

  [[nodiscard]] bool forbidAll() const { return reach_ == Reach::kNothing; }
  bool allow(const std::string& gpu, const std::string& other);          // by PCI bus id
  [[nodiscard]] const std::string& setting() const { return setting_; }  // that is in force, for messages

 private:
  enum class Reach { kNothing, kNvlink, kPciSwitch, kNumaNode, kMachine };

  Reach reach_ = Reach::kNothing;
  std::string setting_;
  std::optional<Machine> machine_;
  NvlinkTest joined_;
};

}  // namespace epccl::topology
