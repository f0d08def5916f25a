#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>

#include "epccl.h"

namespace epccl::bootstrap {

// What two builds must share to work together. Its layout never changes, so any two can tell that they
// differ.
struct Version {
  uint32_t release = EPCCL_VERSION_CODE;
  // Raise this with any change to what ranks say to each other, in messages or in the workspace.
  uint32_t revision = 8;

  bool operator==(const Version&) const = default;

  [[nodiscard]] std::string toString() const {
    return fmt::format("{}.{}.{} (protocol revision {})", release / 10000, release / 100 % 100, release % 100,
                       revision);
  }
};

}  // namespace epccl::bootstrap
