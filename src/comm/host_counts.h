#pragma once

#include <atomic>
#include <memory>

#include "engine/allocator.h"
#include "protocol/calls.h"
#include "status/status.h"

namespace epccl::comm {

// Where engines answer EPCCL_HOST_COUNTS. Places are used in turn, and every word carries the ticket of the
// call that it answers, so neither an earlier call nor a replay can be taken for the one awaited.
class HostCounts {
 public:
  static constexpr uint64_t kAnswers = 64;

  // Requests are numbered from 1.
  using Request = uint64_t;

  HostCounts(Allocator& allocator, int mostLocalExperts);

  [[nodiscard]] Request next() const { return latest_ + 1; }
  void issue() { ++latest_; }
  [[nodiscard]] static uint32_t ticket(Request request) { return request % UINT32_MAX + 1; }  // never 0
  [[nodiscard]] uint64_t* wordsOf(Request request) const;

  // Waits for one HostCountsWord of a request.
  [[nodiscard]] uint32_t await(Request request, int word, const status::Status& status) const;

 private:
  size_t answerWords_;
  std::unique_ptr<Memory> memory_;
  std::atomic<Request> latest_ = 0;
};

}  // namespace epccl::comm
