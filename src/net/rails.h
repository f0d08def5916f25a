#pragma once

#include <map>

#include "net/devices.h"
#include "net/interface/rma_endpoint.h"
#include "net/rail_map.h"

namespace epccl::net {

// Collective: every rank's part, in rank order. Parts are of one size, at most kLargestPart.
using Gather = std::function<std::vector<std::string>(std::string_view part)>;
constexpr size_t kLargestPart = 64;

template <class T>
std::vector<T> gatherValues(const Gather& gather, const T& mine) {
  static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= kLargestPart);
  std::vector<T> all;
  for (const std::string& part : gather({reinterpret_cast<const char*>(&mine), sizeof mine}))
    part.copy(reinterpret_cast<char*>(&all.emplace_back()), sizeof(T));
  return all;
}

// A rank's endpoints, one on each NIC that it uses, as one. The puts to a peer go round its lanes.
class Rails final : public Rma {
 public:
  // Every endpoint registers `config.memory`.
  Rails(const Devices& devices, const RailMap& map, RmaConfig config);

  // Collective, once. None may put until all have returned.
  void connect(const Gather& gather, const RmaEndpoint::CancelCheck& cancelCheck);

  [[nodiscard]] std::span<const int> peers() const override { return config_.peers; }
  bool put(int peer, const Put& put) override;
  void sendControl(int peer, std::string_view message) override;
  void expectPut(int peer) override { lanes_[peer].endpoints[0]->expectPut(peer); }
  bool progress(Handler& handler) override;
  [[nodiscard]] bool drained() const override;
  [[nodiscard]] bool drainedFor(int peer) const override;
  [[nodiscard]] uint64_t mark() override;
  [[nodiscard]] bool drainedUpTo(uint64_t mark) const override;
  int prepareToSleep() override;
  void close(int peer, std::string_view closeMessage) override;
  [[nodiscard]] bool closing() const override;

  [[nodiscard]] const RmaConfig& config() const { return config_; }
  [[nodiscard]] const Devices& devicesInUse() const { return devices_; }
  // Over all endpoints, and for any thread.
  [[nodiscard]] uint64_t bytesSent() const;
  [[nodiscard]] uint64_t messagesSent() const;

 private:
  struct Rail {
    uint16_t device;
    std::vector<uint16_t> deviceOfPeer;  // By rank.
    std::unique_ptr<RmaEndpoint> endpoint;
  };
  struct Lanes {
    [[nodiscard]] std::span<RmaEndpoint* const> all() const { return std::span(endpoints).first(count); }

    std::array<RmaEndpoint*, kMostNics> endpoints{};
    uint8_t count = 0;
    uint8_t next = 0;
  };
  // Of a peer some of whose lanes have closed. The others may yet deliver its last puts.
  struct Parting {
    Deadline deadline;
    std::string reason;
    std::optional<std::string> closeMessage;
    size_t closedLanes = 0;
  };
  class Merger;

  std::vector<std::vector<ListenHandle>> gatherListenHandles(const Gather& gather) const;
  bool reportPartings(Handler& handler);

  RmaConfig config_;
  Devices devices_;
  std::vector<Rail> rails_;
  std::vector<Lanes> lanes_;  // By rank.
  std::map<int, Parting> partings_;
  Descriptor events_;  // With several rails: watches the descriptor of each.
};

}  // namespace epccl::net
