#include "net/verbs/gid.h"

#include <arpa/inet.h>
#include <ifaddrs.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <tuple>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/text.h"

namespace epccl::net::verbs {
namespace {

constexpr std::array<uint8_t, 12> kIpv4Prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

using Address = std::array<uint8_t, 16>;

Address addressOf(int family, const void* bytes) {
  Address address{};
  std::ranges::copy(kIpv4Prefix, address.begin());
  const size_t start = family == AF_INET ? kIpv4Prefix.size() : 0;
  std::memcpy(address.data() + start, bytes, address.size() - start);
  return address;
}

// Where containers share a device, its table holds the addresses of them all.
std::vector<Address> ownAddresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) failErrno("cannot list network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Address> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const sockaddr* any = entry->ifa_addr;
    if (any != nullptr && any->sa_family == AF_INET)
      found.push_back(addressOf(AF_INET, &reinterpret_cast<const sockaddr_in*>(any)->sin_addr));
    if (any != nullptr && any->sa_family == AF_INET6)
      found.push_back(addressOf(AF_INET6, &reinterpret_cast<const sockaddr_in6*>(any)->sin6_addr));
  }
  return found;
}

struct Range {
  [[nodiscard]] bool contains(const Address& address) const {
    for (int64_t bit = 0; bit < bits; ++bit) {
      if (((address[bit / 8] ^ start[bit / 8]) & 0x80U >> bit % 8) != 0) return false;
    }
    return true;
  }

  Address start{};
  int64_t bits = 0;
};

Range configuredRange() {
  constexpr std::string_view kSetting = "EPCCL_IB_ADDR_RANGE";
  if (!settings::isSet(kSetting)) return {};
  const std::string text = settings::text(kSetting);
  const std::vector<std::string_view> parts = split(text, '/');
  const int family = text.find(':') != std::string::npos ? AF_INET6 : AF_INET;
  const int64_t width = family == AF_INET ? 32 : 128;
  const int64_t bits = parts.size() == 2 ? parseInteger(parts[1]).value_or(-1) : -1;
  Address bytes{};
  if (bits >= 0 && bits <= width && inet_pton(family, std::string(parts[0]).c_str(), bytes.data()) == 1)
    return {addressOf(family, bytes.data()), 128 - width + bits};
  const std::string complaint = settings::describe(kSetting) + " is not of the form 10.1.0.0/16 or fd00::/64";
  if (!settings::isSetByTwin(kSetting)) throw Error(ncclInvalidArgument, complaint);
  logWarnOnce(complaint + ", and is ignored");
  return {};
}

Gid bestOf(std::span<const Gid> table) {
  if (table[0].kind == Gid::Kind::kInfiniBand)
    return std::ranges::min(table, {},
                            [](const Gid& gid) { return std::pair(gid.floatingLid() == 0, gid.index); });
  const Range range = configuredRange();
  const std::vector<Address> own = ownAddresses();
  const bool wantsIpv4 = settings::choice("EPCCL_IB_ADDR_FAMILY") == "af_inet";
  const Gid::Kind kind =
      settings::integer("EPCCL_IB_ROCE_VERSION_NUM") == 1 ? Gid::Kind::kRoceV1 : Gid::Kind::kRoceV2;
  return std::ranges::min(table, {}, [&](const Gid& gid) {
    return std::tuple(!range.contains(gid.address), gid.kind != kind, gid.isLinkLocal(),
                      std::ranges::count(own, gid.address) == 0, gid.isIpv4() != wantsIpv4, gid.index);
  });
}

}  // namespace

bool Gid::isIpv4() const { return std::equal(kIpv4Prefix.begin(), kIpv4Prefix.end(), address.begin()); }

bool Gid::isLinkLocal() const {
  if (isIpv4()) return address[12] == 169 && address[13] == 254;
  return address[0] == 0xfe && (address[1] & 0xc0U) == 0x80;
}

uint16_t Gid::subnet() const { return static_cast<uint16_t>(address[6] << 8U | address[7]); }

uint16_t Gid::floatingLid() const {
  return kind == Kind::kInfiniBand ? static_cast<uint16_t>(address[4] << 8U | address[5]) : 0;
}

std::string Gid::toString() const {
  constexpr std::array kKinds{"InfiniBand", "RoCE v1", "RoCE v2"};
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(isIpv4() ? AF_INET : AF_INET6, address.data() + (isIpv4() ? kIpv4Prefix.size() : 0), text.data(),
            text.size());
  const auto kindIndex = static_cast<size_t>(kind);
  return fmt::format("{} ({}, {})", index, text.data(), kindIndex < kKinds.size() ? kKinds[kindIndex] : "?");
}

Gid chooseGid(std::span<const Gid> table, const std::string& port) {
  if (table.empty()) fail(ncclSystemError, "{} has no GID; give its network interface an address", port);
  const int64_t wanted = settings::integer("EPCCL_IB_GID_INDEX");
  // As in NCCL, the index is for RoCE: job scripts set it on InfiniBand clusters too, where it means nothing.
  if (wanted < 0 || table[0].kind == Gid::Kind::kInfiniBand) return bestOf(table);
  std::string choices;
  for (const Gid& gid : table) {
    if (gid.index == wanted) return gid;
    choices += (choices.empty() ? "" : ", ") + gid.toString();
  }
  fail(ncclInvalidArgument, "{}, but {} has only these GIDs: {}; unset it to let epccl choose",
       settings::describe("EPCCL_IB_GID_INDEX"), port, choices);
}

}  // namespace epccl::net::verbs
