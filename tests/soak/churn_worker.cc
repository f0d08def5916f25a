// One rank of the soak of membership. It serves as docs/failures.md says to.
#include <fcntl.h>
#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <cstring>

#include "base/descriptor.h"
#include "soak/churn.h"
#include "soak/echo.h"
#include "soak/exchange.h"
#include "support/all_to_all.h"
#include "support/masking.h"

namespace epccl::soak {
namespace {

using namespace test;

constexpr int64_t kBudget = 1 << 14;
constexpr size_t kRegisteredBytes = 1 << 20;
constexpr double kPatienceSeconds = 60;

class Server {
 public:
  Server(Churn& churn, int rank, Engine& engine, const epcclConfig_t& config)
      : churn_(churn), life_(churn.workers[rank].lives), rank_(rank, kWorkers, churn.board, engine, config) {
    rank_.nodes = {{churn.job.nodeOfRank.begin(), churn.job.nodeOfRank.end()}, true};
  }

  void live() try {
    const bool joins = start();
    if (joins) comeIn();
    for (;;) {
      try {
        if (!playRound()) break;
      } catch (const Failure& failure) {
        if (!isVictim() || (std::strstr(failure.what(), "evicted") == nullptr && !churn_.upsetsSetUp)) throw;
        own().toldAt = nanoseconds();
        rank_.engine.synchronize();
        if (isReplaced()) break;
        comeIn();
      }
    }
    graph_.reset();
    fixed_.reset();
    echo_.reset();
    REQUIRE_OK(epcclCommDestroy(rank_.comm));
  } catch (const std::exception& failure) {
    throw Failure(rank_.status() + ":\n" + failure.what());
  }

 private:
  [[nodiscard]] bool isReplaced() const { return churn_.workers[rank_.id].lives != life_; }
  [[nodiscard]] bool isVictim() const { return (churn_.victims >> rank_.id & 1) != 0 || isReplaced(); }
  Churn::Worker& own() { return isReplaced() ? unheeded_ : churn_.workers[rank_.id]; }

  bool start() {
    const int sponsor = churn_.sponsor;
    if (sponsor != kNobody) {
      REQUIRE_OK(epcclCommJoin(&rank_.comm, churn_.workers[sponsor].token, rank_.id, &rank_.config));
    } else {
      if (rank_.id == 0) REQUIRE_OK(epcclGetUniqueId(&churn_.board.id));
      if (rank_.id == 0) churn_.hasId = true;
      while (!churn_.hasId) usleep(1000);
      REQUIRE_OK(epcclCommInitRank(&rank_.comm, churn_.job.firstRanks, churn_.board.id, rank_.id, nullptr,
                                   &rank_.config));
    }
    REQUIRE_OK(epcclCommGetToken(rank_.comm, &own().token));
    // On a GPU this one graph serves for the whole life of the process.
    fixed_.emplace(rank_, fixedRouting_, DispatchOptions{.flags = EPCCL_WEIGHTED},
                   CombineOptions{.flags = EPCCL_WEIGHTED});
    echo_.emplace(rank_);
    if (rank_.onGpu) graph_.emplace(rank_.stream, [&] { runFixed(); });
    void* registered = nullptr;
    REQUIRE_OK(epcclMemAlloc(rank_.comm, &registered, kRegisteredBytes));
    registered_ = {static_cast<std::byte*>(registered), kRegisteredBytes};
    int changed = 1;
    REQUIRE_OK(epcclCommAgree(rank_.comm, mask_.data(), &changed, rank_.stream));
    REQUIRE_EQ(changed, 0);
    REQUIRE_OK(epcclCommSetTimeout(rank_.comm, churn_.job.timeoutSeconds));
    return sponsor != kNobody;
  }

  void runFixed() {
    fixed_->run();
    echo_->run();
  }

  void comeIn() {
    while (!churn_.mayReturn) usleep(1000);
    ++own().requests;
    ncclResult_t admitted = ncclSuccess;
    do {
      admitted = epcclCommAdmit(rank_.comm, kPatienceSeconds, mask_.data(), rank_.stream);
    } while (admitted != ncclSuccess && churn_.upsetsSetUp);
    REQUIRE_OK(admitted);
    round_ = churn_.round;
  }

  // All members must find the same. Orders come only while there are no victims.
  Churn::Order takeOrder() {
    if (isVictim()) return Churn::Order::kNone;
    std::atomic<uint64_t>& slot = churn_.orders[round_ % churn_.orders.size()];
    Churn::Order order = churn_.order;
    const uint64_t ours = static_cast<uint64_t>(round_) << 8 | static_cast<uint8_t>(order);
    uint64_t found = slot;
    if (found >> 8 < ours >> 8 && slot.compare_exchange_strong(found, ours)) {
      found = ours;
      if (order == Churn::Order::kSuspend) churn_.order.compare_exchange_strong(order, Churn::Order::kNone);
    }
    return static_cast<Churn::Order>(found & 0xff);
  }

  bool playRound() {
    ++round_;
    const Churn::Order order = takeOrder();
    if (order == Churn::Order::kEnd) return false;
    if (order == Churn::Order::kSuspend) sleepAndWake();
    while (!playStep(reference::mix({churn_.job.seed, static_cast<uint64_t>(round_)})))
      ++churn_.repeatedSteps;
    if (!isVictim()) churn_.round = round_;
    REQUIRE_OK(epcclCommAdmit(rank_.comm, 0, mask_.data(), rank_.stream));
    noteMask();
    ++own().rounds;
    usleep(2000);
    return true;
  }

  void sleepAndWake() {
    ++own().suspensions;
    REQUIRE_OK(epcclCommSuspend(rank_.comm, rank_.stream));
    REQUIRE_ERROR(epcclCommSetMask(rank_.comm, 0, 0, rank_.stream), ncclInvalidUsage, "suspended");
    REQUIRE_OK(epcclCommResume(rank_.comm));
  }

  void noteMask() {
    RankBits bits = 0;
    for (int rank = 0; rank < kWorkers; ++rank) bits |= mask_[rank] << rank;
    if (!isVictim() && (bits & ~churn_.victims) != 0)
      throw Failure(fmt::format("a healthy rank was lost: the mask is {:05b}", bits));
    own().mask = bits;
  }

  [[nodiscard]] RoutingPtr withoutMasked(RoutingPtr routing, bool fitExactly = false) const {
    for (int rank = 0; rank < kWorkers; ++rank) {
      if (mask_[rank] != 0) routing = without(*routing, rank, fitExactly);
    }
    return routing;
  }

  // False if it must be repeated. Otherwise every result is checked against the mask.
  bool playStep(uint64_t seed) {
    RandomStep drawn = drawStep(rank_, seed, kBudget, registered_);
    drawn.dispatch.flags |= EPCCL_DROP_OVERFLOW;
    drawn.routing = withoutMasked(drawn.routing);
    drawn.unbounded = withoutMasked(drawn.unbounded, true);
    rank_.note(join({"round ", round_, describe(*drawn.routing, rank_.id, drawn.dispatch, drawn.combine)}));
    Exchange exchange(rank_, drawn, seed);
    fixed_->load(withoutMasked(fixedRouting_), seed);
    echo_->load(seed);
    const auto mask = mask_;
    AllToAll bytes(rank_, [=](int from, int to) {
      return mask[from] + mask[to] != 0 ? 0 : (seed >> (from + to)) % 40'000;
    });

    for (int phase = 0; phase < Exchange::kPhases; ++phase) exchange.run(phase);
    graph_ ? graph_->launch(rank_.stream) : runFixed();
    bool lostBytes = false;
    try {
      bytes.run();
      rank_.wait();
    } catch (const Failure& failure) {
      if (std::strstr(failure.what(), "the communicator goes on") == nullptr) throw;
      lostBytes = true;
      ncclResult_t again = ncclSuccess;  // the CPU engine gives it twice
      REQUIRE_OK(epcclCommGetAsyncError(rank_.comm, &again));
    }

    int changed = 0;
    REQUIRE_OK(epcclCommAgree(rank_.comm, mask_.data(), &changed, rank_.stream));
    REQUIRE_EQ(changed, mask != mask_);
    noteMask();
    churn_.flaggedCalls += echo_->check(mask, mask_);
    if (changed != 0) {
      exchange.checkGuards();
      return false;
    }
    REQUIRE(!lostBytes);
    exchange.check();
    fixed_->check();
    bytes.check();
    ++churn_.checkedSteps;
    return true;
  }

  Churn& churn_;
  const int64_t life_;
  Churn::Worker unheeded_{};
  Rank rank_;
  const RoutingPtr fixedRouting_ = randomRouting({kWorkers, 2 * kWorkers, 3, epcclMasked}, {5, 2, 9});
  std::optional<Step> fixed_;
  std::optional<Echo> echo_;
  std::optional<Graph> graph_;
  std::span<std::byte> registered_;
  std::array<int32_t, kWorkers> mask_{};
  int64_t round_ = 0;
};

}  // namespace

int serve(Churn& churn, int rank, epcclDevice_t device) try {
  const Churn::Job& job = churn.job;
  if (job.spansNamespaces && (kFarRanks >> rank & 1) != 0) {
    const Descriptor far(open(std::getenv("EPCCL_TEST_NAMESPACE"), O_RDONLY | O_CLOEXEC));
    REQUIRE(setns(far.get(), CLONE_NEWNET) == 0);
  }
  setenv("EPCCL_HOSTID", std::to_string(job.nodeOfRank[rank]).c_str(), 1);
  setenv("EPCCL_RING_BYTES", std::to_string(job.ringBytes).c_str(), 1);
  setenv("EPCCL_LINK_RING_BYTES", "1", 1);
  epcclConfig_t config = EPCCL_CONFIG_INITIALIZER;
  config.device = device;
  config.sms = 2;
  config.timeoutSeconds = kPatienceSeconds;
  config.masking = 1;
  config.maxRanks = kWorkers;
  config.growsAcrossNodes = job.nodeOfRank != decltype(job.nodeOfRank){} ? 1 : 0;

  const std::unique_ptr<Engine> host = makeCpuEngine();
  Engine& engine = device == epcclDeviceCuda ? cudaEngine(rank, 16 << 20) : *host;
  engine.select();
  Server(churn, rank, engine, config).live();
  return EXIT_SUCCESS;
} catch (const std::exception& failure) {
  fmt::print(stderr, "churn: {}\n", failure.what());
  std::_Exit(EXIT_FAILURE);  // its communicator is still running
}

}  // namespace epccl::soak
