// What a rank knows of its peers for the life of its communicator, and of the call that it is running.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/step/signals.h"
#include "protocol/calls.h"
#include "protocol/fault.h"
#include "protocol/proxy_channel.h"
#include "protocol/workspace.h"

namespace epccl::cpu {

struct Peers {
  int rank = 0;
  WorkspaceMap map{};
  std::vector<std::byte*> workspaces;  // null on other nodes
  StatusBlock* status = nullptr;
  bool crowded = false;  // threads may outnumber cores
  ProxyChannel proxy;
  std::vector<Link> links[kNetPaths];  // [R]

  const Link& linkTo(int peer, NetPath path) const { return links[static_cast<int>(path)][peer]; }
  RankState& stateOf(int owner) const { return *reinterpret_cast<RankState*>(workspaces[owner]); }
  std::atomic_ref<Mask> maskOf(int peer) const {
    return std::atomic_ref(reinterpret_cast<Mask*>(workspaces[rank] + map.maskOffset)[peer]);
  }
};

// What the parts of a Step share.
struct RunningCall {
  const Peers& peers;
  const CallCommon& common;
  uint32_t step = 0;

  RankState& state() const { return peers.stateOf(peers.rank); }
  const Link& link(int peer) const { return peers.linkTo(peer, common.tiling.path); }
  Signals proxySignals(uint64_t offset) const { return {peers.proxy.signals + offset, step}; }
};

}  // namespace epccl::cpu
