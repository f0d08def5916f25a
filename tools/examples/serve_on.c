/* Three ranks serve from captured graphs. One is killed, the others go on without it, and a spare process
 * takes its place. No graph is captured twice. The ranks share the machine's GPUs; run it without MPS. */
#define _POSIX_C_SOURCE 200809L
#include <cuda_runtime_api.h>
#include <epccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { kRanks = 3, kVictim = 0, kHidden = 128, kStepsEach = 3 };

static void check(int failed, const char* what) {
  if (!failed) return;
  fprintf(stderr, "%s failed: %s\n", what, epcclGetLastError(NULL));
  exit(EXIT_FAILURE);
}
#define CHECK(call) check((call) != 0, #call)

typedef struct {
  epcclComm_t comm;
  cudaStream_t stream;
  cudaGraphExec_t graph;
  float* sums; /* pinned, as all buffers are here, so that the host can look at them */
} Server;

static void* allocate(size_t bytes) {
  void* memory = NULL;
  CHECK(cudaMallocHost(&memory, bytes));
  return memory;
}

/* One token of ones goes to one expert on each rank, which gives it back. So its sum counts the ranks. */
static void capture(Server* server) {
  epcclShape_t shape = EPCCL_SHAPE_INITIALIZER;
  shape.experts = shape.topk = kRanks;
  shape.maxTokens = 1;
  epcclPlan_t plan;
  CHECK(epcclPlanCreate(&plan, server->comm, &shape));

  int64_t* ids = allocate(kRanks * sizeof *ids);
  float* token = allocate(kHidden * sizeof *token);
  for (int slot = 0; slot < kRanks; ++slot) ids[slot] = slot;
  for (int index = 0; index < kHidden; ++index) token[index] = 1;
  server->sums = allocate(kHidden * sizeof(float));

  epcclDispatchIn_t in = EPCCL_DISPATCH_IN_INITIALIZER;
  in.tokens = 1;
  in.ids = ids;
  in.rows = token;
  in.type = ncclFloat32;
  in.hidden = kHidden;
  epcclDispatchOut_t out = EPCCL_DISPATCH_OUT_INITIALIZER;
  out.rows = allocate(sizeof(float) * kRanks * kHidden);
  out.capacity = kRanks;
  epcclCombineIn_t back = EPCCL_COMBINE_IN_INITIALIZER;
  back.rows = out.rows;
  back.type = ncclFloat32;
  back.hidden = kHidden;
  epcclCombineOut_t result = EPCCL_COMBINE_OUT_INITIALIZER;
  result.rows = server->sums;
  result.tokens = 1;

  cudaGraph_t graph;
  CHECK(cudaStreamCreateWithFlags(&server->stream, cudaStreamNonBlocking));
  CHECK(cudaStreamBeginCapture(server->stream, cudaStreamCaptureModeGlobal));
  CHECK(epcclDispatch(plan, &in, &out, server->stream));
  CHECK(epcclCombine(plan, &back, &result, server->stream));
  CHECK(cudaStreamEndCapture(server->stream, &graph));
  CHECK(cudaGraphInstantiate(&server->graph, graph, 0));
}

/* One step, repeated if a rank was lost in it. Returns the number of ranks that served it. */
static int serve(const Server* server) {
  int32_t mask[kRanks];
  for (int changed = 1; changed;) {
    CHECK(cudaGraphLaunch(server->graph, server->stream));
    CHECK(epcclCommAgree(server->comm, mask, &changed, server->stream));
  }
  int present = 0;
  for (int rank = 0; rank < kRanks; ++rank) present += !mask[rank];
  check(server->sums[0] != (float)present, "the sum");
  return present;
}

/* Pipes stand in for a launcher. The id or the token comes `from` one; rank 1 writes them to the others. */
static void run(int rank, int isSpare, int from, int ids, int tokens) {
  int gpus = 0;
  CHECK(cudaGetDeviceCount(&gpus));
  CHECK(cudaSetDevice(rank % gpus));
  epcclConfig_t config = EPCCL_CONFIG_INITIALIZER;
  config.masking = 1;
  config.sms = 2;
  config.timeoutSeconds = 60;
  Server server = {0};
  epcclUniqueId id;
  if (rank == 1) {
    CHECK(epcclGetUniqueId(&id));
    for (int other = 1; other < kRanks; ++other) CHECK(write(ids, &id, sizeof id) != sizeof id);
  } else {
    CHECK(read(from, &id, sizeof id) != sizeof id);
  }
  CHECK(isSpare ? epcclCommJoin(&server.comm, id, rank, &config)
                : epcclCommInitRank(&server.comm, kRanks, id, rank, NULL, &config));
  capture(&server);

  if (isSpare) {
    serve(&server); /* alone, to warm up */
    CHECK(epcclCommAdmit(server.comm, 0, NULL, server.stream));
  } else {
    for (int step = 0; step < kStepsEach; ++step) serve(&server);
    if (rank == kVictim) raise(SIGKILL);
    printf("rank %d: serving on %d ranks\n", rank, serve(&server));
    if (rank == 1) {
      CHECK(epcclCommGetToken(server.comm, &id));
      CHECK(write(tokens, &id, sizeof id) != sizeof id);
    }
    int32_t mask[kRanks];
    do {
      serve(&server);
      CHECK(epcclCommAdmit(server.comm, 0, mask, server.stream));
    } while (mask[kVictim]);
  }
  int present = 0;
  for (int step = 0; step < kStepsEach; ++step) present = serve(&server);
  printf("rank %d: serving on %d ranks again\n", rank, present);
  check(present != kRanks, "the replacement");
  CHECK(epcclCommDestroy(server.comm));
}

int main(void) {
  int ids[2];
  int tokens[2];
  CHECK(pipe(ids) || pipe(tokens));
  for (int process = 0; process <= kRanks; ++process) {
    if (fork() != 0) continue; /* before CUDA has started */
    const int isSpare = process == kRanks;
    if (isSpare) close(tokens[1]);
    run(isSpare ? kVictim : process, isSpare, isSpare ? tokens[0] : ids[0], ids[1], tokens[1]);
    return EXIT_SUCCESS;
  }
  close(tokens[1]);
  int succeeded = 0;
  for (int status = 0; wait(&status) > 0;) succeeded += status == 0;
  return succeeded == kRanks ? EXIT_SUCCESS : EXIT_FAILURE;
}
