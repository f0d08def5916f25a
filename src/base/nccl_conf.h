#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace epccl {

struct NcclFiles {
  // ~/.nccl.conf and /etc/nccl.conf. As in NCCL, the home folder is the account's, whatever HOME says.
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
