#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace epccl {

struct NcclFiles {
  // ~/.nccl.conf and /etc/nccl.conf. From 2.30 NCCL takes the home folder from HOME, and before from the
  // account, so the account's counts where HOME has no such file.
  static NcclFiles usual();

  std::string user;
  std::string system;
};

// A variable as it is once NCCL has started, which copies its configuration files into the environment
// without overwriting anything: the environment, then NCCL_CONF_FILE or else the user's file, then the
// system's.
std::optional<std::string> configuredValue(std::string_view name,
                                           const NcclFiles& files = NcclFiles::usual());

}  // namespace epccl
