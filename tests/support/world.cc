#include "support/world.h"

#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <deque>
#include <future>
#include <latch>
#include <optional>

#include "support/nodes.h"

namespace epccl::test {
namespace {

using Body = std::function<void(Rank&)>;

constexpr const char* kRankVariable = "EPCCL_TEST_RANK";
constexpr const char* kBoardVariable = "EPCCL_TEST_BOARD";
constexpr uint32_t kFailuresShown = 8;
constexpr double kCreationSeconds = 60;  // a new process must first start CUDA

// Each rank has a few streams, and a process has 32 hardware queues on a GPU.
constexpr int kMostRanksOnAGpu = 8;

int ranksOnAGpu(const World& world) { return (world.ranks + gpusInUse() - 1) / gpusInUse(); }

std::vector<int> chosenNodes(const World& world = {}) {
  const char* chosen = std::getenv("EPCCL_TEST_NODES");
  return parseNodes(world.nodes.empty() && chosen != nullptr ? chosen : world.nodes);
}

reference::Nodes nodesOf(const World& world) {
  return {resizeNodes(chosenNodes(world), world.ranks),
          world.masking || environmentNumber("EPCCL_TEST_DIRECT", 0) != 0};
}

const char* otherNamespace() { return std::getenv("EPCCL_TEST_NAMESPACE"); }

// It holds for the calling thread, and for those that the library starts from it.
void enterNamespace(const Rank& rank) {
  if (otherNamespace() == nullptr || rank.nodes.nodeOfRank[rank.id] == 0) return;
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(otherNamespace(), "re"), fclose);
  REQUIRE(file != nullptr && setns(fileno(file.get()), CLONE_NEWNET) == 0);
}

std::map<std::string, std::string> environmentOf(const World& world) {
  std::map<std::string, std::string> variables = world.environment;
  if (const std::vector<int> nodes = nodesOf(world).nodeOfRank;
      std::ranges::max(nodes) > 0 && otherNamespace() == nullptr) {
    variables["EPCCL_HOSTID"] = hostIds(nodes);
  }
  return variables;
}

class ScopedEnvironment {
 public:
  explicit ScopedEnvironment(const std::map<std::string, std::string>& variables) {
    for (const auto& [name, value] : variables) {
      const char* old = std::getenv(name.c_str());
      before_[name] = old == nullptr ? std::nullopt : std::optional<std::string>(old);
      setenv(name.c_str(), value.c_str(), 1);
    }
  }
  ScopedEnvironment(const ScopedEnvironment&) = delete;
  ~ScopedEnvironment() {
    for (const auto& [name, old] : before_)
      old ? setenv(name.c_str(), old->c_str(), 1) : unsetenv(name.c_str());
  }

 private:
  std::map<std::string, std::optional<std::string>> before_;
};

std::shared_ptr<Board> mapBoard(int descriptor) {
  void* memory = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  REQUIRE(memory != MAP_FAILED);
  return {static_cast<Board*>(memory), [](Board* board) { munmap(board, sizeof(Board)); }};
}

void report(Rank& rank, Board& board, const char* what) {
  std::string message = join({rank.status(), ":\n", what});
  ncclResult_t error = ncclSuccess;
  if (rank.comm != nullptr && epcclCommGetAsyncError(rank.comm, &error) == ncclSuccess &&
      error != ncclSuccess && message.find(epcclGetLastError(rank.comm)) == std::string::npos) {
    message += join({"\nasynchronous error ", int{error}, ": ", epcclGetLastError(rank.comm)});
  }
  if (board.failures++ < kFailuresShown) std::fprintf(stderr, "FAILED on %s\n", message.c_str());
}

class DefaultSettings : public testing::Environment {
  void SetUp() override {
    // A hardware queue for each stream, or one rank's kernel could be queued behind a peer's that waits for
    // it.
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    setenv("EPCCL_SOCKET_IFNAME", "lo", 0);
    setenv("EPCCL_DEBUG", "none", 0);  // many errors here are meant; a failure prints its own
  }
};

[[maybe_unused]] auto* const kDefaultSettings = testing::AddGlobalTestEnvironment(new DefaultSettings);

// Under EPCCL_TEST_KEEP, worlds that ask for nothing special hand their communicator on to the next of their
// size.
class KeptCommunicators : public testing::Environment {
 public:
  // Null if the world keeps none. The handles are null until they have been created.
  epcclComm_t* of(const World& world, epcclDevice_t device) {
    const bool plain = !world.processes && world.environment.empty() && world.splitTokens == 0 &&
                       world.nodes.empty() && !world.masking;
    if (!plain || environmentNumber("EPCCL_TEST_KEEP", 0) == 0) return nullptr;
    return kept_.try_emplace({device, world.ranks}, world.ranks).first->second.data();
  }

  void TearDown() override {
    for (const auto& [key, comms] : std::exchange(kept_, {})) {
      for (epcclComm_t comm : comms) EXPECT_TRUE(comm == nullptr || epcclCommDestroy(comm) == ncclSuccess);
    }
  }

 private:
  std::map<std::pair<epcclDevice_t, int>, std::vector<epcclComm_t>> kept_;
};

auto* const kKeptCommunicators =
    static_cast<KeptCommunicators*>(testing::AddGlobalTestEnvironment(new KeptCommunicators));

void live(Rank& rank, Board& board, const Body& body, std::latch& finished, epcclComm_t* kept) {
  if (kept != nullptr) rank.comm = std::exchange(kept[rank.id], nullptr);
  try {
    enterNamespace(rank);
    rank.engine.select();
    epcclConfig_t config = rank.config;
    config.timeoutSeconds = std::max(config.timeoutSeconds, kCreationSeconds);
    if (rank.comm == nullptr) {
      REQUIRE_OK(epcclCommInitRank(&rank.comm, rank.ranks, board.id, rank.id, nullptr, &config));
    }
    REQUIRE_OK(epcclCommSetTimeout(rank.comm, rank.config.timeoutSeconds));
    epcclCommInfo_t info = EPCCL_COMM_INFO_INITIALIZER;
    REQUIRE_OK(epcclCommGetInfo(rank.comm, &info));
    if (rank.nodeCount() > 1) REQUIRE_EQ(info.nodes, rank.nodeCount());
    if (info.nodes > 1 && environmentNumber("EPCCL_TEST_GPUDIRECT", 0) != 0)
      REQUIRE_EQ(info.linkRings, epcclLinkRingsGpu);
    rank.barrier();
    body(rank);
    kept != nullptr ? rank.wait() : rank.engine.synchronize();
  } catch (const Abandoned&) {
    epcclCommAbort(rank.comm);
  } catch (const std::exception& failure) {
    report(rank, board, failure.what());
    epcclCommAbort(rank.comm);
  }
  finished.arrive_and_wait();  // destroying may wait for the whole device
  if (kept != nullptr && board.failures == 0) std::swap(kept[rank.id], rank.comm);
  if (rank.comm != nullptr && epcclCommDestroy(std::exchange(rank.comm, nullptr)) != ncclSuccess) {
    report(rank, board, epcclGetLastError(nullptr));
  }
}

// Runs `count` ranks from `first` on as threads. A hang that no time-out ends would stall the whole suite,
// so it ends the process.
void runThreads(const World& world, const epcclConfig_t& config, Board& board, int first, int count,
                const Body& body) {
  const std::unique_ptr<Engine> host = makeCpuEngine();
  std::deque<Rank> ranks;
  for (int id = first; id < first + count; ++id) {
    ranks.emplace_back(id, world.ranks, board,
                       config.device == epcclDeviceCuda ? cudaEngine(id, world.arenaBytes) : *host, config);
    ranks.back().nodes = nodesOf(world);
  }
  epcclComm_t* kept = kKeptCommunicators->of(world, config.device);
  std::latch finished(count);
  std::vector<std::future<void>> threads;
  for (Rank& rank : ranks) {
    threads.push_back(std::async(std::launch::async, [&] { live(rank, board, body, finished, kept); }));
  }
  const std::chrono::duration<double> patience(2 * config.timeoutSeconds +
                                               (world.processes || world.slowHost ? kCreationSeconds : 2));
  for (const auto& thread : threads) {
    for (uint32_t beat = board.heartbeat; thread.wait_for(patience) != std::future_status::ready;
         beat = board.heartbeat) {
      if (board.heartbeat != beat) continue;
      for (const Rank& rank : ranks) std::fprintf(stderr, "HUNG: %s\n", rank.status().c_str());
      std::_Exit(EXIT_FAILURE);
    }
  }
}

// A new program rather than a fork, which CUDA and the sanitizers do not survive.
pid_t spawnRank(int rank, int boardDescriptor) {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  std::string program = "/proc/self/exe";
  std::vector<std::string> texts = {join({"--gtest_filter=", test.test_suite_name(), ".", test.name()}),
                                    join({kRankVariable, "=", rank}),
                                    join({kBoardVariable, "=", boardDescriptor})};
  char* arguments[] = {program.data(), texts[0].data(), nullptr};
  std::vector<char*> variables = {texts[1].data(), texts[2].data()};
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with("GTEST_")) variables.push_back(*variable);
  }
  variables.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  pid_t process = 0;
  const int error = posix_spawn(&process, program.c_str(), &actions, nullptr, arguments, variables.data());
  posix_spawn_file_actions_destroy(&actions);
  REQUIRE_EQ(error, 0);
  return process;
}

void runProcesses(const World& world, Board& board, int boardDescriptor) {
  std::vector<std::future<void>> waits;
  for (int rank = 0; rank < world.ranks; ++rank) {
    waits.push_back(
        std::async(std::launch::async, [&board, rank, process = spawnRank(rank, boardDescriptor)] {
          int status = -1;
          while (waitpid(process, &status, 0) < 0 && errno == EINTR) {
          }
          if (status == 0) return;
          ++board.failures;
          std::fprintf(stderr, "FAILED: rank %d's process ended with status 0x%x\n", rank, status);
        }));
  }
}

}  // namespace

int ranksOr(int usual) {
  const auto ranks = static_cast<int>(chosenNodes().size());
  return ranks >= 4 ? ranks : usual;
}

bool smallRun() { return environmentNumber("EPCCL_TEST_SMALL", 0) != 0; }

int repeats([[maybe_unused]] int full, int few) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  return few;
#else
  return smallRun() ? few : full;
#endif
}

void EngineTest::SetUp() {
  if (!onGpu() || hasGpu()) return;
  ASSERT_EQ(environmentNumber("EPCCL_TEST_REQUIRE_GPU", 0), 0) << "a GPU is required, and there is none";
  GTEST_SKIP() << "no GPU here";
}

epcclConfig_t EngineTest::configFor(const World& world) {
  epcclConfig_t config = EPCCL_CONFIG_INITIALIZER;
  config.device = GetParam();
  config.sms = onGpu() ? std::clamp(multiprocessors() / ranksOnAGpu(world), 1, smallRun() ? 3 : 32) : 1;
  config.timeoutSeconds = static_cast<double>(environmentNumber("EPCCL_TEST_TIMEOUT", onGpu() ? 4 : 30));
  config.splitTokens = world.splitTokens;
  config.splitRowBytes = world.splitRowBytes;
  config.masking = world.masking;
  return config;
}

void EngineTest::run(const World& world, const Body& body) {
  if (const auto rank = static_cast<int>(environmentNumber(kRankVariable, -1)); rank >= 0) {
    if (!world.processes) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const auto board = mapBoard(static_cast<int>(environmentNumber(kBoardVariable, -1)));
    runThreads(world, configFor(world), *board, rank, 1, body);
    std::exit(EXIT_SUCCESS);  // its failures are on the board
  }

  if (onGpu() && ranksOnAGpu(world) > kMostRanksOnAGpu) GTEST_SKIP() << "needs more GPUs (EPCCL_TEST_GPUS)";
  const ScopedEnvironment environment(environmentOf(world));
  const std::unique_ptr<FILE, int (*)(FILE*)> file(fdopen(memfd_create("board", 0), "w"), fclose);
  REQUIRE(file != nullptr && ftruncate(fileno(file.get()), sizeof(Board)) == 0);
  const auto board = mapBoard(fileno(file.get()));
  if (const epcclComm_t* kept = kKeptCommunicators->of(world, GetParam());
      kept == nullptr || *kept == nullptr) {
    REQUIRE_OK(epcclGetUniqueId(&board->id));
  }
  if (world.processes) {
    runProcesses(world, *board, fileno(file.get()));
  } else {
    runThreads(world, configFor(world), *board, 0, world.ranks, body);
  }
  EXPECT_EQ(board->failures.load(), 0U) << "ranks failed; their messages are above";
}

}  // namespace epccl::test
