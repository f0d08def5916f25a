// Which NICs join two ranks. A rail is the NICs that have the same index in every machine's list of devices.
// Where two lists differ in length, as when a storage port is down, only ports that are worth using count.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace epccl::net {

constexpr size_t kMostNics = 4;  // That a rank counts as its own.

class RailMap {
 public:
  static constexpr size_t kMaskedDevices = 64;

  struct Nics {
    uint16_t devices;  // In its machine's list.
    uint16_t count;
    std::array<uint16_t, kMostNics> own;  // The nearest first.
    uint64_t passedOver = 0;  // A bit for each of the first kMaskedDevices that is not worth using.
  };
  // One way between two ranks.
  struct Lane {
    uint16_t ours;
    uint16_t theirs;
    bool operator==(const Lane&) const = default;
  };

  // Unless rails `cross`, both ends of a lane are on one rail, and one of them may be a NIC that is not its
  // rank's own.
  RailMap(std::vector<Nics> nicsOfRank, bool cross) : nicsOfRank_(std::move(nicsOfRank)), cross_(cross) {}

  // Never empty, and the same at both ends.
  [[nodiscard]] std::vector<Lane> lanes(int rank, int peer) const;
  // How many of its own NICs a rank uses, the nearest first.
  [[nodiscard]] size_t nicsOf(int rank) const { return nicsOfRank_[rank].count; }

 private:
  std::vector<Nics> nicsOfRank_;
  bool cross_;
};

}  // namespace epccl::net
