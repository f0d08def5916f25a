#include "perf/measure.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <numeric>
#include <random>

namespace epccl::perf {
namespace {

constexpr double kBytesPerMicrosecond = 1e3;  // at 1 GB/s

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr int64_t kCpuCopyBytes = 0;  // times mean nothing under a sanitizer, and copies are slow
#else
constexpr int64_t kCpuCopyBytes = 128 << 20;  // over all ranks
#endif

// Copies between two buffers that no cache holds, whose size is a power of two.
class Copier {
 public:
  Copier(Device& device, int64_t bytes)
      : device_(device), from_(device.allocate(bytes)), to_(device.allocate(bytes)) {
    // Zeros can move faster than data does.
    std::vector<uint64_t> noise(1 << 13);
    std::ranges::generate(noise, std::mt19937_64());
    int64_t filled = noise.size() * sizeof(uint64_t);
    device.copyNow(from_.data(), noise.data(), filled);
    for (; filled < bytes; filled *= 2) device.copy(from_.data() + filled, from_.data(), filled);
    copy();
  }

  void copy() { device_.copy(to_.data(), from_.data(), to_.bytes); }

  // The best of a few tries; `time` gives the microseconds in which `copies` copies ran.
  double rate(int copies, const std::function<double()>& time) const {
    double best = std::numeric_limits<double>::infinity();
    for (int attempt = 0; attempt < 4; ++attempt) best = std::min(best, time());
    return 2.0 * copies * to_.bytes / best / kBytesPerMicrosecond;
  }

 private:
  Device& device_;
  Buffer from_;
  Buffer to_;
};

// One copy fills a GPU's memory system, so its first rank measures while the others are idle.
double gpuCopyRate(Rank& rank) {
  const int measurer = rank.sharers().front();
  double rate = 0;
  rank.barrier();
  if (rank.index() == measurer) {
    constexpr int kCopies = 4;
    Copier copier(rank.device(), int64_t{1} << 30);
    rate = copier.rate(kCopies, [&] {
      copier.copy();  // hides the latency of the launches
      return rank.device().time([&] {
        for (int i = 0; i < kCopies; ++i) copier.copy();
      });
    });
  }
  return rank.gather(rate)[measurer];
}

// A core cannot fill a CPU's, so all ranks copy at once.
double cpuCopyRate(Rank& rank) {
  const std::vector<int> sharers = rank.sharers();
  Copier copier(rank.device(), std::bit_ceil(std::max<uint64_t>(kCpuCopyBytes / sharers.size(), 1 << 20)));
  return copier.rate(static_cast<int>(sharers.size()), [&] {
    rank.barrier();
    const double mine = hostTime([&] {
      copier.copy();
      rank.barrier();
    });
    return std::ranges::max(rank.gather(mine));
  });
}

// One rank's part of a Measurement.
struct Sample {
  double time = 0;
  double hostTime = 0;
  double floor = 0;
  int64_t exchangedBytes = 0;
  int64_t wrong = 0;
  uint64_t peerRows = 0;
  uint64_t netRows = 0;
  uint64_t wireBytes = 0;
  uint64_t wireMessages = 0;
  int64_t netBytes = 0;
  int64_t expertRows = 0;
};

class Stopwatch {
 public:
  Stopwatch(Rank& rank, const Options& options, const Operation& operation)
      : rank_(rank), device_(rank.device()), options_(options), operation_(operation) {}

  // The first call is eager, because NCCL connects in it and cannot under capture.
  void countRows(Sample& sample) {
    const epcclCommStats_t before = rank_.stats();
    rank_.together(operation_.enqueue);
    const epcclCommStats_t after = rank_.stats();
    sample.peerRows = after.peerRows - before.peerRows;
    sample.netRows = after.netRows - before.netRows;
    sample.wireBytes = after.wireBytes - before.wireBytes;
    sample.wireMessages = after.wireMessages - before.wireMessages;
    if (operation_.expertRows) sample.expertRows = operation_.expertRows();
  }

  void check(Sample& sample) {
    if (options_.checks == 0) return;
    const Work once = options_.graphLaunches > 0 ? device_.capture(operation_.enqueue) : operation_.enqueue;
    for (int i = 0; i < options_.checks; ++i) {
      operation_.poisonOutputs();
      rank_.together(once);
      sample.wrong += operation_.countWrong();
    }
  }

  // The untimed work before the clock starts is collective, and so lines the ranks up on the device far more
  // closely than a barrier on the host can.
  void timeEager(Sample& sample) {
    rank_.together([&] {
      repeat(operation_.enqueue, std::max(options_.warmups, 1));
      sample.time = device_.time(
          [&] { sample.hostTime = hostTime([&] { repeat(operation_.enqueue, options_.iterations); }); });
    });
    sample.time /= options_.iterations;
    sample.hostTime /= options_.iterations;
  }

  void timeGraph(Sample& sample) {
    const Work launch = device_.capture([&] { repeat(operation_.enqueue, options_.iterations); });
    rank_.together([&] {
      repeat(operation_.enqueue, options_.warmups);
      launch();
      sample.time = device_.time([&] { repeat(launch, options_.graphLaunches); });
    });
    sample.time /= static_cast<double>(options_.iterations) * options_.graphLaunches;
  }

 private:
  // A thread that got far ahead would fill CUDA's launch queue and could then block the threads that it waits
  // for.
  void repeat(const Work& work, int times) {
    constexpr int kMostAhead = 64;
    for (int i = 1; i <= times; ++i) {
      work();
      if (i % kMostAhead == 0 && rank_.onGpu()) rank_.meetThreads();
    }
  }

  Rank& rank_;
  Device& device_;
  const Options& options_;
  const Operation& operation_;
};

Measurement summarize(const std::vector<Sample>& samples, const std::vector<RankInfo>& infos,
                      const Options& options) {
  Measurement result;
  std::map<size_t, double> floors;  // by memory system
  double hostTime = 0;
  int64_t exchangedBytes = 0;
  int64_t wrong = 0;
  int64_t rows = 0;
  int64_t mostRows = 0;
  for (size_t rank = 0; rank < samples.size(); ++rank) {
    const Sample& sample = samples[rank];
    result.time = std::max(result.time, sample.time);
    result.floor = std::max(result.floor, floors[infos[rank].memorySystem] += sample.floor);
    result.peerRows += sample.peerRows;
    result.netRows += sample.netRows;
    result.wireBytes += sample.wireBytes;
    result.wireMessages += sample.wireMessages;
    result.netBytes += sample.netBytes;
    result.mostNetBytes = std::max(result.mostNetBytes, sample.netBytes);
    hostTime = std::max(hostTime, sample.hostTime);
    exchangedBytes = std::max(exchangedBytes, sample.exchangedBytes);
    wrong += sample.wrong;
    rows += sample.expertRows;
    mostRows = std::max(mostRows, sample.expertRows);
  }
  const auto ranks = static_cast<double>(samples.size());
  result.algorithmBandwidth = exchangedBytes / result.time / kBytesPerMicrosecond;
  result.busBandwidth = result.algorithmBandwidth * (ranks - 1) / ranks;
  if (rows != 0) result.imbalance = mostRows * ranks / rows;
  if (options.graphLaunches == 0) result.hostTime = hostTime;
  if (options.checks > 0) result.wrong = wrong;
  return result;
}

}  // namespace

double measureCopyRate(Rank& rank) { return rank.onGpu() ? gpuCopyRate(rank) : cpuCopyRate(rank); }

Measurement measure(Rank& rank, const Options& options, const Operation& operation, double copyRate) {
  Sample sample{.floor = operation.leastBytes / copyRate / kBytesPerMicrosecond,
                .exchangedBytes = operation.exchangedBytes};
  for (const Traffic& traffic : operation.traffic)
    sample.netBytes += std::reduce(traffic.to.begin(), traffic.to.end());
  Stopwatch stopwatch(rank, options, operation);
  stopwatch.countRows(sample);
  stopwatch.check(sample);
  if (options.graphLaunches > 0) {
    stopwatch.timeGraph(sample);
  } else {
    stopwatch.timeEager(sample);
  }
  Measurement result = summarize(rank.gather(sample), rank.infos(), options);
  if (operation.traffic.size() == 1) result.kernel = rank.stats().kernel;
  result.neededNetRows = operation.netRows;
  if (result.wrong) *result.wrong += std::abs(static_cast<int64_t>(result.netRows) - operation.netRows);
  return result;
}

}  // namespace epccl::perf
