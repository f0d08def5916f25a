#include "health/workspace_reader.h"

#include <bit>
#include <cstring>

#include "health/rank_state.h"

namespace epccl::health {

using namespace std::chrono_literals;

RankState WorkspaceReader::progressOf(int rank) {
  return engine_.cudaDevice() < 0 ? readRankState(engine_, workspaces_[rank]) : read<RankState>(rank, 0);
}

uint64_t WorkspaceReader::ownSignal(uint32_t offset) {
  if (engine_.cudaDevice() >= 0) return read<uint64_t>(rank_, offset);
  return std::atomic_ref(*reinterpret_cast<uint64_t*>(workspaces_[rank_] + offset));
}

// In this order, so that the peer can tell before this rank reuses anything that it may read.
void WorkspaceReader::evict(int peer) {
  if (isOnNode(peer)) tell(peer);
  write(rank_, static_cast<uint32_t>(map_.maskOffset + peer * sizeof(Mask)), HostRequest::Access::kEvict);
}

void WorkspaceReader::tell(int rank) {
  write(rank, offsetof(RankState, evictedBy), HostRequest::Access::kTell);
}

RankSet WorkspaceReader::masked() {
  std::vector<Mask> masks(map_.ranks);
  engine_.allocator().copy(masks.data(), workspaces_[rank_] + map_.maskOffset, std::span(masks).size_bytes());
  RankSet found;
  for (int peer = 0; peer < map_.ranks; ++peer) found[peer] = masks[peer] != kMaskClear;
  return found;
}

uint32_t WorkspaceReader::valueFor(HostRequest::Access access) const {
  return access == HostRequest::Access::kEvict ? kMaskEvicted : rank_ + 1;
}

void WorkspaceReader::write(int rank, uint32_t offset, HostRequest::Access access) {
  if (engine_.cudaDevice() >= 0) {
    run({offset, static_cast<uint16_t>(rank), 0, access}, 1);
  } else {
    std::atomic_ref(*reinterpret_cast<uint32_t*>(workspaces_[rank] + offset)).store(valueFor(access));
  }
}

template <class T>
T WorkspaceReader::read(int rank, uint32_t offset) {
  T value;
  std::memcpy(&value,
              run({offset, static_cast<uint16_t>(rank), 0, HostRequest::Access::kRead},
                  sizeof value / sizeof(uint32_t))
                  .data(),
              sizeof value);
  return value;
}

WorkspaceReader::Words WorkspaceReader::run(HostRequest request, size_t words) {
  Words answers(words);
  if (copy_.valid() && askKernel(request, answers)) return answers;  // an earlier copy is still held up
  copy_ = std::async(std::launch::async, &WorkspaceReader::copy, this, request, words);
  return !copyEnds(100ms) && askKernel(request, answers) ? answers : copy_.get();
}

WorkspaceReader::Words WorkspaceReader::copy(const HostRequest& request, size_t words) const {
  Words values(words, valueFor(request.access));
  std::byte* place = workspaces_[request.rank] + request.offset;
  const size_t bytes = words * sizeof(uint32_t);
  Allocator& allocator = engine_.allocator();
  request.access != HostRequest::Access::kRead ? allocator.copy(place, values.data(), bytes)
                                               : allocator.copy(values.data(), place, bytes);
  return values;
}

bool WorkspaceReader::copyEnds(std::chrono::milliseconds within) const {
  return copy_.wait_for(within) == std::future_status::ready;
}

// False once the copy has ended, as then no kernel need be there to answer.
bool WorkspaceReader::askKernel(HostRequest request, Words& answers) {
  const std::atomic_ref question(statusBlock_.request);
  size_t answered = 0;
  for (; answered < answers.size() && !copyEnds(0ms); request.offset += sizeof(uint32_t)) {
    ticket_ = ticket_ % HostRequest::kTickets + 1;
    request.ticket = ticket_;
    question = std::bit_cast<uint64_t>(request);
    uint64_t answer = 0;
    while (stepOf(answer = std::atomic_ref(statusBlock_.answer)) != ticket_ && !copyEnds(1ms)) continue;
    if (stepOf(answer) == ticket_) answers[answered++] = valueOf(answer);
  }
  question = 0;
  return answered == answers.size();
}

}  // namespace epccl::health
