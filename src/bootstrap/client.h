#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/listener.h"
#include "base/roster.h"
#include "bootstrap/frames.h"
#include "status/status.h"

namespace epccl::bootstrap {

// The public function on whose behalf ranks hold a round; ranks that differ in it get an error.
enum class Purpose : uint32_t { kCreation, kMemAlloc, kGetNccl, kAdmit, kSuspend, kResume };

// One rank's connection to a root. All ranks make the same calls on it. Once it has broken, every call
// throws.
class Bootstrap {
 public:
  Bootstrap(const ListenHandle& root, int rank, int ranks, const status::Status& status);
  // Among some of a communicator's ranks. All but roster() then goes by places in that.
  Bootstrap(const ListenHandle& root, int member, Roster roster, const status::Status& status);

  [[nodiscard]] const Roster& roster() const { return roster_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] Deadline deadline() const { return status_.deadline(); }
  [[nodiscard]] double timeoutSeconds() const { return status_.timeoutSeconds(); }
  void setPurpose(Purpose purpose) { purpose_ = purpose; }

  std::vector<std::string> gatherBytes(std::string_view part);
  void barrier() { gatherBytes({}); }

  template <class T>
  std::vector<T> gather(const T& mine) {
    std::vector<T> all;
    for (std::string_view part : gatherBytes(toBytes(mine))) all.push_back(take<T>(part));
    return all;
  }

  // Lists may differ in length. Every rank gets every list, so none should grow with the number of ranks.
  template <class T>
  std::vector<std::vector<T>> gatherLists(const std::vector<T>& mine) {
    std::string bytes;
    for (const T& value : mine) bytes += toBytes(value);
    std::vector<std::vector<T>> all;
    for (std::string_view part : gatherBytes(bytes)) {
      for (all.emplace_back(); !part.empty();) all.back().push_back(take<T>(part));
    }
    return all;
  }
  [[nodiscard]] uint64_t bytesReceived() const { return bytesReceived_; }

  // Runs a local step. If it throws on any rank, this throws on all, and the bootstrap goes on.
  void together(const std::function<void()>& step);

  // For waits outside the bootstrap: throws once a peer has failed or gone, or the deadline has passed.
  void checkWhile(const Deadline& deadline, std::string_view doing);

  // This rank's call was rejected. Unless it joins the round soon after the others begin to wait, the
  // bootstrap breaks.
  void reject(std::string_view reason);

  // Breaks the bootstrap and tells all ranks why, without waiting for them.
  void quit(std::string_view reason) noexcept;

 private:
  std::optional<Frame> receive(const Deadline& deadline);
  std::string awaitAnswer(std::string_view part);

  int rank_;
  int ranks_;
  Roster roster_;
  const status::Status& status_;
  Purpose purpose_ = Purpose::kCreation;
  uint64_t bytesReceived_ = 0;
  Socket socket_;
  FrameReader reader_;
  std::optional<Error> broken_;
};

}  // namespace epccl::bootstrap
