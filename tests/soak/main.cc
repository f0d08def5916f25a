// Runs episodes of random steps on real processes, pauses and kills some of those, and watches for hangs and
// growth.
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <map>
#include <thread>

#include "base/descriptor.h"
#include "reference/workload.h"
#include "soak/episode.h"
#include "soak/processes.h"

namespace epccl::soak {
namespace {

using test::Failure;

constexpr const char* kUsage = R"(usage: soak_test [FLAG VALUE]...
  --device host|cuda  the engine (host)
  --steps N           checked steps, at least (100000)
  --kills N           ranks to kill (200); on a GPU, only without MPS
  --aborts N          ranks that abort from a second thread (a quarter of the kills)
  --episodes N        communicators over which these are spread (twice the kills, and at least 20)
  --seed N            of the first episode (1)
  --jobs N            episodes at a time, each of up to 5 processes (1)
  --notice SECONDS    the longest that a survivor may take to learn of a death or an abort (2);
                      the waits of the rank that aborts must end in half of that
)";
constexpr int64_t kSecond = 1'000'000'000;
constexpr int64_t kHangNanoseconds = 60 * kSecond;

struct Options {
  epcclDevice_t device = epcclDeviceHost;
  int64_t steps = 100'000;
  int64_t kills = 200;
  int64_t aborts = -1;
  int64_t episodes = 0;
  int64_t seed = 1;
  int64_t jobs = 1;
  int64_t notice = 2;
  int64_t worker = kNobody;  // in a worker process

  [[nodiscard]] const char* deviceName() const { return device == epcclDeviceCuda ? "cuda" : "host"; }

  // Victims are spread evenly over the episodes, and aborts over the victims.
  [[nodiscard]] Fate fateIn(int64_t episode) const {
    const int64_t victims = kills + aborts;
    if (episode >= episodes || episode * victims % episodes >= victims) return Fate::kNoVictim;
    return episode * victims / episodes * aborts % victims < aborts ? Fate::kAborts : Fate::kKilled;
  }
};

Options parse(int argc, char** argv) {
  Options options;
  const std::map<std::string_view, int64_t*> numbers{
      {"--steps", &options.steps},   {"--kills", &options.kills},  {"--episodes", &options.episodes},
      {"--seed", &options.seed},     {"--jobs", &options.jobs},    {"--notice", &options.notice},
      {"--aborts", &options.aborts}, {"--worker", &options.worker}};
  parseFlags(argc, argv, kUsage, numbers, options.device);
  if (options.jobs == 0) throw Failure(fmt::format("cannot use '--jobs 0'\n{}", kUsage));
  if (options.episodes == 0) options.episodes = std::max<int64_t>(2 * options.kills, 20);
  if (options.aborts < 0) options.aborts = options.kills / 4;
  options.episodes = std::max(options.episodes, options.kills + options.aborts);
  return options;
}

struct Totals {
  std::atomic<int64_t> episodes = 0;  // begun
  std::atomic<int64_t> steps = 0;
  std::atomic<int64_t> kills = 0;
  std::atomic<int64_t> aborts = 0;
  std::atomic<int64_t> slowestNotice = 0;
  std::atomic<int64_t> slowestAbort = 0;
  std::atomic<bool> failed = false;
};

// A set of workers, and the episodes that it takes on.
class Supervisor {
 public:
  Supervisor(const Options& options, Totals& totals) : options_(options), totals_(totals) {
    control_.started = 1;
    for (int worker = 0; worker < kWorkers; ++worker) spawn(worker);
  }
  Supervisor(const Supervisor&) = delete;
  ~Supervisor() {
    for (int worker = 0; worker < kWorkers; ++worker) kill(worker);
  }

  void run() {
    const int64_t steps = std::max<int64_t>(1, (options_.steps + options_.episodes - 1) / options_.episodes);
    const Resources before = survey();
    int64_t count = 0;
    for (; !totals_.failed; ++count) {
      const int64_t index = totals_.episodes++;
      if (index >= options_.episodes && totals_.steps >= options_.steps) break;
      const Fate fate = options_.fateIn(index);
      const Episode episode = Episode::draw(options_.seed + index, steps, fate, options_.device);
      try {
        play(episode);
        checkGrowth();
      } catch (const Failure& failure) {
        throw Failure(
            fmt::format("{}\nin an episode of {}; to repeat it: --device {} --seed {} --episodes 1 --steps "
                        "{} --kills {:d} --aborts {:d}",
                        failure.what(), episode.describe(), options_.deviceName(), episode.seed, steps,
                        fate == Fate::kKilled, episode.aborts));
      }
    }
    const Resources after = survey();
    fmt::print("a process before {} episodes: {}\n  and after: {}\n", count, before.describe(),
               after.describe());
    REQUIRE(options_.jobs > 1 || after.freeGpuBytes >= before.freeGpuBytes - (64 << 20));
    control_.over = true;
    for (pid_t& process : processes_) {
      int status = -1;
      REQUIRE(waitpid(std::exchange(process, 0), &status, 0) > 0 && status == 0);
    }
  }

 private:
  void spawn(int worker) {
    control_.workers[worker].finished = 0;
    processes_[worker] = startWorker(file_, worker, options_.deviceName());
  }

  void kill(int worker) { endWorker(processes_[worker]); }

  // Throws if a worker ends, or none gets anywhere for long.
  void await(const std::function<bool()>& condition) {
    int64_t progress = -1;
    for (int64_t since = 0; !condition(); usleep(1000)) {
      int64_t rounds = 0;
      for (int worker = 0; worker < kWorkers; ++worker) {
        rounds += control_.workers[worker].round;
        int status = 0;
        if (processes_[worker] == 0 || waitpid(processes_[worker], &status, WNOHANG) == 0) continue;
        processes_[worker] = 0;
        throw Failure(fmt::format("a worker ended with status {:#x}", status));
      }
      if (std::exchange(progress, rounds) != rounds) since = nanoseconds();
      if (nanoseconds() - since > kHangNanoseconds) throw Failure("the ranks hang");
    }
  }

  [[nodiscard]] bool idle() const {
    for (int worker = 0; worker < kWorkers; ++worker) {
      if (processes_[worker] != 0 && control_.workers[worker].finished != control_.started) return false;
    }
    return true;
  }

  // Measured while no worker does anything else, by an episode without ranks.
  Resources survey() {
    await([&] { return idle(); });
    control_.episode = {};
    ++control_.started;
    await([&] { return idle(); });
    return control_.workers[0].latest;
  }

  void play(const Episode& episode) {
    await([&] { return idle(); });
    control_.episode = episode;
    control_.hasId = false;
    control_.killedAt = 0;
    for (Control::Worker& worker : control_.workers)
      worker.round = worker.checkedSteps = worker.noticedAt = 0;
    ++control_.started;

    reference::Random random(~episode.seed);
    const Control::Worker& first = control_.workers[0];
    if (!episode.killsInCreation && episode.device == epcclDeviceHost) {  // slow is not dead
      await([&, steps = random.between(1, episode.steps)] { return first.checkedSteps >= steps; });
      const pid_t paused = processes_[random.between(0, episode.ranks - 1)];
      ::kill(paused, SIGSTOP);
      usleep(random.between(0, random.pick({1000, 1000, 10'000, 300'000})));
      ::kill(paused, SIGCONT);
    }
    if (episode.victim != kNobody) {
      await([&] {
        return episode.killsInCreation ? control_.hasId.load() : first.checkedSteps >= episode.steps;
      });
      usleep(random.between(0, episode.killsInCreation ? 50'000 : 5000));
      episode.aborts ? haveAbort(episode, random) : haveKilled(episode);
    }
    await([&] { return idle(); });
    totals_.steps += first.checkedSteps;
    if (episode.victim == kNobody) return;
    if (!episode.killsInCreation) checkNotices(episode);
    if (!episode.aborts) spawn(episode.victim);
    await([&] { return idle(); });
  }

  void haveKilled(const Episode& episode) {
    control_.killedAt = nanoseconds();
    kill(episode.victim);
    ++totals_.kills;
  }

  // On the CPU another rank is stopped meanwhile, so that nothing but the abort can end the victim's wait.
  void haveAbort(const Episode& episode, reference::Random& random) {
    const pid_t paused = processes_[(episode.victim + random.between(1, episode.ranks - 1)) % episode.ranks];
    if (episode.device == epcclDeviceHost) ::kill(paused, SIGSTOP);
    usleep(random.between(0, random.pick({1000, 50'000})));
    control_.killedAt = nanoseconds();
    await([&] { return control_.workers[episode.victim].noticedAt != 0; });
    ::kill(paused, SIGCONT);
    ++totals_.aborts;
  }

  void checkNotices(const Episode& episode) {
    for (int worker = 0; worker < episode.ranks; ++worker) {
      const bool isVictim = worker == episode.victim;
      if (isVictim && !episode.aborts) continue;
      const int64_t took = control_.workers[worker].noticedAt - control_.killedAt;
      if (took < 0 || took > options_.notice * kSecond / (isVictim ? 2 : 1)) {
        throw Failure(
            fmt::format("rank {} learned of it only after {} ms", episode.rankOf(worker), took / 1'000'000));
      }
      std::atomic<int64_t>& slowest = isVictim ? totals_.slowestAbort : totals_.slowestNotice;
      for (int64_t seen = 0; seen < took && !slowest.compare_exchange_weak(seen, took);) continue;
    }
  }

  // The bootstrap root of a creation that failed stays a while for latecomers, with a thread and three
  // descriptors.
  void checkGrowth() {
    survey();  // a bootstrap root also holds a socket for each rank that has yet to leave
    for (const Control::Worker& worker : control_.workers) {
      const Resources& before = worker.first;
      const Resources& after = worker.latest;
      if (after.descriptors > before.descriptors + 4 || after.threads > before.threads + 2 ||
          after.sharedMappings > before.sharedMappings || after.heapBytes > before.heapBytes + (1 << 20)) {
        throw Failure("a worker has grown from " + before.describe() + " to " + after.describe());
      }
    }
  }

  const Options& options_;
  Totals& totals_;
  Descriptor file_ = makeControlFile(sizeof(Control));
  Control& control_ = mapControl<Control>(file_.get());
  std::array<pid_t, kWorkers> processes_{};
};

int supervise(const Options& options) {
  setenv("EPCCL_SOCKET_IFNAME", "=lo", 0);
  setenv("EPCCL_TRANSPORT", "tcp", 0);
  setenv("EPCCL_DEBUG", "none", 0);
  Totals totals;
  const int64_t start = nanoseconds();
  std::vector<std::jthread> jobs;
  for (int job = 0; job < options.jobs; ++job) {
    jobs.emplace_back([&] {
      try {
        Supervisor(options, totals).run();
      } catch (const std::exception& failure) {
        totals.failed = true;
        fmt::print(stderr, "soak: FAILED: {}\n", failure.what());
      }
    });
  }
  jobs.clear();
  fmt::print(
      "{}: {} steps checked, {} ranks killed and {} aborted in {} s; the slowest survivor knew after {} ms, "
      "and "
      "the slowest abort ended its rank's wait after {} ms\n",
      totals.failed ? "FAILED" : "ok", totals.steps.load(), totals.kills.load(), totals.aborts.load(),
      (nanoseconds() - start) / kSecond, totals.slowestNotice / 1'000'000, totals.slowestAbort / 1'000'000);
  return totals.failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

}  // namespace
}  // namespace epccl::soak

int main(int argc, char** argv) try {
  using namespace epccl::soak;
  if (argc == 2 && std::string_view(argv[1]) == "--help") return std::fputs(kUsage, stdout) < 0;
  const Options options = parse(argc, argv);
  if (options.worker == kNobody) return supervise(options);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  return work(mapControl<Control>(kControlDescriptor), static_cast<int>(options.worker), options.device);
} catch (const std::exception& failure) {
  fmt::print(stderr, "soak: {}\n", failure.what());
  return 2;
}
