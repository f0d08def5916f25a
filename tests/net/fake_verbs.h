// A stand-in for libibverbs.so.1, with NICs that lack or break what Soft-RoCE cannot, and without a guest. A
// program that links it gets it from dlopen too. Its NICs reach only each other, within the process.
#pragma once

#include <infiniband/verbs.h>

#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace epccl::fake_verbs {

inline constexpr const char* kUnreadable = "";

struct Nic {
  std::map<uint32_t, std::string> gids;  // RoCE v2 addresses by index, spelled as IPv6, or kUnreadable
  ibv_mtu mtu = IBV_MTU_4096;
  int dmaBufError = EOPNOTSUPP;  // 0: it takes them
  size_t largestRegion = SIZE_MAX;
  ibv_transport_type transport = IBV_TRANSPORT_IB;
};

struct Fabric {
  // fake0, fake1, ... with the addresses 10.0.0.1, 10.0.0.2, ...
  static Fabric of(int nics);

  std::vector<Nic> nics;
  bool peerMemory = false;                                          // whether the module seems to be loaded
  size_t largestPacket = 4096;                                      // that the switch passes
  std::map<std::pair<int, int>, std::chrono::milliseconds> delays;  // from one NIC to another
};

// While no NIC is open.
void install(const Fabric& fabric);
// At any time. A change of a NIC's addresses is announced.
void change(const std::function<void(Fabric&)>& edit);

// The attempts to register memory since the last call: 'D' for each by DMA-BUF, and 'A' by address.
std::string takeRegistrations();

// Delivers a write or a send of `payload` to a queue pair, whatever its peer does. False if it is refused.
bool inject(uint32_t pairNumber, const ibv_send_wr& work, std::string_view payload);

}  // namespace epccl::fake_verbs
