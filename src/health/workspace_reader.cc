#include "health/workspace_reader.h"

#include <bit>
#include <cstring>

#include "health/rank_state.h"

namespace epccl::comm {

using namespace std::chrono_literals;

RankState Probe::stateOf(int rank) {
  return engine_.cudaDevice() < 0 ? readRankState(engine_, workspaces_[rank]) : read<RankState>(rank, 0);
}

uint64_t Probe::ownSignal(uint32_t offset) {
  if (engine_.cudaDevice() >= 0) return read<uint64_t>(rank_, offset);
  return std::atomic_ref(*reinterpret_cast<uint64_t*>(workspaces_[rank_] + offset));
}

void Probe::evict(int peer) {
  const auto offset = static_cast<uint32_t>(map_.maskOffset + peer * sizeof(Mask));
  if (engine_.cudaDevice() >= 0) {
    run({offset, static_cast<uint16_t>(rank_), 0, 1}, 1);
  } else {
    std::atomic_ref(*reinterpret_cast<Mask*>(workspaces_[rank_] + offset)).store(kMaskEvicted);
  }
}

template <class T>
T Probe::read(int rank, uint32_t offset) {
  T value;
  std::memcpy(&value,
              run({offset, static_cast<uint16_t>(rank), 0, 0}, sizeof value / sizeof(uint32_t)).data(),
              sizeof value);
  return value;
}

Probe::Words Probe::run(Errand errand, size_t words) {
  Words answers(words);
  if (copy_.valid() && askKernel(errand, answers)) return answers;  // an earlier copy is still held up
  copy_ = std::async(std::launch::async, &Probe::copy, this, errand, words);
  return !copyEnds(100ms) && askKernel(errand, answers) ? answers : copy_.get();
}

Probe::Words Probe::copy(const Errand& errand, size_t words) const {
  Words values(words, kMaskEvicted);
  std::byte* place = workspaces_[errand.rank] + errand.offset;
  const size_t bytes = words * sizeof(uint32_t);
  errand.evicts != 0 ? engine_.copy(place, values.data(), bytes) : engine_.copy(values.data(), place, bytes);
  return values;
}

bool Probe::copyEnds(std::chrono::milliseconds within) const {
  return copy_.wait_for(within) == std::future_status::ready;
}

// False once the copy has ended, as then no kernel need be there to answer.
bool Probe::askKernel(Errand errand, Words& answers) {
  const std::atomic_ref question(link_.errand);
  size_t answered = 0;
  for (; answered < answers.size() && !copyEnds(0ms); errand.offset += sizeof(uint32_t)) {
    ticket_ = ticket_ % Errand::kTickets + 1;
    errand.ticket = ticket_;
    question = std::bit_cast<uint64_t>(errand);
    uint64_t answer = 0;
    while (stepOf(answer = std::atomic_ref(link_.answer)) != ticket_ && !copyEnds(1ms)) continue;
    if (stepOf(answer) == ticket_) answers[answered++] = valueOf(answer);
  }
  question = 0;
  return answered == answers.size();
}

}  // namespace epccl::comm
