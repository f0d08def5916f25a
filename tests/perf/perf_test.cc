// Runs epccl-perf as a user does.

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/socket.h"
#include "perf/launchers.h"
#include "perf/nccl_exchange.h"
#include "perf/options.h"
#include "support/world.h"

namespace epccl::perf {
namespace {

using nlohmann::json;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kSmallMoe = "--hidden 200 --experts 10 --topk 3";

struct Outcome {
  int status = -1;
  std::string output;
  json report;
};

std::filesystem::path built(const char* path) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / path;
}

Outcome execute(const std::string& prefix, const char* program, const std::string& arguments) {
  const std::string path = fmt::format("{}perf-{}.json", testing::TempDir(), gettid());
  const std::string command = fmt::format("{} '{}' -n 2 -w 1 -T 20 -J '{}' {} 2>&1", prefix,
                                          built(program).string(), path, arguments);
  Outcome outcome{.output = command + "\n"};
  FILE* pipe = popen(command.c_str(), "r");
  for (int character = 0; (character = std::fgetc(pipe)) != EOF;)
    outcome.output += static_cast<char>(character);
  const int status = pclose(pipe);
  if (WIFEXITED(status)) outcome.status = WEXITSTATUS(status);
  outcome.report = json::parse(std::ifstream(path), nullptr, false);
  std::filesystem::remove(path);
  return outcome;
}

Outcome perf(const std::string& arguments) { return execute("", "bin/epccl-perf", arguments); }

Outcome withFault(const char* fault, const std::string& arguments) {
  return execute(fmt::format("EPCCL_TEST_FAULT={}", fault), "tests/faulty_perf",
                 "--device host " + arguments);
}

void expectCorrect(const Outcome& outcome, int ranks, size_t results) {
  SCOPED_TRACE(outcome.output);
  ASSERT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.output, HasSubstr("Out of bounds values : 0 OK"));
  EXPECT_EQ(outcome.report.at("ranks"), ranks);
  ASSERT_EQ(outcome.report.at("results").size(), results);
  for (const json& result : outcome.report.at("results")) {
    EXPECT_EQ(result.at("nwrong"), 0);
    EXPECT_GT(result.at("time_us"), 0);
  }
}

Options parse(const std::string& line) {
  std::istringstream stream("epccl-perf " + line);
  const std::vector<std::string> words(std::istream_iterator<std::string>(stream), {});
  std::vector<const char*> argv;
  for (const std::string& word : words) argv.push_back(word.c_str());
  return parseOptions(static_cast<int>(argv.size()), argv.data()).value();
}

TEST(PerfOptions, SizesSweepAsInNcclTests) {
  EXPECT_THAT(parse("").sizes, ElementsAre(32 << 20));
  EXPECT_THAT(parse("-b 8 -e 1K -f 8").sizes, ElementsAre(8, 64, 512));
  EXPECT_THAT(parse("-b 0 -e 4 -f 2").sizes, ElementsAre(0, 1, 2, 4));
  EXPECT_THAT(parse("-b1M -e3m").sizes, ElementsAre(1 << 20, 2 << 20, 3 << 20));
  EXPECT_THAT(parse("--minbytes=1G").sizes, ElementsAre(1 << 30));
  EXPECT_THAT(parse("-b 8 -e 4K -f 2 --hidden 256 -d float").tokens, ElementsAre(0, 1, 2, 4));
}

TEST(PerfOptions, ListsKeepTheirOrder) {
  const Options options = parse("--tokens 32,0,1 --layout Masked,rank --sms 16,4 --ranks 8 -t 2 -g 2");
  EXPECT_THAT(options.tokens, ElementsAre(32, 0, 1));
  EXPECT_THAT(options.layouts, ElementsAre(epcclMasked, epcclRankMajor));
  EXPECT_THAT(options.sms, ElementsAre(16, 4));
  EXPECT_EQ(options.processes, 2);
  EXPECT_EQ(options.ranksPerProcess, 4);
}

TEST(PerfOptions, ABadArgumentIsNamed) {
  const std::pair<const char*, const char*> cases[] = {
      {"--bogus", "--bogus"},
      {"stray", "stray"},
      {"--hidden", "--hidden"},
      {"--hidden 7k", "--hidden: '7k'"},
      {"-n 0", "--iters: '0'"},
      {"-i 0", "--stepbytes: '0'"},
      {"-T soon", "--timeout: 'soon'"},
      {"--tokens 1,-2", "--tokens: '-2'"},
      {"--tokens ,", "--tokens: the list is empty"},
      {"--layout rank,flat", "'flat' is not one of rank, expert, masked"},
      {"-b 2M -e 1M", "larger than -e"},
      {"-b 1 -e 1G -i 1", "raise -i or -f"},
      {"--tokens 1 -b 8", "--tokens and -b"},
      {"--ranks 3 -t 2", "--ranks 3"},
      {"-t 1024 -g 2", "more than 1024 ranks"},
      {"--topk 9 --experts 8", "--topk 9"},
      {"-d int8", "-d int8"},
      {"-d float --fp8", "--fp8"},
      {"--quantize fp7", "fp8-token"},
      {"--fp8 --quantize fp8-token", "--quantize"},
      {"--fp8 --swizzle", "--swizzle needs"},
      {"-d float --fp8-combine", "--fp8-combine needs"},
      {"--fp8-combine --compare nccl", "--fp8-combine"},
      {"--backward --fp8", "--backward"},
      {"--bias --compare nccl", "--bias"},
      {"--op alltoallv --split", "--split does not apply"},
      {"--op alltoallv --sms 1,2", "one value of --sms"},
  };
  for (const auto& [line, message] : cases) {
    EXPECT_THAT([line = line] { parse(line); }, testing::ThrowsMessage<Error>(HasSubstr(message))) << line;
  }
}

TEST(PerfOptions, UsageEndsTheProgram) {
  EXPECT_EQ(perf("--bogus").status, kUsage);
  const Outcome help = perf("--help");
  EXPECT_EQ(help.status, kSuccess);
  EXPECT_THAT(help.output, HasSubstr("--reuse-plan"));
}

TEST(PerfNccl, TransportsAreReadFromTheLog) {
  std::istringstream log(
      "h:1:1 [0] NCCL INFO Channel 00/02 : 0 1\n"
      "h:1:1 [0] NCCL INFO Bootstrap via eth0\n"
      "h:1:2 [0] NCCL INFO Channel 00/1 : 0[0] -> 1[1] via P2P/CUMEM/read\n"
      "h:1:2 [0] NCCL INFO Channel 01/1 : 0[0] -> 1[1] via P2P/CUMEM\n"
      "h:1:2 [0] NCCL INFO Channel 00/1 : 0[0] -> 2[0] [send] via NET/Socket/0/Shared\n");
  EXPECT_EQ(transportsIn(log), "NET/Socket and P2P/CUMEM");
}

// The number of distinct (token, other group of ranks) pairs, with experts placed evenly.
int64_t peerPairs(int ranks, int tokens, int experts, int topk, int group = 1) {
  int64_t pairs = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const auto ids = reference::makeBatch(kSeed, rank, tokens, experts, topk).ids;
    std::set<std::pair<size_t, int64_t>> seen;
    for (size_t slot = 0; slot < ids.size(); ++slot) {
      const int64_t peer = ids[slot] / (experts / ranks) / group;
      if (peer != rank / group) seen.emplace(slot / topk, peer);
    }
    pairs += std::ssize(seen);
  }
  return pairs;
}

EPCCL_SUITE(Perf);

const char* deviceName(epcclDevice_t device) { return device == epcclDeviceCuda ? "cuda" : "host"; }

Outcome perfOn(epcclDevice_t device, const std::string& arguments) {
  return perf(fmt::format("--device {} {}", deviceName(device), arguments));
}

TEST_P(Perf, SweepsLayoutsTokensAndBudgets) {
  expectCorrect(
      perfOn(GetParam(),
             fmt::format("-t 3 {} --layout rank,expert,masked --tokens 0,1,70 --sms 2,5", kSmallMoe)),
      3, 54);
}

TEST_P(Perf, RunsEveryVariantOfAStep) {
  for (const char* variant :
       {"--fp8 --reuse-plan --routing skewed -d half", "--in-place --routing grouped -d float",
        "--split --fp8 -c 2", "--backward", "--registered --quantize fp8-token --weighted --bias",
        "--quantize mxfp8 --fp8-combine", "--quantize nvfp4 --swizzle --counters"}) {
    expectCorrect(
        perfOn(GetParam(), fmt::format("-g 2 {} --layout rank,masked --tokens 150 {}", kSmallMoe, variant)),
        2, 6);
  }
}

TEST_P(Perf, FiguresFollowTheirDefinitions) {
  constexpr int kTokens = 50;
  constexpr double kRowBytes = 256 * 2;
  const Outcome outcome =
      perfOn(GetParam(), "--ranks 2 --tokens 50 --hidden 256 --experts 8 --topk 2 --layout expert");
  ASSERT_NO_FATAL_FAILURE(expectCorrect(outcome, 2, 3));
  const json& report = outcome.report;
  EXPECT_EQ(report.at("device"), deviceName(GetParam()));
  EXPECT_EQ(report.at("nodes"), 1);
  EXPECT_GT(report.at("workspace_bytes"), 0);

  const double leastBytes =
      2 * kTokens * (1 + 2) * kRowBytes;  // a token's row, and one for each of its experts
  const std::pair<const char*, int> rows[] = {{"dispatch", 1}, {"combine", 1}, {"step", 2}};
  for (size_t i = 0; i < std::size(rows); ++i) {
    const auto [op, calls] = rows[i];
    const json& result = report.at("results").at(i);
    const auto number = [&](const char* key) { return result.at(key).get<double>(); };
    EXPECT_EQ(result.at("op"), op);
    EXPECT_EQ(result.at("tokens"), kTokens);
    if (calls == 1) {
      EXPECT_THAT(result.at("kernel").get<std::string>(), HasSubstr(onGpu() ? op : "cpu"));
    } else {
      EXPECT_TRUE(result.at("kernel").is_null());
    }
    EXPECT_EQ(result.at("peer_rows"), calls * peerPairs(2, kTokens, 8, 2));
    EXPECT_EQ(result.at("net_rows"), 0);
    EXPECT_NEAR(number("floor_us") * report.at("copy_rate").get<double>() * 1e3, calls * leastBytes, 1);
    const double rowsPerToken = number("algbw") * 1e3 * number("time_us") / kRowBytes / calls / kTokens;
    EXPECT_GT(rowsPerToken, 1.0);  // it reaches one rank or both
    EXPECT_LT(rowsPerToken, 2.0);
    EXPECT_DOUBLE_EQ(number("busbw"), number("algbw") / 2);
    EXPECT_GT(number("host_us"), 0);
  }
}

TEST_P(Perf, ARowCrossesOnceToEachNodeOrRank) {
  const int64_t relayed = peerPairs(4, 40, 8, 3, 2);
  for (const bool direct : {false, true}) {
    const Outcome outcome =
        perfOn(GetParam(),
               fmt::format("-t 4 --nodes 2 --tokens 40 --experts 8 --topk 3 {}", direct ? "--direct" : ""));
    ASSERT_NO_FATAL_FAILURE(expectCorrect(outcome, 4, 3));
    EXPECT_EQ(outcome.report.at("nodes"), 2);
    EXPECT_THAT(outcome.output, ContainsRegex("node 1 by .*link rings in .*% of the bare transport"));
    for (const size_t call : {0, 1}) {
      const json& result = outcome.report.at("results").at(call);
      const auto rows = result.at("net_rows").get<int64_t>();
      EXPECT_TRUE(direct ? rows > relayed : rows == relayed) << rows;
      EXPECT_EQ(result.at("net_bytes"), rows * 7168 * 2);
      EXPECT_GT(result.at("wire_bytes"), rows * 7168 * 2);
      EXPECT_LT(result.at("wire_bytes"), rows * 7168 * 2 * 103 / 100);
      EXPECT_GT(result.at("bare_time_us"), 0);
    }
  }
}

TEST_P(Perf, ReplicasEvenOutSkewedRouting) {
  const std::string skewed = "--routing skewed --hidden 16 --tokens 256 -t 8";
  const Outcome before = perfOn(GetParam(), skewed);
  const Outcome after = perfOn(GetParam(), skewed + " --replicas 4 --intermediate 400");
  expectCorrect(before, 8, 3);
  expectCorrect(after, 8, 7);
  EXPECT_GT(before.report.at("results").back().at("imbalance"), 1.3);
  EXPECT_LE(after.report.at("results").back().at("imbalance"), 1.05);
  EXPECT_THAT(after.output, HasSubstr("imbalance: 1.0"));
  expectCorrect(
      perfOn(GetParam(),
             fmt::format("{} -t 4 --nodes 2 --masking --layout masked --routing skewed --replicas 1 "
                         "--intermediate 9 --tokens 0,50",
                         kSmallMoe)),
      4, 14);
}

TEST_P(Perf, SweepsTheAllToAll) {
  expectCorrect(perfOn(GetParam(), "-t 3 --op alltoallv --routing skewed -d int8 -b 1 -e 1M -f 32"), 3, 5);
  const Outcome outcome = perfOn(GetParam(), "-t 3 --op alltoallv -d float -b 100000 -e 100000");
  ASSERT_NO_FATAL_FAILURE(expectCorrect(outcome, 3, 1));
  const json& result = outcome.report.at("results").at(0);
  EXPECT_EQ(result.at("size"), 99996);  // a whole number of elements for each peer
  EXPECT_NEAR(result.at("algbw").get<double>() * result.at("time_us").get<double>() * 1e3, 99996, 0.01);
}

EPCCL_GPU_SUITE(PerfGpu);

TEST_P(PerfGpu, ReplaysGraphs) {
  const Outcome outcome =
      perf(fmt::format("-t 4 {} --layout rank,masked --tokens 1,70 --fp8 -G 2", kSmallMoe));
  ASSERT_NO_FATAL_FAILURE(expectCorrect(outcome, 4, 12));
  EXPECT_TRUE(outcome.report.at("results").at(0).at("host_us").is_null());
}

TEST_P(PerfGpu, ComparesWithNccl) {
  for (const char* work : {"--tokens 70 --layout rank,expert --hidden 256", "--op alltoallv -b 1M",
                           "--tokens 70 --layout masked --hidden 203 --fp8 -G 1"}) {
    const Outcome outcome = perf(fmt::format("--ranks 2 --compare nccl {}", work));
    SCOPED_TRACE(outcome.output);
    ASSERT_EQ(outcome.status, 0);
    EXPECT_EQ(outcome.report.at("results").back().at("nccl_nwrong"), 0);
    EXPECT_GT(outcome.report.at("results").back().at("nccl_time_us"), 0);
    EXPECT_THAT(outcome.output, ContainsRegex("with NCCL over (NET|P2P|SHM)/.* x epccl's time"));
  }
}

TEST(PerfLaunch, MixesProcessesAndThreads) {
  expectCorrect(perf(fmt::format("--device host --ranks 4 -t 2 {} --tokens 9", kSmallMoe)), 4, 3);
}

TEST(PerfLaunch, JoinsAnMpiJob) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "MPI is not built with the sanitizer";
#endif
  if (!exists(built("lib/libepccl-perf-mpi.so"))) GTEST_SKIP() << "built without MPI";
  const std::string environment =
      "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1 "
      "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo ";
  expectCorrect(execute(environment + "mpirun -n 2", "bin/epccl-perf",
                        fmt::format("--device host -t 2 {} --tokens 9", kSmallMoe)),
                4, 3);

  // As under the launcher of another MPI.
  const Outcome alone = execute("PMI_SIZE=2 " + environment, "bin/epccl-perf", "--device host --tokens 1");
  EXPECT_EQ(alone.status, kFailure);
  EXPECT_THAT(alone.output, HasSubstr("started 2 processes, but MPI counts 1"));
}

// The variables are those that the launchers' manuals give.
TEST(PerfLaunch, JoinsAJobOfTorchrunOrSrun) {
  const std::string address = ListeningSocket(SocketAddress::loopback()).address().toString();
  const int port = std::stoi(address.substr(address.find(':') + 1));
  const std::pair<std::string, std::string> launchers[] = {
      {fmt::format(
           "PMIX_RANK=0 TORCHELASTIC_RUN_ID=none MASTER_ADDR=localhost MASTER_PORT={} WORLD_SIZE=2 RANK",
           port - 1),
       ""},
      {"SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST='127.0.0.[1-2]' SLURM_STEP_NUM_TASKS=2 "
       "SLURM_PROCID",
       fmt::format("--port {}", port)}};
  for (const auto& launcher : launchers) {
    const auto start = [&](int process) {
      return execute(fmt::format("{}={}", launcher.first, process), "bin/epccl-perf",
                     fmt::format("--device host --nodes 2 {} --tokens 9 {}", kSmallMoe, launcher.second));
    };
    std::future<Outcome> second = std::async(std::launch::async, start, 1);
    expectCorrect(start(0), 2, 3);
    EXPECT_EQ(second.get().status, kSuccess);
    EXPECT_THAT(start(2).output, HasSubstr("=2 is not a number from 0 to 1"));
  }
  for (const auto& [list, first] :
       {std::pair{"gpu[08-11,20],login1", "gpu08"}, {"a,b[1-2]", "a"}, {"r[2,4]n[10-12]-ib", "r2n10-ib"}}) {
    EXPECT_EQ(firstHostIn(list), first);
  }
}

TEST(PerfLaunch, SaysWhatCannotBeDone) {
  for (const auto& [arguments, message] :
       {std::pair{"-G 1", "-G needs a GPU"},
        {"--compare nccl", "--compare nccl needs a GPU"},
        {"-J /dev/null/report.json", "cannot write /dev/null/report.json"}}) {
    const Outcome outcome = perf(fmt::format("--device host --tokens 1 {}", arguments));
    EXPECT_EQ(outcome.status, kFailure) << outcome.output;
    EXPECT_THAT(outcome.output, HasSubstr(message));
  }
}

// Each fault spoils one element on one rank, which the step's row then counts again.
TEST(PerfWaits, SingleOutADelayedRank) {
  const Outcome outcome = withFault("slow", fmt::format("-t 3 {} --tokens 2 --waits", kSmallMoe));
  expectCorrect(outcome, 3, 3);
  EXPECT_THAT(outcome.output, ContainsRegex("#    1 +[0-9.]+ +[0-9.]+ +[0-9]{3,}\\."));
  EXPECT_THAT(outcome.output, HasSubstr("Awaited longest: rank 2"));
}

TEST(PerfCheck, FindsOneWrongBitInAnyOutput) {
  const std::string moe = fmt::format("-t 2 {} --tokens 20", kSmallMoe);
  const std::string allToAll = "--ranks 2 --op alltoallv -b 20K -e 20K";
  const std::string balanced =
      "-t 2 --hidden 8 --experts 2 --topk 1 --tokens 50 --routing skewed --replicas 1 --intermediate 4";
  const std::tuple<const char*, std::string, std::vector<int>> cases[] = {
      {"quotas", balanced, {1, 0, 1, 0, 0, 0, 1}},
      {"replica", balanced, {0, 0, 0, 1, 0, 0, 0}},
      {"gradient", balanced, {0, 0, 0, 0, 1, 0, 0}},
      {"first-row", moe + " --layout masked", {1, 0, 1}},
      {"last-row", moe, {1, 0, 1}},
      {"scales", moe + " --fp8", {1, 0, 1}},
      {"scales", moe + " --quantize nvfp4 --swizzle", {1, 0, 1}},
      {"first-row", moe + " --quantize mxfp8", {1, 0, 1}},
      {"ids", moe, {1, 0, 1}},
      {"weights", moe, {1, 0, 1}},
      {"offsets", moe, {1, 0, 1}},
      {"sum", moe + " --layout expert", {0, 1, 1}},
      {"unwritten", moe, {5, 0, 5}},  // the counts of 5 experts, which an earlier call had written
      {"net-rows", moe + " --nodes 2", {1, 1, 1}},
      {"message", allToAll, {1}},
      {"counts", allToAll, {1}},
  };
  for (const auto& [fault, arguments, expected] : cases) {
    const Outcome outcome = withFault(fault, arguments);
    SCOPED_TRACE(outcome.output);
    ASSERT_EQ(outcome.status, kWrongData);
    EXPECT_THAT(outcome.output, HasSubstr("FAILED"));
    std::vector<int> wrong;
    for (const json& result : outcome.report.at("results")) wrong.push_back(result.at("nwrong"));
    EXPECT_EQ(wrong, expected);
  }
}

TEST(PerfCheck, ClaimsNothingWhenSwitchedOff) {
  const Outcome outcome = withFault("sum", fmt::format("{} --tokens 20 -c 0", kSmallMoe));
  ASSERT_EQ(outcome.status, kSuccess) << outcome.output;
  EXPECT_THAT(outcome.output, Not(HasSubstr("0 OK")));
  EXPECT_TRUE(outcome.report.at("results").at(1).at("nwrong").is_null());
}

TEST(PerfCheck, OneRanksFailureEndsTheRunWithItsMessage) {
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {"refused", "-t 2", "rank 1: epcclDispatch: .*capacity"},
      {"aborted", "--ranks 2", "rank 1: a call failed while it ran: .*abort"},
      {"killed", "--ranks 2", "process 1 was ended by a signal"},
  };
  for (const auto& [fault, ranks, message] : cases) {
    const Outcome outcome = withFault(fault, fmt::format("{} {} --tokens 5", ranks, kSmallMoe));
    EXPECT_EQ(outcome.status, kFailure) << outcome.output;
    EXPECT_THAT(outcome.output, ContainsRegex(message));
  }
}

}  // namespace
}  // namespace epccl::perf
