// epccl beside the real NCCL, on one GPU. Run it under tools/with-mps.
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <random>

#include "comm/nccl_support.h"
#include "support/all_to_all.h"
#include "support/step.h"
#include "support/world.h"

namespace epccl::test {
namespace {

constexpr int kRanks = 4;
constexpr size_t kArenaBytes = 16 << 20;

struct RealNccl : Nccl {
  RealNccl() : Nccl({"libnccl.so.2", EPCCL_NCCL_LIBRARY}) {
    library.bind(getVersion, "ncclGetVersion");
    library.bind(commInitAll, "ncclCommInitAll");
    library.bind(commCount, "ncclCommCount");
    library.bind(commUserRank, "ncclCommUserRank");
    library.bind(groupStart, "ncclGroupStart");
    library.bind(groupEnd, "ncclGroupEnd");
    library.bind(allReduce, "ncclAllReduce");
    library.bind(send, "ncclSend");
    library.bind(recv, "ncclRecv");
  }

  [[nodiscard]] int version() const {
    int code = 0;
    REQUIRE_NCCL(getVersion(&code));
    return code;
  }

  decltype(ncclGetVersion)* getVersion = nullptr;
  decltype(ncclCommInitAll)* commInitAll = nullptr;
  decltype(ncclCommCount)* commCount = nullptr;
  decltype(ncclCommUserRank)* commUserRank = nullptr;
  decltype(ncclGroupStart)* groupStart = nullptr;
  decltype(ncclGroupEnd)* groupEnd = nullptr;
  decltype(ncclAllReduce)* allReduce = nullptr;
  decltype(ncclSend)* send = nullptr;
  decltype(ncclRecv)* recv = nullptr;
};

const RealNccl& nccl() {
  static const RealNccl loaded = [] {
    // NCCL takes several processes on one GPU only if each seems to be on a host of its own.
    setenv("NCCL_HOSTID", join({"epccl-test-", getpid()}).c_str(), 1);
    for (const auto& [name, value] : {std::pair{"NCCL_SOCKET_IFNAME", "lo"},
                                      {"NCCL_NET", "Socket"},
                                      {"NCCL_NET_PLUGIN", "none"},
                                      {"NCCL_IB_DISABLE", "1"},
                                      {"NCCL_NVLS_ENABLE", "0"},
                                      {"NCCL_MNNVL_ENABLE", "0"},
                                      {"NCCL_MAX_NCHANNELS", "2"},
                                      {"NCCL_MULTI_RANK_GPU_ENABLE", "1"}}) {
      setenv(name, value, 1);
    }
    setenv("NCCL_DEBUG", "WARN", 0);
    return RealNccl();
  }();
  return loaded;
}

using Call = std::function<void()>;

// An all-reduce and a pass round the ring, with checked results. The all-reduce is in place: with one rank it
// would otherwise be a copy, which could queue behind that of another rank on the same GPU.
class NcclTraffic {
 public:
  NcclTraffic(Rank& rank, ncclComm_t comm)
      : comm_(comm),
        block_(rank.engine),
        input_(block_.add("NCCL's input", ncclInt32, kCount)),
        sum_(block_.add("ncclAllReduce's output", ncclInt32, kCount)),
        received_(block_.add("ncclRecv's output", ncclInt32, kCount)) {
    REQUIRE_NCCL(nccl().commCount(comm, &ranks_));
    REQUIRE_NCCL(nccl().commUserRank(comm, &rank_));
  }

  void load(int seed) {
    seed_ = seed;
    block_.reset();
    for (int index = 0; index < kCount; ++index) {
      for (Buffer* buffer : {&input_, &sum_}) buffer->setInteger(index, value(rank_, index));
    }
    block_.upload();
  }

  std::vector<Call> calls(cudaStream_t stream) {
    const RealNccl& n = nccl();
    void* input = input_.address();
    return {[=, this, &n] {
              REQUIRE_NCCL(
                  n.allReduce(sum_.address(), sum_.address(), kCount, ncclInt32, ncclSum, comm_, stream));
            },
            [=, this, &n] {
              REQUIRE_NCCL(n.send(input, kCount, ncclInt32, (rank_ + 1) % ranks_, comm_, stream));
            },
            [=, this, &n] {
              REQUIRE_NCCL(n.recv(received_.address(), kCount, ncclInt32, previous(), comm_, stream));
            }};
  }

  void check() {
    block_.download();
    for (int index = 0; index < kCount; ++index) {
      int sum = 0;
      for (int peer = 0; peer < ranks_; ++peer) sum += value(peer, index);
      sum_.setInteger(index, sum);
      received_.setInteger(index, value(previous(), index));
    }
    block_.verify("NCCL's calls");
  }

 private:
  static constexpr int kCount = 5000;
  [[nodiscard]] int value(int rank, int index) const { return seed_ * 100'003 + rank * 10'007 + index; }
  [[nodiscard]] int previous() const { return (rank_ + ranks_ - 1) % ranks_; }

  ncclComm_t comm_;
  int ranks_ = 0;
  int rank_ = 0;
  int seed_ = 0;
  Block block_;
  Buffer &input_, &sum_, &received_;
};

// All that one rank puts into a group.
class Members {
 public:
  Members(Rank& rank, ncclComm_t ncclComm)
      : traffic(rank, ncclComm),
        rank_(rank),
        routing_(randomRouting({rank.ranks, 16, 4, epcclExpertMajor}, {40, 0, 7})),
        step_(rank, routing_, {.flags = EPCCL_WEIGHTED, .hidden = 512},
              {.flags = EPCCL_WEIGHTED, .hidden = 512}),
        exchange_(rank, counts) {}

  void load(int seed) {
    step_.load(routing_, seed);
    exchange_.load(counts, seed);
    traffic.load(seed);
  }

  // epccl's calls keep their order; NCCL's fall anywhere among them, and so may further groups.
  void issue(int seed, bool nested, cudaStream_t ncclStream) {
    std::mt19937 random(seed * kRanks + rank_.id);
    std::vector<Call> calls = {[&] { step_.dispatch.run(step_.plan); }, [&] { exchange_.run(); },
                               [&] { step_.combine.run(step_.plan); }};
    const auto anywhereFrom = [&](size_t first) { return first + random() % (calls.size() + 1 - first); };
    for (Call& call : traffic.calls(ncclStream))
      calls.insert(calls.begin() + anywhereFrom(0), std::move(call));
    for (int level = 0; nested && level < 2; ++level) {
      const size_t start = anywhereFrom(0);
      calls.insert(calls.begin() + start, [] { REQUIRE_NCCL(nccl().groupStart()); });
      calls.insert(calls.begin() + anywhereFrom(start + 1), [] { REQUIRE_NCCL(nccl().groupEnd()); });
    }
    for (const Call& call : calls) call();
  }

  void check() {
    step_.check();
    exchange_.check();
    traffic.check();
  }

  NcclTraffic traffic;

 private:
  static int64_t counts(int from, int to) { return 3000 * from + to; }

  Rank& rank_;
  RoutingPtr routing_;
  Step step_;
  AllToAll exchange_;
};

void inGroup(const Call& calls) {
  REQUIRE_NCCL(nccl().groupStart());
  calls();
  REQUIRE_NCCL(nccl().groupEnd());
}

void orderAfter(cudaStream_t later, cudaStream_t earlier) {
  cudaEvent_t event = nullptr;
  REQUIRE_EQ(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), cudaSuccess);
  REQUIRE_EQ(cudaEventRecord(event, earlier), cudaSuccess);
  REQUIRE_EQ(cudaStreamWaitEvent(later, event, 0), cudaSuccess);
  REQUIRE_EQ(cudaEventDestroy(event), cudaSuccess);
}

Graph captureGroup(Rank& rank, Members& members, int seed, bool nested, cudaStream_t ncclStream) {
  return {rank.stream, [&] {
            if (ncclStream != rank.stream) orderAfter(ncclStream, rank.stream);
            inGroup([&] { members.issue(seed, nested, ncclStream); });
            if (ncclStream != rank.stream) orderAfter(rank.stream, ncclStream);
          }};
}

// The very first group is also where NCCL connects, while epccl's kernels run.
void checkGroups(Rank& rank, ncclComm_t ncclComm, int eagerOrders = 8, int capturedOrders = 2) {
  const ScopedCommunicator scope(rank, ncclComm);
  REQUIRE(reusesNccl(rank.comm));
  Members members(rank, ncclComm);
  int seed = 0;
  for (const bool nested : {false, true}) {
    for (const int stream : {0, 1}) {
      cudaStream_t ncclStream = rank.engine.stream(stream);
      const std::string variant = join({nested ? "nested" : "flat", " group, NCCL on stream ", stream});
      for (int order = 0; order < eagerOrders; ++order) {
        rank.note(join({variant, ", eager, seed ", ++seed}));
        members.load(seed);
        inGroup([&] { members.issue(seed, nested, ncclStream); });
        members.check();
      }
      for (int order = 0; order < capturedOrders; ++order) {
        rank.note(join({variant, ", captured, seed ", ++seed}));
        const Graph graph = captureGroup(rank, members, seed, nested, ncclStream);
        for (int replay = 0; replay < 3; ++replay) {
          members.load(++seed);
          graph.launch(rank.stream);
          members.check();
        }
      }
    }
  }
  rank.barrier();
}

// Ranks on GPU 0 that the calling thread drives.
class Team {
 public:
  Team(const std::vector<ncclComm_t>& ncclComms, const std::vector<ncclComm_t>& offered,
       const epcclConfig_t& config) {
    const int ranks = static_cast<int>(ncclComms.size());
    for (int id = 0; id < ranks; ++id)
      ranks_.emplace_back(id, ranks, board_, cudaEngine(id, kArenaBytes), config).engine.stream(1);
    const std::vector<int> devices(ranks, 0);
    std::vector<epcclComm_t> comms(ranks);
    const epcclConfig_t patient = configBesideNccl(config);
    REQUIRE_OK(epcclCommInitAll(comms.data(), ranks, devices.data(), offered.data(), &patient));
    for (epcclComm_t comm : comms) REQUIRE_OK(epcclCommSetTimeout(comm, config.timeoutSeconds));
    for (Rank& rank : ranks_) rank.comm = owners_.emplace_back(comms[rank.id], epcclCommDestroy).get();
    for (Rank& rank : ranks_) members_.emplace_back(rank, ncclComms[rank.id]);

    // CUDA may load NCCL's kernels only on an idle GPU, which it is not while one rank waits for the next.
    for (Members& members : members_) members.traffic.load(0);
    inGroup([&] {
      for (Rank& rank : ranks_) {
        for (const Call& call : members_[rank.id].traffic.calls(rank.stream)) call();
      }
    });
    for (Rank& rank : ranks_) rank.wait();
    for (Members& members : members_) members.traffic.check();
  }

  [[nodiscard]] epcclComm_t comm(int rank) const { return ranks_[rank].comm; }

  void checkOneGroupForAll() {
    for (int seed = 1; seed <= 12; ++seed) {
      for (Members& members : members_) members.load(seed);
      inGroup([&] {
        for (Rank& rank : ranks_) members_[rank.id].issue(seed, seed % 4 >= 2, rank.engine.stream(seed % 2));
      });
      for (Members& members : members_) members.check();
    }
  }

  // Needs NCCL communicators of one rank each.
  void checkAGraphForEach() {
    std::vector<Graph> graphs;
    for (Rank& rank : ranks_) graphs.push_back(captureGroup(rank, members_[rank.id], 0, true, rank.stream));
    for (int seed = 20; seed < 23; ++seed) {
      for (Members& members : members_) members.load(seed);
      for (Rank& rank : ranks_) graphs[rank.id].launch(rank.stream);
      for (Members& members : members_) members.check();
    }
  }

 private:
  Board board_{};
  std::deque<Rank> ranks_;
  std::vector<std::shared_ptr<epcclComm>> owners_;
  std::deque<Members> members_;
};

EPCCL_GPU_SUITE(WithNccl);

// One test, because starting processes and NCCL communicators takes most of the time.
TEST_P(WithNccl, VotesAndGroupsInFourProcesses) {
  nccl();
  run({.ranks = kRanks, .processes = true, .arenaBytes = kArenaBytes}, [](Rank& rank) {
    dup2(STDERR_FILENO, STDOUT_FILENO);  // where NCCL logs, and which the harness discards
    ncclComm_t host = checkVotes(rank, nccl());
    if (rank.id == 0) std::fputs("every vote came out right\n", stderr);
    checkGroups(rank, host);
    nccl().commAbort(host);
  });
}

void checkGroupsAcrossNodes(Rank& rank) {
  dup2(STDERR_FILENO, STDOUT_FILENO);
  REQUIRE_OK(epcclCommSetTimeout(rank.comm, configBesideNccl(rank.config).timeoutSeconds));
  ncclComm_t owned = nullptr;
  REQUIRE_OK(epcclCommGetNccl(rank.comm, &owned));
  checkGroups(rank, owned, 2, 1);
}

TEST_P(WithNccl, GroupsOnFourNodesOfOneRank) {
  nccl();
  run({.ranks = 4, .processes = true, .arenaBytes = kArenaBytes, .nodes = "4x1"}, checkGroupsAcrossNodes);
}

TEST_P(WithNccl, GroupsOnTwoNodesOfFourRanks) {
  nccl();
  run({.ranks = 8, .processes = true, .arenaBytes = kArenaBytes, .nodes = "2x4"}, checkGroupsAcrossNodes);
}

// Before NCCL 2.30, the ranks of a process can share a GPU only in separate communicators.
const std::vector<ncclComm_t>& loneCommunicators() {
  static const std::vector<ncclComm_t> comms = {nccl().joinAlone(), nccl().joinAlone(), nccl().joinAlone()};
  return comms;
}

TEST_P(WithNccl, OneThreadBorrowsACommunicator) {
  const std::vector<ncclComm_t> first = {loneCommunicators().front()};
  Team team(first, first, configFor({}));
  REQUIRE(reusesNccl(team.comm(0)));
  team.checkOneGroupForAll();
}

TEST_P(WithNccl, OneThreadDrivesSeveralRanksInOneGroup) {
  const std::vector<ncclComm_t>& comms = loneCommunicators();
  Team team(comms, {comms[0], nullptr, comms[2]}, configFor({}));
  REQUIRE(!reusesNccl(team.comm(0)));
  team.checkOneGroupForAll();
}

TEST_P(WithNccl, OneThreadReplaysTheGroupsOfSeveralRanks) {
  Team(loneCommunicators(), loneCommunicators(), configFor({})).checkAGraphForEach();
}

TEST_P(WithNccl, OneThreadDrivesRanksOfOneCommunicator) {
  if (nccl().version() < NCCL_VERSION(2, 30, 0))
    GTEST_SKIP() << "ranks of a process share a GPU from NCCL 2.30 on";
  const int devices[] = {0, 0};
  std::vector<ncclComm_t> comms(std::size(devices));
  REQUIRE_NCCL(nccl().commInitAll(comms.data(), std::size(devices), devices));
  {
    Team team(comms, comms, configFor({}));
    REQUIRE(reusesNccl(team.comm(0)) && reusesNccl(team.comm(1)));
    team.checkOneGroupForAll();
  }
  inGroup([&] {
    for (ncclComm_t comm : comms) nccl().commAbort(comm);
  });
}

}  // namespace
}  // namespace epccl::test
