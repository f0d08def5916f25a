#include "support/rank.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <thread>

#include "support/nodes.h"

namespace epccl::test {

Rank::Rank(int id, int ranks, Board& board, Engine& engine, const epcclConfig_t& config)
    : id(id),
      ranks(ranks),
      onGpu(config.device == epcclDeviceCuda),
      config(config),
      engine(engine),
      stream(engine.stream(0)),
      board_(board) {}

// A futex, because it works between processes and can be left when a peer has failed.
void Rank::barrier() {
  const uint32_t generation = board_.generation;
  if (++board_.arrived == static_cast<uint32_t>(ranks)) {
    board_.arrived = 0;
    ++board_.generation;
    ++board_.heartbeat;
    syscall(SYS_futex, &board_.generation, FUTEX_WAKE, INT_MAX);
  }
  while (board_.generation == generation) {
    if (board_.failures != 0) throw Abandoned{};
    const timespec patience{.tv_nsec = 200'000'000};
    syscall(SYS_futex, &board_.generation, FUTEX_WAIT, generation, &patience);
  }
}

int Rank::nodeCount() const { return nodes.nodeOfRank.empty() ? 1 : std::ranges::max(nodes.nodeOfRank) + 1; }

int64_t Rank::sumOverRanks(int64_t value) {
  board_.total += value;
  barrier();
  const int64_t total = board_.total;
  barrier();
  board_.total -= value;
  return total;
}

epcclCommStats_t Rank::stats() {
  wait();
  epcclCommStats_t stats = EPCCL_COMM_STATS_INITIALIZER;
  REQUIRE_OK(epcclCommGetStats(comm, &stats));
  return stats;
}

void Rank::quietly(const std::function<void()>& action) {
  engine.synchronize();
  barrier();
  action();
  barrier();
}

epcclUniqueId Rank::newId() {
  if (id == 0) REQUIRE_OK(epcclGetUniqueId(&board_.id));
  barrier();
  const epcclUniqueId shared = board_.id;
  barrier();
  return shared;
}

void Rank::lag(int milliseconds) { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); }

void Rank::launched(ncclResult_t result, const char* call) {
  latestCall_ = call;
  latestReturn_ = std::chrono::steady_clock::now();
  if (!expectingReport_) {
    requireOk(result, call, __FILE__, __LINE__);
  } else if (returned_ == ncclSuccess) {
    returned_ = result;
  }
}

void Rank::wait() {
  engine.synchronize();
  board_.heartbeat.fetch_add(1, std::memory_order_relaxed);  // relaxed, or it would hide races from TSan
  ncclResult_t asynchronousError = ncclSuccess;
  REQUIRE_OK(epcclCommGetAsyncError(comm, &asynchronousError));
  REQUIRE_OK(asynchronousError);
}

void Rank::expectReport(ncclResult_t code, Words words, const std::function<void()>& calls) {
  returned_ = ncclSuccess;
  expectingReport_ = true;
  calls();
  expectingReport_ = false;
  engine.synchronize();
  ncclResult_t error = ncclSuccess;
  REQUIRE_OK(epcclCommGetAsyncError(comm, &error));
  requireError(error, code, words, "epcclCommGetAsyncError");

  const bool final = code != ncclInvalidArgument;
  // On the GPU a call returns before it runs, but the next one may already know of a final error.
  if (!(onGpu && final && returned_ == code)) REQUIRE_EQ(returned_, onGpu ? ncclSuccess : code);
  REQUIRE_OK(epcclCommGetAsyncError(comm, &error));
  REQUIRE_EQ(error, final ? code : ncclSuccess);
}

void Rank::note(std::string text) {
  const std::lock_guard lock(mutex_);
  note_ = std::move(text);
}

std::string Rank::status() const {
  const std::lock_guard lock(mutex_);
  const std::string where = nodeCount() == 1 ? "" : join({" on nodes ", hostIds(nodes.nodeOfRank)});
  // The age tells a rank that was late to make its call from one whose call was held up.
  const auto age = (std::chrono::steady_clock::now() - latestReturn_.load()) / std::chrono::milliseconds(1);
  return join({"rank ", id, " of ", ranks, where, ", latest call ", latestCall_.load(), " ", age, " ms ago",
               note_.empty() ? "" : ", ", note_});
}

}  // namespace epccl::test
