// The supervisor of the soak of membership.
#include <sys/prctl.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "reference/workload.h"
#include "soak/churn.h"
#include "soak/processes.h"

namespace epccl::soak {
namespace {

using test::Failure;

constexpr const char* kUsage = R"(usage: churn_test [FLAG VALUE]...
  --device host|cuda  the engine (host)
  --events N          stops, kills, cuts, readmissions, replacements, growths, suspensions and pauses (1000)
  --seconds N         after which no further event begins (0: no limit)
  --kills 0|1         whether ranks are killed, which MPS does not survive (1)
  --job-events N      of those, in the life of one communicator (40)
  --seed N            of the first communicator (1)
  --timeout-ms N      the communicators' (500)
  --slack-ms N        beyond two time-outs for masking a stopped rank, and 2 s for telling one side of a cut (0)
Links are cut only under tests/api/in_two_namespaces.
)";
constexpr int64_t kMillisecond = 1'000'000;
constexpr int64_t kHangNanoseconds = 90'000 * kMillisecond;

struct ChurnOptions {
  epcclDevice_t device = epcclDeviceHost;
  int64_t events = 1000;
  int64_t seconds = 0;
  int64_t kills = 1;
  int64_t jobEvents = 40;
  int64_t seed = 1;
  int64_t timeoutMs = 500;
  int64_t slackMs = 0;
  int64_t worker = kNobody;  // in a worker process
};

class Director {
 public:
  explicit Director(const ChurnOptions& options) : options_(options) {}
  Director(const Director&) = delete;
  ~Director() {
    for (pid_t& process : processes_) endWorker(process);
    endWorker(replaced_);
  }

  void run() {
    for (int64_t seed = options_.seed; goesOnTo(options_.events); ++seed) {
      try {
        runJob(seed);
      } catch (const Failure& failure) {
        throw Failure(fmt::format("{}\nin {}; to repeat it: --seed {}", failure.what(), doing_, seed));
      }
    }
    std::string counts;
    for (const auto& [name, count] : counts_) counts += fmt::format(", {} {}", count, name);
    fmt::print(
        "ok: {} events{}; {} steps of single ranks checked and {} repeated, with {} flagged echoes; the "
        "slowest masking of a stopped rank took {} ms, with a time-out of {}, and the slowest side of a cut "
        "was told {} ms after it healed\n",
        events_, counts, checkedSteps_, repeatedSteps_, flaggedCalls_, slowestMask_ / kMillisecond,
        options_.timeoutMs, slowestTelling_ / kMillisecond);
  }

 private:
  using Event = void (Director::*)();

  [[nodiscard]] bool goesOnTo(int64_t events) const {
    return events_ < events &&
           (options_.seconds == 0 || nanoseconds() - began_ < options_.seconds * 1000 * kMillisecond);
  }

  // One node, two namespaces and several nodes take turns. Each kind of event comes once before any repeats.
  void runJob(int64_t seed) {
    random_ = reference::Random(seed);
    std::memset(static_cast<void*>(&churn_), 0, sizeof churn_);
    Churn::Job& job = churn_.job;
    job = {.seed = static_cast<uint64_t>(seed),
           .firstRanks = static_cast<int>(random_.between(3, kWorkers - 1)),
           .spansNamespaces = seed % 3 == 1 && std::getenv("EPCCL_TEST_NAMESPACE") != nullptr,
           .ringBytes = random_.pick({0, 1, 16 << 10}),
           .timeoutSeconds = static_cast<double>(options_.timeoutMs) / 1000};
    for (int rank = 1; rank < kWorkers && seed % 3 != 0; ++rank)
      job.nodeOfRank[rank] = seed % 3 == 1 ? kFarRanks >> rank & 1 : rank % 3;
    absent_ = kAllRanks & ~((1U << job.firstRanks) - 1);
    churn_.victims = absent_;
    churn_.sponsor = kNobody;
    churn_.mayReturn = true;
    doing_ = "creation";
    for (int rank = 0; rank < job.firstRanks; ++rank) spawn(rank);
    settle();

    std::vector<Event> deck;
    for (const int64_t end = std::min(events_ + options_.jobEvents, options_.events); goesOnTo(end);) {
      if (deck.empty()) {
        deck = {&Director::stopAndReadmit, &Director::stopAndReplace, &Director::suspend, &Director::pauseAll,
                &Director::grow};
        if (options_.kills != 0) deck.push_back(&Director::killAndReplace);
        if (job.spansNamespaces) deck.insert(deck.end(), {&Director::cutAll, &Director::cutRows});
      }
      const auto drawn = deck.begin() + random_.between(0, std::ssize(deck) - 1);
      (this->**drawn)();
      deck.erase(drawn);
    }

    // Last, and once, as they may each take the 5 s that a set-up is given.
    if (goesOnTo(options_.events)) stopInSuspension();
    if (goesOnTo(options_.events) && options_.kills != 0) killInAdmission();

    doing_ = "the end";
    churn_.order = Churn::Order::kEnd;
    for (pid_t& process : processes_) {
      int status = -1;
      if (process != 0) REQUIRE(waitpid(std::exchange(process, 0), &status, 0) > 0 && status == 0);
    }
    checkedSteps_ += churn_.checkedSteps;
    repeatedSteps_ += churn_.repeatedSteps;
    flaggedCalls_ += churn_.flaggedCalls;
  }

  // ---- Events

  void stopAndReadmit() {
    const int victim = stop();
    count("readmissions");
    kill(processes_[victim], SIGCONT);
    settle();
  }

  void stopAndReplace() {
    const int victim = stop();
    replaced_ = std::exchange(processes_[victim], 0);  // it keeps its memory and its sockets meanwhile
    bringIn(victim, "replacements");
    if (options_.kills != 0 && random_.chance(0.3)) return endWorker(replaced_);

    // It goes on from where it stopped, writing to what was its peers', until it learns that it is out.
    count("awakenings of a replaced process");
    kill(replaced_, SIGCONT);
    int status = 0;
    await([&] { return waitpid(replaced_, &status, WNOHANG) != 0; });
    replaced_ = 0;
    REQUIRE_EQ(status, 0);
    settle();
  }

  void killAndReplace() {
    const int victim = pickVictim("kills");
    endWorker(processes_[victim]);
    awaitMask(present() & ~(1U << victim), absent_ | 1U << victim);
    bringIn(victim, "replacements");
  }

  void grow() {
    if (absent_ == 0) return;
    const int rank = std::countr_zero(absent_);
    absent_ &= ~(1U << rank);
    bringIn(rank, "growths");
  }

  void suspend() {
    beginSuspension(0);
    settle();
  }

  void stopInSuspension() {
    const int victim = pickOf(present());
    beginSuspension(victim);
    upsetSetUp(victim, "stops in a suspension");
    kill(processes_[victim], SIGSTOP);
    awaitMask(present() & ~(1U << victim), absent_ | 1U << victim);
    count("readmissions");
    kill(processes_[victim], SIGCONT);
    settle();
  }

  void killInAdmission() {
    const int joiner = stop();
    const int victim = pickOf(present() & ~(1U << joiner));
    const int64_t before = churn_.workers[joiner].requests;
    count("readmissions");
    kill(processes_[joiner], SIGCONT);
    churn_.upsetsSetUp = true;
    await([&] { return churn_.workers[joiner].requests > before; });
    upsetSetUp(victim, "kills in an admission");
    endWorker(processes_[victim]);
    awaitMask(present() & ~(1U << victim), absent_ | 1U << victim);
    bringIn(victim, "replacements");
  }

  void pauseAll() {
    count("pauses of the whole job");
    for (const int signal : {SIGSTOP, SIGCONT}) {
      for (const pid_t process : processes_) {
        if (process != 0) kill(process, signal);
      }
      if (signal == SIGSTOP) usleep(random_.between(1000, 2500) * options_.timeoutMs);
    }
    settle();
  }

  // Both sides go on, until the smaller hears of the other.
  void cutAll() {
    const RankBits far = beginCut("cuts", "");
    awaitMask(present() & ~far, absent_ | far);
    awaitMask(far, kAllRanks & ~far);
    blackHole("del", "");
    const int64_t healedAt = nanoseconds();
    awaitTold(far);
    const int64_t took = nanoseconds() - healedAt;
    slowestTelling_ = std::max(slowestTelling_, took);
    if (took > (2000 + options_.slackMs) * kMillisecond)
      throw Failure(fmt::format("the smaller side was told only after {} ms", took / kMillisecond));
    endCut();
  }

  // As when the NICs of a node fail, and its hosts can still talk.
  void cutRows() {
    const RankBits far = beginCut("cuts of TCP alone", "ipproto tcp");
    awaitMask(present() & ~far, absent_ | far);
    awaitTold(far);
    blackHole("del", "ipproto tcp");
    endCut();
  }

  // ---- Their parts

  [[nodiscard]] RankBits present() const { return kAllRanks & ~absent_; }

  void count(const char* name) {
    doing_ = fmt::format("event {}, one of the {}", ++events_, name);
    ++counts_[name];
  }

  void spawn(int rank) {
    churn_.workers[rank].mask = kAllRanks;
    ++churn_.workers[rank].lives;
    processes_[rank] = startWorker(file_, rank, options_.device == epcclDeviceCuda ? "cuda" : "host");
  }

  int pickOf(RankBits ranks) {
    for (int64_t skipped = random_.between(1, std::popcount(ranks)); skipped > 1; --skipped)
      ranks &= ranks - 1;
    return std::countr_zero(ranks);
  }

  int pickVictim(const char* event) {
    count(event);
    const int victim = pickOf(present());
    churn_.victims |= 1U << victim;
    usleep(random_.between(0, 20'000));
    return victim;
  }

  int stop() {
    const int victim = pickVictim("stops");
    kill(processes_[victim], SIGSTOP);
    const int64_t stoppedAt = nanoseconds();
    awaitMask(present() & ~(1U << victim), absent_ | 1U << victim);
    const int64_t took = nanoseconds() - stoppedAt;
    slowestMask_ = std::max(slowestMask_, took);
    if (took > (2 * options_.timeoutMs + options_.slackMs) * kMillisecond)
      throw Failure(fmt::format("rank {} was masked only after {} ms", victim, took / kMillisecond));
    return victim;
  }

  void beginSuspension(int witness) {
    count("suspensions");
    const int64_t before = churn_.workers[witness].suspensions;
    churn_.order = Churn::Order::kSuspend;
    await([&] { return churn_.workers[witness].suspensions > before; });
  }

  void upsetSetUp(int victim, const char* event) {
    count(event);
    churn_.upsetsSetUp = true;
    churn_.victims |= 1U << victim;
    usleep(random_.between(0, 100'000));
  }

  void bringIn(int rank, const char* event) {
    count(event);
    churn_.sponsor = pickOf(present() & ~(1U << rank));
    spawn(rank);
    settle();
  }

  static void blackHole(const char* verb, const char* only) {
    const std::string command = fmt::format(
        "ip rule {0} to 10.78.0.2 {1} blackhole && nsenter --net={2} ip rule {0} to 10.78.0.1 {1} blackhole",
        verb, only, std::getenv("EPCCL_TEST_NAMESPACE"));
    REQUIRE_EQ(std::system(command.c_str()), 0);  // NOLINT(cert-env33-c)
  }

  RankBits beginCut(const char* event, const char* only) {
    while ((present() & kFarRanks) == 0) grow();
    count(event);
    for (Churn::Worker& worker : churn_.workers) worker.toldAt = 0;
    churn_.mayReturn = false;
    churn_.victims |= kFarRanks;
    blackHole("add", only);
    return present() & kFarRanks;
  }

  void endCut() {
    count("readmissions");
    churn_.mayReturn = true;
    settle();
  }

  template <class Holds>
  void awaitEach(RankBits ranks, Holds holds) {
    for (int rank = 0; rank < kWorkers; ++rank) {
      if ((ranks >> rank & 1) != 0) await([&] { return holds(churn_.workers[rank]); });
    }
  }
  void awaitMask(RankBits ranks, RankBits mask) {
    awaitEach(ranks, [&](const Churn::Worker& worker) { return worker.mask == mask; });
  }
  void awaitTold(RankBits ranks) {
    awaitEach(ranks, [](const Churn::Worker& worker) { return worker.toldAt != 0; });
  }
  void awaitRounds() {
    awaitEach(present(), [&, end = std::array<int64_t, kWorkers>{}](const Churn::Worker& worker) mutable {
      int64_t& own = end[&worker - churn_.workers.data()];
      if (own == 0) own = worker.rounds + 2;
      return worker.rounds >= own;
    });
  }

  // Until all that are present serve together, and none is a victim.
  void settle() {
    awaitMask(present(), absent_);
    awaitRounds();
    churn_.victims = absent_;
    churn_.upsetsSetUp = false;
    awaitRounds();
  }

  void await(const std::function<bool()>& condition) {
    for (const int64_t since = nanoseconds(); !condition(); usleep(1000)) {
      for (pid_t& process : processes_) {
        int status = 0;
        if (process == 0 || waitpid(process, &status, WNOHANG) == 0) continue;
        process = 0;
        throw Failure(fmt::format("a worker ended with status {:#x}", status));
      }
      if (nanoseconds() - since > kHangNanoseconds) throw Failure("the ranks hang");
    }
  }

  const ChurnOptions& options_;
  Descriptor file_ = makeControlFile(sizeof(Churn));
  Churn& churn_ = mapControl<Churn>(file_.get());
  std::array<pid_t, kWorkers> processes_{};
  pid_t replaced_ = 0;
  const int64_t began_ = nanoseconds();
  reference::Random random_{0};
  RankBits absent_ = 0;
  std::string doing_;
  std::map<std::string, int64_t> counts_;
  int64_t events_ = 0;
  int64_t checkedSteps_ = 0;
  int64_t repeatedSteps_ = 0;
  int64_t flaggedCalls_ = 0;
  int64_t slowestMask_ = 0;
  int64_t slowestTelling_ = 0;
};

}  // namespace
}  // namespace epccl::soak

int main(int argc, char** argv) try {
  using namespace epccl::soak;
  if (argc == 2 && std::string_view(argv[1]) == "--help") return std::fputs(kUsage, stdout) < 0;
  ChurnOptions options;
  parseFlags(argc, argv, kUsage,
             {{"--events", &options.events},
              {"--seconds", &options.seconds},
              {"--kills", &options.kills},
              {"--job-events", &options.jobEvents},
              {"--seed", &options.seed},
              {"--timeout-ms", &options.timeoutMs},
              {"--slack-ms", &options.slackMs},
              {"--worker", &options.worker}},
             options.device);
  if (options.worker != kNobody) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    return serve(mapControl<Churn>(kControlDescriptor), static_cast<int>(options.worker), options.device);
  }
  setenv("EPCCL_SOCKET_IFNAME", "=lo", 0);
  setenv("EPCCL_TRANSPORT", "tcp", 0);
  setenv("EPCCL_DEBUG", "none", 0);
  Director(options).run();
  return EXIT_SUCCESS;
} catch (const std::exception& failure) {
  fmt::print(stderr, "churn: FAILED: {}\n", failure.what());
  return EXIT_FAILURE;
}
