// Which rank carries whose rows between nodes.
//
// Ranks are split into groups, each within one node. A token crosses the network once for each group that
// wants it, to that group's relay for the token's rank. On the relay path a group is a node; on the direct
// path every rank is a group of its own, and so its own relay.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "protocol/portable.h"

namespace epccl {

enum class NetPath : uint32_t { kRelay, kDirect };
inline constexpr int kNetPaths = 2;

// A relay sums one row from each rank of its group. Larger nodes are always reached directly.
inline constexpr int kMaxGroupRanks = 96;

// A peer, as one rank sees it. A share is a link's part of a bank of link rings (proxy_channel.h) or relay
// rings.
struct alignas(8) Link {
  static constexpr int16_t kLocal = -1;

  int16_t via;         // the rank of the peer's group that takes our tokens; kLocal if on our node
  int16_t viaShare;    // our share for what we send to `via` in dispatch, and get from it in combine
  int16_t relay;       // the rank of our group that takes the peer's tokens; kLocal if on our node
  int16_t relayShare;  // its share for what it gets from the peer in dispatch, and sends to it in combine

  EPCCL_HD bool isRemote() const { return via != kLocal; }
};

// A relay's own number for one member of its group and one rank that it relays for; below R + kMaxGroupRanks.
EPCCL_HD constexpr int relayPair(const Link& source, int groupRanks, int member) {
  return source.relayShare * groupRanks + member;
}

class Topology {
 public:
  // `nodeOfRank` numbers the nodes from 0, without gaps.
  explicit Topology(std::vector<int> nodeOfRank);

  int ranks() const { return static_cast<int>(nodeOfRank_.size()); }
  int nodes() const { return nodes_; }
  int nodeOf(int rank) const { return nodeOfRank_[rank]; }

  std::span<const int> groupOf(int rank, NetPath path) const;  // in rank order
  int memberIndex(int rank, NetPath path) const;               // its place there
  Link link(int rank, int peer, NetPath path) const;
  int shares(NetPath path) const;  // above every share of every rank

 private:
  struct Group {
    int first;  // in order_
    int size;
  };

  std::vector<int> nodeOfRank_;
  int nodes_ = 0;
  std::vector<int> order_;     // ranks by node, then by number
  std::vector<int> position_;  // of each rank in order_
  std::vector<Group> groups_;  // of the relay path
  std::vector<int> groupOfRank_;
};

}  // namespace epccl
