// Which NICs join two ranks. A rail is the NICs that have the same index in every machine's list of devices.
// Where two lists differ in length, as when a storage port is down, only ports that are worth using count.
#pragma once

#include <array>
#include <functional>
#include <span>

#include "net/devices.h"

namespace epccl::net {

constexpr size_t kMostNics = 4;  // That a rank counts as its own.

// Collective: every rank's part, in rank order. Parts are of one size, at most kLargestPart.
using Gather = std::function<std::vector<std::string>(std::string_view part)>;
constexpr size_t kLargestPart = 64;

class RailMap {
 public:
  struct Nics {
    uint16_t devices;  // In its machine's list.
    uint16_t count;
    std::array<uint16_t, kMostNics> own;  // The nearest first.
    uint64_t passedOver = 0;              // A bit for each of the first devices that is not worth using.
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

  // Collective. `own` are indices into `devices`. Whether rails cross is EPCCL_CROSS_NIC's to say, or else is
  // tried out. So are the NICs beyond each rank's nearest, and if one fails, none of them is used.
  static RailMap agree(const Devices& devices, std::span<const size_t> own, int rank,
                       std::span<const int> peers, const Gather& gather);

  // Never empty, and the same at both ends.
  [[nodiscard]] std::vector<Lane> lanes(int rank, int peer) const;
  // How many of its own NICs a rank uses, the nearest first.
  [[nodiscard]] size_t nicsOf(int rank) const { return nicsOfRank_[rank].count; }

 private:
  std::vector<Nics> nicsOfRank_;
  bool cross_;
};

template <class T>
std::vector<T> gatherValues(const Gather& gather, const T& mine) {
  static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= kLargestPart);
  std::vector<T> all;
  for (const std::string& part : gather({reinterpret_cast<const char*>(&mine), sizeof mine}))
    part.copy(reinterpret_cast<char*>(&all.emplace_back()), sizeof(T));
  return all;
}

}  // namespace epccl::net
