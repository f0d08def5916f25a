#include "net/verbs/connection_info.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/random.h"
#include "base/settings.h"
#include "net/interface/rma.h"

namespace epccl::net::verbs {
namespace {

constexpr uint32_t kPacketNumbers = 1U << 24U;

uint8_t settingOr(std::string_view name, int fallback) {
  const int64_t value = settings::integer(name);
  return static_cast<uint8_t>(value >= 0 ? value : std::max(fallback, 0));
}

const char* remedyFor(ibv_wc_status status) {
  switch (status) {
    case IBV_WC_RETRY_EXC_ERR:
      return "the peer has exited, or packets do not get through: check the link, routing and the switches' "
             "MTU, and on a congested fabric raise EPCCL_IB_TIMEOUT";
    case IBV_WC_LOC_PROT_ERR:
    case IBV_WC_REM_ACCESS_ERR:
      return "a buffer was freed or deregistered while in use, or for GPU memory PCIe ACS or the IOMMU is in "
             "the way";
    default: return "see the peer's log and dmesg";
  }
}

}  // namespace

ConnectionInfo connectionInfoAt(const Port& port) {
  const ibv_port_attr state = port.adapter->queryPort(port.number);
  if (state.state != IBV_PORT_ACTIVE) {
    fail(ncclSystemError, "{} is down; check its cable, switch and `rdma link`", port.name());
  }
  return {
      .largestPiece = state.max_msg_sz,
      .firstPacket = randomValue<uint32_t>() % kPacketNumbers,  // Strays of an older connection then miss.
      .lid = state.lid,
      .gid = chooseGid(port.adapter->gidTable(port.number), port.name()),
      .mtu = static_cast<uint8_t>(state.active_mtu)};
}

void chooseService(ConnectionInfo& info, int trafficClass) {
  // A communicator's traffic class means the service level on InfiniBand, as it does in NCCL.
  const bool infiniBand = info.gid.kind == Gid::Kind::kInfiniBand;
  info.trafficClass = settingOr("EPCCL_IB_TC", infiniBand ? 0 : trafficClass);
  info.serviceLevel = settingOr("EPCCL_IB_SL", infiniBand ? trafficClass : 0);
  info.qpCount = static_cast<uint8_t>(settings::integer("EPCCL_IB_QPS_PER_CONNECTION"));
}

bool routesAdaptively(const ConnectionInfo& info) {
  const int64_t wanted = settings::integer("EPCCL_IB_ADAPTIVE_ROUTING");
  return wanted >= 0 ? wanted != 0 : info.gid.kind == Gid::Kind::kInfiniBand;
}

Details detailsOf(const ConnectionInfo& info) {
  Details details{};
  std::memcpy(details.data(), &info, sizeof info);
  return details;
}

ConnectionInfo connectionInfoIn(const Details& details, const SocketAddress& peer) {
  ConnectionInfo info{};
  std::memcpy(static_cast<void*>(&info), details.data(), sizeof info);
  if (info.qpCount == 0 || info.qpCount > kMostQueuePairs || info.mtu < IBV_MTU_256 ||
      info.mtu > IBV_MTU_4096 || info.largestPiece < kLargestPut) {
    fail(ncclRemoteError, "{} sent a malformed description of its queue pairs", peer.host());
  }
  return info;
}

void checkReachable(const Port& port, const ConnectionInfo& local, const ConnectionInfo& remote,
                    const SocketAddress& peer) {
  if (remote.gid.kind != local.gid.kind || remote.gid.isIpv4() != local.gid.isIpv4()) {
    fail(ncclInvalidUsage,
         "GID {} of {} cannot reach GID {} of {}; choose ports of one kind with EPCCL_IB_HCA and "
         "EPCCL_IB_GID_INDEX",
         local.gid.toString(), port.name(), remote.gid.toString(), peer.host());
  }
}

std::string describeFailure(ibv_wc_status status, uint32_t vendorError) {
  return fmt::format("{} (vendor error {:#x}); {}", ibv().statusText(status), vendorError, remedyFor(status));
}

std::string describeSilence(double seconds) {
  return fmt::format("nothing was acknowledged for {} s (EPCCL_TIMEOUT); {}", seconds,
                     remedyFor(IBV_WC_RETRY_EXC_ERR));
}

}  // namespace epccl::net::verbs
