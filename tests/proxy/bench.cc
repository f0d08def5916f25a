// What an idle proxy costs, and how soon it notices a graph replay, which cannot wake it. Two nodes on one
// GPU.
#include <cuda_runtime_api.h>
#include <epccl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <thread>
#include <vector>

namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kRanks = 2;

void require(int result) {
  if (result == 0) return;
  std::fprintf(stderr, "error %d: %s\n", result, epcclGetLastError(nullptr));
  std::exit(EXIT_FAILURE);
}

struct Replayer {
  void capture(epcclComm_t comm) {
    void* counts = nullptr;
    require(cudaMalloc(&counts, kRanks * sizeof(int64_t)));
    require(cudaMemset(counts, 0, kRanks * sizeof(int64_t)));
    require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    require(epcclAllToAllv(nullptr, 0, static_cast<int64_t*>(counts), nullptr, 0, nullptr, ncclInt8, comm,
                           stream));
    cudaGraph_t graph = nullptr;
    require(cudaStreamEndCapture(stream, &graph));
    require(cudaGraphInstantiate(&replay, graph, 0));
    require(cudaGraphUpload(replay, stream));
    require(cudaDeviceSynchronize());
  }

  cudaStream_t stream = nullptr;
  cudaGraphExec_t replay = nullptr;
};

}  // namespace

int main() {
  setenv("EPCCL_HOSTID", "a,b", 1);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  std::array<epcclComm_t, kRanks> comms{};
  require(epcclCommInitAll(comms.data(), kRanks, std::array<int, kRanks>{}.data(), nullptr, nullptr));
  std::array<Replayer, kRanks> ranks;
  for (int rank = 0; rank < kRanks; ++rank) ranks[rank].capture(comms[rank]);

  for (const auto pause : {1ms, 400ms}) {
    std::vector<double> times;
    for (int trial = 0; trial < 9; ++trial) {
      std::this_thread::sleep_for(pause);
      const Clock::time_point began = Clock::now();
      for (const Replayer& rank : ranks) require(cudaGraphLaunch(rank.replay, rank.stream));
      for (const Replayer& rank : ranks) require(cudaStreamSynchronize(rank.stream));
      times.push_back((Clock::now() - began) / 1.0us);
    }
    std::ranges::sort(times);
    const auto milliseconds = static_cast<int>(pause.count());
    std::printf("an empty replay after %d ms, median: %.0f us\n", milliseconds, times[times.size() / 2]);
    std::printf("an empty replay after %d ms, worst: %.0f us\n", milliseconds, times.back());
  }

  std::this_thread::sleep_for(1s);
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(2s);
  std::printf("an idle rank, of a core: %.1f %%\n",
              100.0 * static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC / 2 / kRanks);
  for (epcclComm_t comm : comms) {
    ncclResult_t error = ncclSuccess;
    require(epcclCommGetAsyncError(comm, &error));
    require(error);
    require(epcclCommDestroy(comm));
  }
}
