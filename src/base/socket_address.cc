#include "base/socket_address.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "base/error.h"
#include "base/name_filter.h"
#include "base/settings.h"

namespace epccl {
namespace {

// A link-local address means nothing on another host without that host's own scope id.
bool isLinkLocal(const sockaddr* address) {
  return address->sa_family == AF_INET6 &&
         IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
}

std::vector<Interface> interfacesAdmittedBy(const NameFilter& filter) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) failErrno("cannot list network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      if ((entry->ifa_flags & IFF_RUNNING) == 0 || isLinkLocal(entry->ifa_addr)) continue;
      const auto sameName = [&](const Interface& other) { return other.name == entry->ifa_name; };
      if (filter.admits(entry->ifa_name) && std::none_of(found.begin(), found.end(), sameName)) {
        found.push_back({entry->ifa_name, SocketAddress(entry->ifa_addr)});
      }
    }
    if (!found.empty()) break;
  }
  return found;
}

}  // namespace

SocketAddress::SocketAddress(const sockaddr* address) {
  if (address->sa_family == AF_INET) std::memcpy(&storage_, address, sizeof(sockaddr_in));
  if (address->sa_family == AF_INET6) std::memcpy(&storage_, address, sizeof(sockaddr_in6));
}

SocketAddress SocketAddress::loopback() {
  const std::vector<Interface> found = interfacesAdmittedBy(NameFilter("=lo", "loopback"));
  if (!found.empty() && found.front().address.family() == AF_INET6) return found.front().address;
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  return SocketAddress(reinterpret_cast<const sockaddr*>(&address));
}

socklen_t SocketAddress::rawBytes() const {
  return family() == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
}

std::string SocketAddress::host() const {
  std::array<char, NI_MAXHOST> text{};
  const bool known =
      valid() && getnameinfo(raw(), rawBytes(), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0;
  return known ? text.data() : "unknown";
}

std::string SocketAddress::toString() const {
  const uint16_t port = ntohs(storage_.sin6_port);
  return family() == AF_INET6 ? fmt::format("[{}]:{}", host(), port) : fmt::format("{}:{}", host(), port);
}

std::vector<Interface> socketInterfaces() {
  constexpr std::string_view kSetting = "EPCCL_SOCKET_IFNAME";
  const std::string origin = settings::describe(kSetting);
  if (settings::isSet(kSetting)) {
    std::vector<Interface> found = interfacesAdmittedBy(NameFilter::ofSetting(kSetting));
    if (found.empty()) {
      fail(ncclInvalidArgument, "{} matches no running interface with an address; see `ip address`", origin);
    }
    return found;
  }
  for (const char* preference : {"ib", "^docker,lo,virbr", "docker", "lo", "virbr"}) {
    std::vector<Interface> found = interfacesAdmittedBy(NameFilter(preference, origin));
    if (!found.empty()) return found;
  }
  fail(ncclSystemError, "no network interface is running; `ip link set lo up` is enough for one machine");
}

}  // namespace epccl
