// NCCL's device API through the plugin: a kernel puts a block to the next rank, signals it, and checks the
// block that it is sent. It needs NCCL 2.30.3 or later; docs/plugin.md says how to build and run it.
#include <cuda_runtime.h>
#include <mpi.h>
#include <nccl.h>
#include <nccl_device.h>

#include <cstdio>

#define REQUIRE(call) require(static_cast<int>(call), #call)

namespace {

constexpr int kWords = 100'000;
constexpr int kRounds = 20;

void require(int result, const char* call) {
  if (result == 0) return;
  std::fprintf(stderr, "%s failed with %d\n", call, result);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

__device__ int wordOf(int rank, int round, int index) { return index * 31 + round * 1009 + rank; }

// The window holds a block to send, and then one to receive. Signal 0 counts the blocks that have come, and
// signal 1 those that the next rank has read.
__global__ void passOn(ncclDevComm comm, ncclWindow_t window, int* words, int* rounds, int* wrong) {
  const ncclGin gin{comm, 0};
  const ncclTeam world = ncclTeamWorld(comm);
  const int next = (comm.rank + 1) % comm.nRanks;
  const int previous = (comm.rank + comm.nRanks - 1) % comm.nRanks;
  const int round = *rounds;
  constexpr size_t kBytes = kWords * sizeof(int);

  gin.waitSignal(ncclCoopCta(), 1, round);
  for (int index = threadIdx.x; index < kWords; index += blockDim.x)
    words[index] = wordOf(comm.rank, round, index);
  gin.put(world, next, window, kBytes, window, 0, kBytes, ncclGin_SignalInc{0}, ncclGin_None{},
          ncclCoopCta());

  gin.waitSignal(ncclCoopCta(), 0, round + 1);
  for (int index = threadIdx.x; index < kWords; index += blockDim.x) {
    if (words[kWords + index] != wordOf(previous, round, index)) atomicAdd(wrong, 1);
  }
  gin.signal(world, previous, ncclGin_SignalInc{1}, ncclCoopCta());
  gin.flush(ncclCoopCta());
  if (threadIdx.x == 0) *rounds = round + 1;
}

}  // namespace

int main(int argc, char** argv) {
  int rank = 0;
  int ranks = 0;
  int gpus = 0;
  REQUIRE(MPI_Init(&argc, &argv));
  REQUIRE(MPI_Comm_rank(MPI_COMM_WORLD, &rank));
  REQUIRE(MPI_Comm_size(MPI_COMM_WORLD, &ranks));
  REQUIRE(cudaGetDeviceCount(&gpus));
  REQUIRE(cudaSetDevice(rank % gpus));

  ncclUniqueId id;
  ncclComm_t comm = nullptr;
  if (rank == 0) REQUIRE(ncclGetUniqueId(&id));
  REQUIRE(MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD));
  REQUIRE(ncclCommInitRank(&comm, ranks, id, rank));

  void* words = nullptr;
  ncclWindow_t window = nullptr;
  REQUIRE(ncclMemAlloc(&words, 2 * kWords * sizeof(int)));
  REQUIRE(ncclCommWindowRegister(comm, words, 2 * kWords * sizeof(int), &window, NCCL_WIN_COLL_SYMMETRIC));
  ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  needs.ginSignalCount = 2;
  needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
  ncclDevComm onDevice;
  REQUIRE(ncclDevCommCreate(comm, &needs, &onDevice));

  int* counts = nullptr;  // of rounds, and of wrong words
  cudaStream_t stream = nullptr;
  REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  REQUIRE(cudaMalloc(&counts, 2 * sizeof(int)));
  REQUIRE(cudaMemsetAsync(counts, 0, 2 * sizeof(int), stream));
  const auto launch = [&] {
    passOn<<<1, 512, 0, stream>>>(onDevice, window, static_cast<int*>(words), counts, counts + 1);
  };
  for (int round = 0; round < kRounds; ++round) launch();

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  REQUIRE(cudaStreamSynchronize(stream));
  REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  launch();
  REQUIRE(cudaStreamEndCapture(stream, &graph));
  REQUIRE(cudaGraphInstantiate(&replay, graph, 0));
  for (int round = 0; round < kRounds; ++round) REQUIRE(cudaGraphLaunch(replay, stream));

  int found[2] = {};
  REQUIRE(cudaStreamSynchronize(stream));
  REQUIRE(cudaMemcpy(found, counts, sizeof found, cudaMemcpyDeviceToHost));
  std::printf("rank %d: %d rounds, half of them from a graph, with %d wrong words\n", rank, found[0],
              found[1]);

  REQUIRE(MPI_Barrier(MPI_COMM_WORLD));
  REQUIRE(ncclDevCommDestroy(comm, &onDevice));
  REQUIRE(ncclCommWindowDeregister(comm, window));
  REQUIRE(ncclMemFree(words));
  REQUIRE(ncclCommDestroy(comm));
  REQUIRE(MPI_Finalize());
  return found[0] == 2 * kRounds && found[1] == 0 ? 0 : 1;
}
