#pragma once

#include "net/verbs/adapter.h"

// The description of one end of a connection, and the words for its failures.
namespace epccl::net::verbs {

constexpr size_t kMostQueuePairs = 128;

// Switches keep a write with immediate data to one route. So where routing is adaptive, more than this goes
// as a plain write, and the immediate data follows.
constexpr uint32_t kLargestFixedRouteBytes = 8192;

// Enhanced connection establishment, by which two NICs of one vendor agree on features such as congestion
// control and selective repeat.
struct Ece {
  uint32_t vendor;  // Zero for none.
  uint32_t options;
};

// What each end tells the other.
struct ConnectionInfo {
  uint64_t memoryAddress;  // Of the memory that the other end may write.
  uint32_t memoryKey;
  uint32_t largestPiece;
  uint32_t firstPacket;
  uint16_t lid;
  Gid gid;
  uint8_t mtu;  // An ibv_mtu.
  uint8_t trafficClass;
  uint8_t serviceLevel;
  uint8_t qpCount;
  uint32_t controlQpNumber;  // Only between RMA endpoints.
  Ece ece;
  std::array<uint32_t, kMostQueuePairs> qpNumbers;
};
static_assert(sizeof(ConnectionInfo) <= sizeof(Details) &&
              std::has_unique_object_representations_v<ConnectionInfo>);

// The port's part of it, as it is now. Throws if the port is down.
ConnectionInfo connectionInfoAt(const Port& port);
// Sets the class of service and the number of queue pairs. The settings override `trafficClass`, which is -1
// for no wish.
void chooseService(ConnectionInfo& info, int trafficClass);
bool routesAdaptively(const ConnectionInfo& info);

Details detailsOf(const ConnectionInfo& info);
ConnectionInfo connectionInfoIn(const Details& details, const SocketAddress& peer);
void checkReachable(const Port& port, const ConnectionInfo& local, const ConnectionInfo& remote,
                    const SocketAddress& peer);

std::string describeFailure(ibv_wc_status status, uint32_t vendorError);
std::string describeSilence(double seconds);

}  // namespace epccl::net::verbs
