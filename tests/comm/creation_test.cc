// The bootstrap, and what ranks must agree on.
#include <gmock/gmock.h>
#include <sys/resource.h>

#include "base/random.h"
#include "bootstrap/client.h"
#include "bootstrap/descriptor_limit.h"
#include "bootstrap/unique_id.h"
#include "comm/peer_info.h"
#include "comm/ranks_on_threads.h"
#include "support/world.h"

namespace epccl::test {
namespace {

using testing::Each;
using testing::HasSubstr;

struct Caller {
  int rank;
  int ranks;
  double timeoutSeconds = kTimeoutSeconds;
  int sms = 0;
};

epcclUniqueId freshId() {
  epcclUniqueId id;
  REQUIRE_OK(epcclGetUniqueId(&id));
  return id;
}

// The error's code and message, or "" after success.
std::string create(const epcclUniqueId& id, const Caller& caller) {
  epcclConfig_t config = EPCCL_CONFIG_INITIALIZER;
  config.device = epcclDeviceHost;
  config.timeoutSeconds = caller.timeoutSeconds;
  config.sms = caller.sms;
  epcclComm_t comm = nullptr;
  const ncclResult_t result = epcclCommInitRank(&comm, caller.ranks, id, caller.rank, nullptr, &config);
  REQUIRE_EQ(comm != nullptr, result == ncclSuccess);
  REQUIRE_OK(epcclCommDestroy(comm));
  return result == ncclSuccess ? "" : join({"error ", int{result}, ": ", epcclGetLastError(nullptr)});
}

std::vector<std::string> createAll(const std::vector<Caller>& callers, const epcclUniqueId& id = freshId()) {
  return onThreads(static_cast<int>(callers.size()), [&](int index) { return create(id, callers[index]); });
}

TEST(Creation, DuplicateRanksFailAll) {
  EXPECT_THAT(createAll({{0, 4}, {1, 4}, {1, 4}, {3, 4}}),
              Each(AllOf(HasSubstr("error 5"), HasSubstr("joined as rank 1"))));
}

TEST(Creation, DifferentSizesFailAll) {
  EXPECT_THAT(createAll({{0, 3}, {1, 4}, {2, 3}}), Each(HasSubstr("disagree on nranks")));
}

TEST(Creation, AnotherVersionIsRefusedByName) {
  const std::pair<bootstrap::Version, std::string> others[] = {
      {{10203, 7}, "1.2.3 (protocol revision 7)"}, {{.revision = 999}, "(protocol revision 999)"}};
  for (const auto& [version, name] : others) {
    const auto namesBoth = AllOf(HasSubstr("disagree on the epccl version"), HasSubstr(name),
                                 HasSubstr(bootstrap::Version{}.toString()));
    const epcclUniqueId id = freshId();
    const Deadline deadline = Deadline::after(kTimeoutSeconds);
    const Socket other = dial(bootstrap::listenHandleOf(id), deadline);
    const bootstrap::Join join{.version = version, .rank = 1, .ranks = 2, .timeoutSeconds = 1};
    bootstrap::sendFrame(other, bootstrap::FrameKind::kJoin, bootstrap::toBytes(join), deadline);
    EXPECT_THAT(create(id, {0, 2}), namesBoth);

    epcclComm_t joined = nullptr;
    const epcclUniqueId token = bootstrap::makeToken(bootstrap::listenHandleOf(id), version);
    EXPECT_EQ(epcclCommJoin(&joined, token, 1, nullptr), ncclInvalidUsage);
    EXPECT_THAT(epcclGetLastError(nullptr), namesBoth);
  }
}

TEST(Creation, ATimeOutNamesTheAbsentRanks) {
  EXPECT_THAT(create(freshId(), {1, 6, 0.2}), AllOf(HasSubstr("timed out"), HasSubstr("ranks 0, 2-5")));
}

TEST(Creation, ALocalFailureReachesRanksThatComeLater) {
  const epcclUniqueId id = freshId();
  EXPECT_THAT(create(id, {.rank = 1, .ranks = 3, .sms = -1}),
              AllOf(HasSubstr("error 4"), HasSubstr("config->sms")));
  EXPECT_THAT(createAll({{0, 3}, {2, 3}}, id),
              Each(AllOf(HasSubstr("error 6"), HasSubstr("rank 1 failed: config->sms"))));
}

TEST(Creation, AnyBadArgumentButTheIdReachesTheOthersWheneverTheyCome) {
  const std::pair<Caller, const char*> cases[] = {{{1, 3}, "rank 1 failed: comm"},
                                                  {{3, 3}, "rank 3 of 3"},
                                                  {{-1, 3}, "rank -1 of 3"},
                                                  {{1, 1}, "rank 1"},
                                                  {{1, 0}, "rank 1"},
                                                  {{1, EPCCL_MAX_RANKS + 1}, "rank 1"}};
  for (const auto& [bad, words] : cases) {
    for (const bool late : {false, true}) {
      const epcclUniqueId id = freshId();
      const status::Status status(0, kTimeoutSeconds);
      std::optional<bootstrap::Bootstrap> waiting;
      if (late) waiting.emplace(bootstrap::listenHandleOf(id), 0, 3, status);
      epcclComm_t comm = nullptr;
      EXPECT_EQ(epcclCommInitRank(&bad == &cases[0].first ? nullptr : &comm, bad.ranks, id, bad.rank, nullptr,
                                  nullptr),
                ncclInvalidArgument);
      EXPECT_THAT(create(id, {2, 3}), HasSubstr(words));
      if (late) {
        EXPECT_THAT([&] { waiting->barrier(); }, testing::ThrowsMessage<Error>(HasSubstr(words)));
      }
    }
  }
}

TEST(Creation, ARankThatVanishesFailsTheOthers) {
  const epcclUniqueId id = freshId();
  const status::Status status(2, kTimeoutSeconds);
  { const bootstrap::Bootstrap leaves(bootstrap::listenHandleOf(id), 2, 3, status); }
  EXPECT_THAT(createAll({{0, 3}, {1, 3}}, id), Each(HasSubstr("rank 2 is gone")));
}

TEST(Creation, ACallerWithAnotherTokenDisturbsNobody) {
  const epcclUniqueId id = freshId();
  ListenHandle stale = bootstrap::listenHandleOf(id);
  stale.token = randomValue<Token>();
  const status::Status status(0, kTimeoutSeconds);
  EXPECT_THROW(bootstrap::Bootstrap(stale, 0, 2, status).barrier(), Error);
  EXPECT_THAT(createAll({{0, 2}, {1, 2}}, id), Each(""));
}

TEST(Creation, AnIdServesOnce) {
  const epcclUniqueId id = freshId();
  EXPECT_EQ(create(id, {0, 1}), "");
  EXPECT_THAT(create(id, {0, 1}), HasSubstr("error 6"));
  EXPECT_THAT(create({}, {0, 1}), HasSubstr("did not come from epcclGetUniqueId"));
}

TEST(Agreement, NamesEachFieldThatShapesTheProtocol) {
  const std::pair<const char*, void (*)(comm::PeerInfo&)> changes[] = {
      {"EPCCL_DEVICE", [](comm::PeerInfo& p) { p.options.device = epcclDeviceCuda; }},
      {"EPCCL_RING_BYTES", [](comm::PeerInfo& p) { p.options.ringBytes = 4096; }},
      {"EPCCL_FIRST_STEP", [](comm::PeerInfo& p) { p.options.firstStep = 7; }},
      {"splitTokens", [](comm::PeerInfo& p) { p.options.splitTokens = 1; }},
      {"splitRowBytes", [](comm::PeerInfo& p) { p.options.splitRowBytes = 1; }},
      {"masking", [](comm::PeerInfo& p) { p.options.masking = true; }},
      {"EPCCL_LINK_DELAY_NS", [](comm::PeerInfo& p) { p.linkDelayNs = 1; }},
  };
  for (const auto& [name, change] : changes) {
    std::vector<comm::PeerInfo> peers(3);
    peers[1].options.sms = 4;
    peers[1].options.timeoutSeconds = 9;
    EXPECT_NO_THROW(comm::checkAgreement(peers));
    change(peers[2]);
    EXPECT_THAT([&] { comm::checkAgreement(peers); },
                testing::ThrowsMessage<Error>(AllOf(HasSubstr(name), HasSubstr("rank 2"))));
  }
}

TEST(Agreement, GpusAreToldApartByUuid) {
  std::vector<comm::PeerInfo> peers(5);
  peers[1].gpu.back() = peers[3].gpu.back() = 1;
  EXPECT_EQ(comm::ranksOnDevice(peers, 0), 3);
  EXPECT_EQ(comm::ranksOnDevice(peers, 3), 2);
  EXPECT_EQ(comm::fewestRanksOnDevice(peers), 2);
}

TEST(Bootstrap, AdmitsTheMostRanksUnderTheUsualDescriptorLimit) {
  const int ranks = repeats(EPCCL_MAX_RANKS, 200);
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_max < 4096) GTEST_SKIP() << "the hard limit on descriptors is too low";
  limit.rlim_cur = 1024;
  setrlimit(RLIMIT_NOFILE, &limit);
  bootstrap::allowDescriptorsFor(ranks);
  const auto gather = [&](bootstrap::Bootstrap& bootstrap) {
    const std::vector<int> squares = bootstrap.gather(bootstrap.rank() * bootstrap.rank());
    for (int rank = 0; rank < ranks; ++rank) REQUIRE_EQ(squares[rank], rank * rank);
    bootstrap.barrier();
  };
  EXPECT_THAT(withBootstrap(ranks, gather), Each(""));
}

TEST(Bootstrap, RanksThatGatherForDifferentCallsAreTold) {
  const auto differ = [](bootstrap::Bootstrap& bootstrap) {
    bootstrap.setPurpose(bootstrap.rank() == 0 ? bootstrap::Purpose::kMemAlloc
                                               : bootstrap::Purpose::kGetNccl);
    bootstrap.barrier();
  };
  EXPECT_THAT(withBootstrap(2, differ),
              Each(AllOf(HasSubstr("epcclMemAlloc"), HasSubstr("epcclCommGetNccl"))));
}

}  // namespace
}  // namespace epccl::test
