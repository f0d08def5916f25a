#include "soak/episode.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <malloc.h>

#include <filesystem>
#include <fstream>

#include "reference/workload.h"

namespace epccl::soak {

Episode Episode::draw(uint64_t seed, int64_t steps, Fate fate, epcclDevice_t device) {
  reference::Random random(seed);
  Episode episode{.seed = seed, .steps = steps, .device = device};
  episode.ranks = static_cast<int>(random.between(2, kWorkers));
  episode.rotation = static_cast<int>(random.between(0, episode.ranks - 1));
  episode.ringBytes = random.pick({0, 0, 1, 16 << 10, 256 << 10});
  episode.firstStep = random.pick({1U, 1U << 31, 0U}) - static_cast<uint32_t>(random.between(0, 2 * steps));
  episode.splitTokens = random.pick({0, 32});
  const int mostNodes = random.pick({1, 1, 2, 2, kWorkers});
  for (int rank = 1, nodes = 1; rank < episode.ranks; ++rank) {
    episode.nodeOfRank[rank] = static_cast<int>(random.between(0, std::min(nodes, mostNodes - 1)));
    nodes = std::max(nodes, episode.nodeOfRank[rank] + 1);
  }
  episode.linkRingBytes = random.pick({1, 64 << 10, 1 << 20});
  episode.victim = fate != Fate::kNoVictim ? static_cast<int>(random.between(1, episode.ranks - 1)) : kNobody;
  episode.killsInCreation = fate == Fate::kKilled && random.chance(0.08);
  episode.aborts = fate == Fate::kAborts;
  episode.masking = !episode.killsInCreation && random.chance(0.3);
  return episode;
}

std::string Episode::describe() const {
  return fmt::format("ranks on nodes {}, rings of {} and {}, first step {}{}{}", fmt::join(nodes(), ","),
                     ringBytes, linkRingBytes, firstStep, masking ? ", masking" : "",
                     victim == kNobody
                         ? ""
                         : fmt::format(", rank {} {}{}", rankOf(victim), aborts ? "aborts" : "is killed",
                                       killsInCreation ? " in creation" : ""));
}

Resources Resources::measure(bool onGpu) {
  const auto entriesOf = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  int64_t shared = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);)
    shared += line.find("/memfd:") != std::string::npos ? 1 : 0;
  const struct mallinfo2 heap = mallinfo2();
  return {entriesOf("/proc/self/fd"), entriesOf("/proc/self/task"), shared,
          static_cast<int64_t>(heap.uordblks + heap.hblkhd),
          onGpu ? static_cast<int64_t>(test::freeGpuBytes()) : 0};
}

std::string Resources::describe() const {
  return fmt::format("{} descriptors, {} threads, {} shared mappings, {} KiB of heap{}", descriptors, threads,
                     sharedMappings, heapBytes >> 10,
                     freeGpuBytes == 0 ? "" : fmt::format(", {} MiB free on the GPU", freeGpuBytes >> 20));
}

}  // namespace epccl::soak
