#pragma once

#include <atomic>
#include <future>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "health/rank_set.h"

namespace epccl::health {

// The watchdog's way into the workspaces of its node. On a GPU that takes a copy, which CUDA holds up while
// another thread loads code, and loading waits for the very kernel that the watchdog may have to end. That
// kernel then does the work instead (StatusBlock::request). For one thread.
class WorkspaceReader {
 public:
  // The arguments must outlive the reader.
  WorkspaceReader(Engine& engine, StatusBlock& statusBlock, int rank, const WorkspaceMap& map,
                  std::span<std::byte* const> workspaces)
      : engine_(engine), statusBlock_(statusBlock), rank_(rank), map_(map), workspaces_(workspaces) {
    std::atomic_ref(statusBlock.answer) = 0;  // one to an earlier reader may bear this one's first ticket
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const WorkspaceMap& map() const { return map_; }
  [[nodiscard]] bool isOnNode(int peer) const { return workspaces_[peer] != nullptr; }

  RankState progressOf(int rank);
  uint64_t ownSignal(uint32_t offset);
  void evict(int peer);  // masks it for good, having told it if it is on this node
  void tell(int rank);   // of this node, that it is evicted
  RankSet masked();      // while no call runs

 private:
  using Words = std::vector<uint32_t>;

  template <class T>
  T read(int rank, uint32_t offset);
  void write(int rank, uint32_t offset, HostRequest::Access access);
  [[nodiscard]] uint32_t valueFor(HostRequest::Access access) const;
  Words run(HostRequest request, size_t words);
  [[nodiscard]] Words copy(const HostRequest& request, size_t words) const;
  [[nodiscard]] bool copyEnds(std::chrono::milliseconds within) const;
  bool askKernel(HostRequest request, Words& answers);

  Engine& engine_;
  StatusBlock& statusBlock_;
  int rank_;
  const WorkspaceMap& map_;
  std::span<std::byte* const> workspaces_;
  uint8_t ticket_ = 0;
  std::future<Words> copy_;  // the latest, which may outlast its use
};

}  // namespace epccl::health
