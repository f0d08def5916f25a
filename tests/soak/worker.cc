// One process of the soak: a rank of one episode after another.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <thread>

#include "soak/episode.h"
#include "soak/exchange.h"
#include "support/masking.h"
#include "support/random_step.h"

namespace epccl::soak {
namespace {

using namespace test;

constexpr int64_t kBudget = 1 << 15;
constexpr size_t kRegisteredBytes = 1 << 20;
constexpr double kNever = 1e6;           // seconds, so that no time-out hides a hang or explains an error
constexpr int64_t kRoundsAfterMask = 8;  // counted from the victim's last

class Life {
 public:
  Life(Control& control, const Episode& episode, int worker, Engine& engine)
      : control_(control),
        episode_(episode),
        own_(control.workers[worker]),
        rank_(episode.rankOf(worker), episode.ranks, control.board, engine, configOf(episode)),
        delays_(reference::mix({episode.seed, static_cast<uint64_t>(worker)})) {}

  // A rank leaves right after its last call, waiting for nobody.
  void live() {
    try {
      if (create()) playRounds();
      REQUIRE_OK(epcclCommDestroy(rank_.comm));
    } catch (const std::exception& failure) {
      throw Failure(rank_.status() + ":\n" + failure.what());
    }
  }

 private:
  static epcclConfig_t configOf(const Episode& episode) {
    epcclConfig_t config = EPCCL_CONFIG_INITIALIZER;
    config.device = episode.device;
    config.sms = 8;
    // Nobody can know of a rank that dies before it has joined.
    config.timeoutSeconds = episode.killsInCreation ? 2 : kNever;
    config.splitTokens = episode.splitTokens;
    config.splitRowBytes = 1024;
    config.masking = episode.masking ? 1 : 0;
    return config;
  }

  bool create() {
    setenv("EPCCL_RING_BYTES", std::to_string(episode_.ringBytes).c_str(), 1);
    setenv("EPCCL_FIRST_STEP", std::to_string(episode_.firstStep).c_str(), 1);
    setenv("EPCCL_LINK_RING_BYTES", std::to_string(episode_.linkRingBytes).c_str(), 1);
    setenv("EPCCL_HOSTID", std::to_string(episode_.nodeOfRank[rank_.id]).c_str(), 1);
    rank_.nodes.nodeOfRank = episode_.nodes();
    epcclUniqueId id{};
    if (rank_.id == 0) REQUIRE_OK(epcclGetUniqueId(&id));
    if (episode_.ranks > 1) {
      if (rank_.id == 0) {
        control_.board.id = id;
        control_.hasId = true;
      }
      while (!control_.hasId) usleep(200);
      id = control_.board.id;
    }
    void* registered = nullptr;
    ncclResult_t result = epcclCommInitRank(&rank_.comm, rank_.ranks, id, rank_.id, nullptr, &rank_.config);
    if (result == ncclSuccess) result = epcclCommSetTimeout(rank_.comm, kNever);
    if (result == ncclSuccess) result = epcclMemAlloc(rank_.comm, &registered, kRegisteredBytes);
    if (result == ncclRemoteError && episode_.killsInCreation) return false;
    REQUIRE_OK(result);
    registered_ = {static_cast<std::byte*>(registered), kRegisteredBytes};
    return true;
  }

  void playRounds() {
    std::jthread aborter;
    if (isToAbort()) {
      aborter = std::jthread([this](const std::stop_token& stop) {
        while (control_.killedAt == 0 && !stop.stop_requested()) usleep(200);
        epcclCommAbort(rank_.comm);
      });
    }
    try {
      for (int64_t round = 1; goesOnWith(round) && play(round); ++round) continue;
    } catch (const Failure& failure) {
      // Unlike a death, an abort also fails a rank between its calls.
      if (std::strstr(failure.what(), "aborted the communicator") == nullptr || !lostVictim()) throw;
    }
  }

  [[nodiscard]] int victim() const { return episode_.rankOf(episode_.victim); }
  [[nodiscard]] bool isToAbort() const { return episode_.aborts && rank_.id == victim(); }
  [[nodiscard]] int64_t victimsRound() const { return control_.workers[episode_.victim].round; }

  [[nodiscard]] bool goesOnWith(int64_t round) const {
    if (episode_.victim == kNobody) return steps_ < episode_.steps;
    return !masked_ || round <= victimsRound() + kRoundsAfterMask;
  }

  RandomStep draw(uint64_t seed, bool inRegistered, bool withoutVictim) {
    constexpr uint32_t kIncomplete = 1 << 10;  // its bit among the optional outputs
    RandomStep drawn = drawStep(rank_, seed, kBudget, inRegistered ? registered_ : std::span<std::byte>());
    drawn.dispatch.flags |= EPCCL_DROP_OVERFLOW;
    drawn.dispatch.omitted &= ~kIncomplete;
    drawn.combine.omitOptionalOutputs = false;
    if (withoutVictim) {
      drawn.routing = without(*drawn.routing, victim());
      drawn.unbounded = without(*drawn.unbounded, victim(), true);
    }
    return drawn;
  }

  // One step, or two whose calls alternate, and now and then an all-to-all. False once the communicator has
  // failed.
  bool play(int64_t round) {
    own_.round = round;
    reference::Random agreed(reference::mix({episode_.seed, 0, static_cast<uint64_t>(round)}));
    const bool withoutVictim = masked_ && round > victimsRound() + 1;
    std::deque<Exchange> exchanges;
    std::string note = join({"round ", round});
    for (int count = agreed.chance(0.25) ? 2 : 1; count > 0; --count) {
      const uint64_t seed = agreed.next();
      rank_.nodes.direct = agreed.chance(0.3) || episode_.masking;
      const RandomStep drawn = draw(seed, exchanges.empty(), withoutVictim);
      rank_.note(note += (rank_.nodes.direct ? "\n  direct" : "") +
                         describe(*drawn.routing, rank_.id, drawn.dispatch, drawn.combine));
      exchanges.emplace_back(rank_, drawn, seed);
    }
    steps_ += std::ssize(exchanges);

    try {
      for (int phase = 0; phase < Exchange::kPhases; ++phase) {
        for (Exchange& exchange : exchanges) {
          if (delays_.chance(0.01)) usleep(delays_.between(0, delays_.pick({100, 3000})));
          exchange.run(phase);
        }
      }
      rank_.wait();
    } catch (const Failure&) {
      if (!lostVictim()) throw;
      for (Exchange& exchange : exchanges) exchange.checkUnflagged();
      return false;
    }
    if (episode_.masking) readMask();
    try {
      for (Exchange& exchange : exchanges) exchange.check();
      own_.checkedSteps += std::ssize(exchanges);
    } catch (const Failure&) {
      // Which calls of its last round and the next still had the victim, each survivor saw for itself.
      // One that aborts in a call is masked at once, also by those that are still in the call before.
      if (!episode_.masking || control_.killedAt == 0) throw;
      if (round < victimsRound() - (episode_.aborts ? 1 : 0) || round > victimsRound() + 1) throw;
    }
    if (episode_.aborts && !episode_.masking && !meet()) return false;
    return (episode_.masking && episode_.victim != kNobody) || !agreed.chance(0.2) ||
           exchangeAll(agreed.next());
  }

  // So that an abort may also find a rank waiting in the bootstrap.
  bool meet() {
    void* nothing = nullptr;
    if (epcclMemAlloc(rank_.comm, &nothing, 0) == ncclSuccess) return true;
    REQUIRE(control_.killedAt != 0);
    while (!lostVictim()) usleep(1000);
    return false;
  }

  bool exchangeAll(uint64_t seed) {
    try {
      runRandomAllToAll(rank_, seed, kBudget * 8);
    } catch (const Failure&) {
      if (!lostVictim()) throw;
      return false;
    }
    return true;
  }

  // Whether the communicator has failed as it should.
  bool lostVictim() {
    rank_.engine.synchronize();
    ncclResult_t error = ncclSuccess;
    REQUIRE_OK(epcclCommGetAsyncError(rank_.comm, &error));
    if (error == ncclSuccess || control_.killedAt == 0 || (episode_.masking && !isToAbort())) return false;
    own_.noticedAt = nanoseconds();
    REQUIRE_ERROR(error, ncclRemoteError,
                  episode_.killsInCreation
                      ? " is gone"
                      : join({"rank ", victim(), episode_.aborts ? " aborted" : " is gone"}));
    return true;
  }

  // Others may have finished the episode and left, but not while it has a victim to kill.
  void readMask() {
    if (episode_.victim == kNobody || masked_ || isToAbort()) return;
    const std::vector<int32_t> mask = maskOf(rank_);
    masked_ = mask[victim()] == 1;
    REQUIRE_EQ(std::ranges::count(mask, 0), rank_.ranks - (masked_ ? 1 : 0));
    if (!masked_) return;
    REQUIRE(control_.killedAt != 0);
    own_.noticedAt = nanoseconds();
    while (episode_.aborts && control_.workers[episode_.victim].noticedAt == 0)
      usleep(200);  // its round is then final
  }

  Control& control_;
  const Episode episode_;
  Control::Worker& own_;
  Rank rank_;
  reference::Random delays_;
  std::span<std::byte> registered_;
  int64_t steps_ = 0;
  bool masked_ = false;
};

}  // namespace

int work(Control& control, int worker, epcclDevice_t device) try {
  const bool onGpu = device == epcclDeviceCuda;
  const std::unique_ptr<Engine> host = makeCpuEngine();
  Engine& engine = onGpu ? cudaEngine(worker, 16 << 20) : *host;
  engine.select();
  Control::Worker& own = control.workers[worker];

  // Alone first, so that what a process sets up only once does not count as growth.
  Life(control, {.seed = 1, .steps = 3, .device = device, .ranks = 1, .victim = kNobody}, worker, engine)
      .live();
  own.first = own.latest = Resources::measure(onGpu);
  for (uint32_t finished = control.started; !control.over; usleep(500)) {
    own.finished = finished;
    if (control.started == finished) continue;
    finished = control.started;
    if (worker < control.episode.ranks) Life(control, control.episode, worker, engine).live();
    own.latest = Resources::measure(onGpu);
  }
  return EXIT_SUCCESS;
} catch (const std::exception& failure) {
  fmt::print(stderr, "soak: {}\n", failure.what());
  std::_Exit(EXIT_FAILURE);  // its communicator is still running
}

}  // namespace epccl::soak
