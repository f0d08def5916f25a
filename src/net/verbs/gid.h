#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

namespace epccl::net::verbs {

// An entry of a port's table of addresses.
struct Gid {
  enum class Kind : uint8_t { kInfiniBand, kRoceV1, kRoceV2 };

  [[nodiscard]] bool isIpv4() const;
  [[nodiscard]] bool isLinkLocal() const;
  // On InfiniBand, where a GID that leads through a router holds the LID to send to; else that is 0.
  [[nodiscard]] uint16_t subnet() const;
  [[nodiscard]] uint16_t floatingLid() const;
  [[nodiscard]] std::string toString() const;  // "1 (10.0.0.1, RoCE v2)"
  bool operator==(const Gid&) const = default;

  std::array<uint8_t, 16> address{};
  uint8_t index = 0;
  Kind kind = Kind::kInfiniBand;
};

// On RoCE, the entry that EPCCL_IB_GID_INDEX names. Without that: within EPCCL_IB_ADDR_RANGE, of
// EPCCL_IB_ROCE_VERSION_NUM, routable before link-local, of this network namespace before another's, of
// EPCCL_IB_ADDR_FAMILY, then the lowest index. On InfiniBand, the first that leads through routers, or else
// the first. `port` is for errors.
Gid chooseGid(std::span<const Gid> table, const std::string& port);

}  // namespace epccl::net::verbs
