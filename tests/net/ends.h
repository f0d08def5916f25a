// RMA endpoints of several ranks in one process.
#pragma once

#include <future>
#include <map>

#include "net/devices.h"
#include "net/helpers.h"
#include "net/interface/rma_endpoint.h"
#include "protocol/topology.h"

namespace epccl::net {

inline void onThreads(int count, const std::function<void(int)>& body) {
  std::vector<std::future<void>> threads;
  for (int index = 0; index < count; ++index) threads.push_back(std::async(std::launch::async, body, index));
  for (auto& thread : threads) thread.get();
}

struct End final : RmaEndpoint::Handler {
  void onPut(int peer, uint32_t tag) override { land(peer, tag); }
  void onControl(int peer, std::string_view message) override { hear(peer, message); }
  void onClosed(int peer, const std::optional<std::string>& closeMessage,
                const std::string& reason) override {
    closed[peer] = closeMessage.value_or("no close message: " + reason);
  }

  std::vector<char> memory;
  std::unique_ptr<RmaEndpoint> endpoint;
  std::function<void(int, std::string_view)> hear = [](int, std::string_view) {
    ADD_FAILURE() << "a control message came";
  };
  std::function<void(int, uint32_t)> land = [](int, uint32_t) { ADD_FAILURE() << "a put came"; };
  std::map<int, std::string> closed;
};

// Each rank is joined to those of the other nodes. The upper half of its memory is its target. Some ranks
// flush, and some have a core to spare.
struct Ends : std::vector<End> {
  Ends(const Topology& topology, size_t bytes, bool connected = true) : vector(topology.ranks()) {
    const Devices devices = openDevices();
    for (int rank = 0; rank < topology.ranks(); ++rank) {
      at(rank).memory.resize(bytes);
      RmaConfig config{rank,      topology.ranks(),      {},  {at(rank).memory.data(), bytes}, bytes / 2,
                       rank == 1, rank % 3 == 0 ? 3 : 1, true};
      for (int peer = 0; peer < topology.ranks(); ++peer) {
        if (topology.nodeOf(peer) != topology.nodeOf(rank)) config.peers.push_back(peer);
      }
      at(rank).endpoint = devices[rank % devices.size()]->makeRmaEndpoint(config);
      listenHandles.push_back(at(rank).endpoint->listenHandle());
    }
    if (connected) onThreads(topology.ranks(), [&](int rank) { connect(rank); });
  }

  void connect(int rank) {
    at(rank).endpoint->connect(listenHandles,
                               [end = Deadline::after(60)](const std::string& doing) { end.check(doing); });
  }
  void runUntil(const std::function<bool()>& done) {
    until([&] {
      for (End& end : *this) end.endpoint&& end.endpoint->progress(end);
      return done();
    });
  }

  std::vector<ListenHandle> listenHandles;
};

}  // namespace epccl::net
