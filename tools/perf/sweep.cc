#include "perf/sweep.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <thread>

#include "base/error.h"
#include "perf/bare_transport.h"
#include "perf/report.h"
#include "perf/waits.h"

namespace epccl::perf {
namespace {

class Sweep {
 public:
  Sweep(Rank& rank, const Options& options) : rank_(rank), options_(options) {}

  // Returns the number of wrong elements, over all ranks.
  int64_t run() {
    if (!rank_.onGpu() && (options_.graphLaunches > 0 || options_.compareNccl)) {
      fail(ncclInvalidArgument, "{} needs a GPU", options_.compareNccl ? "--compare nccl" : "-G");
    }
    copyRate_ = measureCopyRate(rank_);
    if (options_.compareNccl) nccl_.emplace(rank_);
    if (rank_.info().nodes > 1) bare_.emplace(rank_, options_);
    if (rank_.index() == 0) report_.emplace(rank_, options_, copyRate_);

    if (options_.allToAll) {
      for (int64_t bytes : options_.sizes) run(*makeAllToAllWorkload(rank_, options_, bytes), {});
    } else {
      for (epcclLayout_t layout : options_.layouts) {
        for (int64_t tokens : options_.tokens) {
          run(*makeMoeWorkload(rank_, options_, tokens, layout), {.tokens = tokens, .layout = layout});
        }
      }
    }
    if (options_.waits) printWaits(rank_);
    if (report_) report_->finish();
    return wrong_;
  }

 private:
  void run(Workload& workload, Result result) {
    rank_.orExit([&] {
      result.bytes = workload.inputBytes();
      bareTimes_.clear();
      const std::optional<Measurement> baseline = measureBaseline(workload);
      for (int sms : options_.sms) {
        result.sms = sms > 0 ? sms : rank_.info().sms;
        const std::vector<Operation> operations = workload.operations(sms);
        for (const Operation& operation : operations) {
          result.op = operation.name;
          result.measured = measure(rank_, options_, operation, copyRate_);
          result.nccl = &operation == &operations.back() ? baseline : std::nullopt;
          result.bareTime = 0;
          for (const Traffic& traffic : operation.traffic) result.bareTime += bareTime(traffic);
          wrong_ += result.wrong();
          if (report_) report_->add(result);
        }
      }
    });
  }

  double bareTime(const Traffic& traffic) {
    if (!bare_) return 0;
    const auto [known, isNew] = bareTimes_.try_emplace(traffic.name);
    if (isNew) known->second = bare_->time(traffic);
    return known->second;
  }

  std::optional<Measurement> measureBaseline(Workload& workload) {
    if (!nccl_) return std::nullopt;
    const Measurement baseline = measure(rank_, options_, workload.baseline(*nccl_), copyRate_);
    if (report_) report_->setNcclTransport(nccl_->transport());
    return baseline;
  }

  Rank& rank_;
  const Options& options_;
  double copyRate_ = 0;
  std::optional<NcclExchange> nccl_;
  std::optional<BareTransport> bare_;
  std::map<std::string_view, double> bareTimes_;  // of the current workload
  std::optional<Report> report_;
  int64_t wrong_ = 0;
};

int runRank(Team& team, int thread, const Options& options) {
  Rank rank(team, thread, options);
  int64_t wrong = 0;
  rank.orExit([&] { wrong = Sweep(rank, options).run(); });
  return wrong == 0 ? kSuccess : kWrongData;
}

void splitIntoNodes(int ranks, int nodes) {
  if (nodes > ranks) fail(ncclInvalidArgument, "--nodes {} is more than the {} ranks", nodes, ranks);
  std::string names;
  for (int rank = 0; rank < ranks; ++rank)
    names += fmt::format("{}{}", rank == 0 ? "" : ",", rank * nodes / ranks);
  setenv("EPCCL_HOSTID", names.c_str(), 1);
}

int runProcess(const Processes& processes, const Options& options) {
  Team team(processes, options.ranksPerProcess);
  if (options.nodes > 0) splitIntoNodes(team.size(), options.nodes);
  std::vector<std::jthread> threads;
  for (int thread = 1; thread < options.ranksPerProcess; ++thread) {
    threads.emplace_back([&, thread] { runRank(team, thread, options); });
  }
  return runRank(team, 0, options);  // all ranks reach the same verdict
}

}  // namespace

int runCommandLine(int argc, const char* const* argv) {
  try {
    const std::optional<Options> options = parseOptions(argc, argv);
    if (!options) return kSuccess;
    // Streams that share a hardware queue would put one rank's kernel behind another's, which waits for it.
    if (options->ranksPerProcess > 1) setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    return runProcesses(*options,
                        [&](const Processes& processes) { return runProcess(processes, *options); });
  } catch (const Error& error) {
    const bool usage = error.code() == ncclInvalidArgument;
    fmt::print(stderr, "epccl-perf: {}{}\n", error.what(), usage ? "\nSee epccl-perf --help." : "");
    return usage ? kUsage : kFailure;
  }
}

}  // namespace epccl::perf
