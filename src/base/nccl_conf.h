#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace epccl {

// A variable as it is once NCCL has started, which copies its configuration files into the environment
// without overwriting anything: the environment, then NCCL_CONF_FILE or else ~/.nccl.conf, then
// `systemFile`.
std::optional<std::string> configuredValue(std::string_view name, const char* systemFile = "/etc/nccl.conf");

}  // namespace epccl
