// A stand-in for libibverbs.so.1, with NICs that lack or break what Soft-RoCE cannot, and without a guest. A
// program that links it gets it from dlopen too. Its NICs reach only each other.
#pragma once

#include <infiniband/verbs.h>

#include <chrono>
#include <cstring>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace epccl::fake_verbs {

inline constexpr const char* kUnreadable = "";

struct Nic {
  std::map<uint32_t, std::string> gids;  // by index, spelled as IPv6, or kUnreadable
  ibv_mtu mtu = IBV_MTU_4096;
  int dmaBufError = EOPNOTSUPP;  // 0: it takes them
  size_t largestRegion = SIZE_MAX;
  ibv_transport_type transport = IBV_TRANSPORT_IB;
  bool infiniBand = false;  // or else RoCE v2
  int gigabits = 400;
  std::string pciPath = "ffff:00:00.0";  // empty for a virtual device
  std::string dataDirectPath;            // like that; fake_mlx5 shows it
  uint64_t systemGuid = 0;
  int rail = 0;  // packets reach only NICs of the same
  ibv_ece ece{};
  int routeTimeouts = 0;  // so many of its attempts to route a queue pair time out
  uint32_t mostInline = 512;
};

struct Fabric {
  // fake0, fake1, ... with the addresses 10.0.0.1, 10.0.0.2, ...
  static Fabric of(int nics);

  std::vector<Nic> nics;
  // Processes that name the same folder, and the same NICs, reach each other by sockets in it.
  std::string folder;
  bool peerMemory = false;                                          // whether the module seems to be loaded
  size_t largestPacket = 4096;                                      // that the switch passes
  std::map<std::pair<int, int>, std::chrono::milliseconds> delays;  // from one NIC to another
  std::map<std::pair<int, int>, std::chrono::milliseconds>
      ackDelays;  // likewise, for what has been delivered within a process
  std::optional<std::chrono::milliseconds> writeDelay;
  std::optional<std::chrono::milliseconds> readDelay;
  std::chrono::microseconds jitter{};  // the most that a request and its acknowledgement each take, at random
  // Where writes stay hidden until the next RDMA read on their NIC.
  std::function<bool(const void* place, size_t bytes)> needsFlush;
  std::function<void(void* to, const void* from, size_t bytes)> copy = std::memmove;
};

// Of what has been posted since the last call.
struct Counts {
  size_t requests = 0;
  size_t doorbells = 0;
  size_t signalled = 0;
  size_t largestWithImmediate = 0;
  std::map<int, size_t> bytesOfNic;
  std::vector<uint32_t> eceOfRoutedPairs;
};
Counts takeCounts();

// While no NIC is open. A delay that is to be changed later must be given here, if only as 0.
void install(const Fabric& fabric);
// For a program that knows nothing of the stand-in. By then it has forked, and has chosen its GPU.
void installOnFirstUse(Fabric (*make)());
// At any time. A change of a NIC's addresses is announced.
void change(const std::function<void(Fabric&)>& edit);

// The attempts to register memory since the last call: 'D' for each by DMA-BUF, 'X' by one over Data Direct,
// and 'A' by address.
std::string takeRegistrations();

// Delivers a write or a send of `payload` to a queue pair, whatever its peer does. False if it is refused.
bool inject(uint32_t pairNumber, const ibv_send_wr& work, std::string_view payload);

}  // namespace epccl::fake_verbs
