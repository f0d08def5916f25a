/* A checked step on two ranks of the CPU engine, as a user's program would make it. Each struct ends where
 * an inaccessible page begins, so a library that takes it for a later, larger one crashes. */
#include <epccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define REQUIRE(condition) require(condition, #condition)
#define CHECK(call) require((call) == ncclSuccess, #call)
#define FENCED(type, name, initializer) \
  const type name##Start = initializer; \
  type* name = fenced(sizeof(type));    \
  *name = name##Start

enum { RANKS = 2, TOKENS = 16, HIDDEN = 64, EXPERTS = 4, TOPK = 2, LOCAL = EXPERTS / RANKS };
enum { CAPACITY = RANKS * TOKENS * TOPK };

static epcclUniqueId id;

static void require(int holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "FAILED: %s. %s\n", what, epcclGetLastError(NULL));
  _Exit(EXIT_FAILURE);
}

static void* fenced(size_t bytes) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
  return pages + page - bytes;
}

/* Expert e multiplies its rows by e + 1. */
static void step(epcclComm_t comm, int rank) {
  int64_t ids[TOKENS * TOPK];
  float weights[TOKENS * TOPK], tokens[TOKENS * HIDDEN], received[CAPACITY * HIDDEN],
      results[TOKENS * HIDDEN];
  int32_t offsets[LOCAL + 1];
  for (int slot = 0; slot < TOKENS * TOPK; ++slot) {
    ids[slot] = (rank + 3 * slot) % EXPERTS;
    weights[slot] = slot % 2 ? 0.25f : 0.75f;
  }
  for (int i = 0; i < TOKENS * HIDDEN; ++i) tokens[i] = (float)(rank + i);

  FENCED(epcclShape_t, shape, EPCCL_SHAPE_INITIALIZER);
  shape->experts = EXPERTS;
  shape->topk = TOPK;
  shape->layout = epcclExpertMajor;
  shape->maxTokens = TOKENS;
  int64_t capacity;
  CHECK(epcclPlanGetSizes(comm, shape, NULL, &capacity));
  REQUIRE(capacity == CAPACITY);
  epcclPlan_t plan;
  CHECK(epcclPlanCreate(&plan, comm, shape));

  FENCED(epcclDispatchIn_t, in, EPCCL_DISPATCH_IN_INITIALIZER);
  in->flags = EPCCL_WEIGHTED;
  in->tokens = TOKENS;
  in->ids = ids;
  in->weights = weights;
  in->rows = tokens;
  in->type = ncclFloat32;
  in->hidden = HIDDEN;
  FENCED(epcclDispatchOut_t, out, EPCCL_DISPATCH_OUT_INITIALIZER);
  out->rows = received;
  out->capacity = capacity;
  out->expertOffsets = offsets;
  CHECK(epcclRoute(plan, in, out, NULL));
  CHECK(epcclDispatch(plan, in, out, NULL));

  for (int expert = 0; expert < LOCAL; ++expert) {
    for (int i = offsets[expert] * HIDDEN; i < offsets[expert + 1] * HIDDEN; ++i)
      received[i] *= (float)(rank * LOCAL + expert + 1);
  }

  FENCED(epcclCombineIn_t, back, EPCCL_COMBINE_IN_INITIALIZER);
  back->flags = EPCCL_WEIGHTED;
  back->rows = received;
  back->type = ncclFloat32;
  back->hidden = HIDDEN;
  FENCED(epcclCombineOut_t, sums, EPCCL_COMBINE_OUT_INITIALIZER);
  sums->rows = results;
  sums->tokens = TOKENS;
  CHECK(epcclCombine(plan, back, sums, NULL));
  CHECK(epcclPlanDestroy(plan));

  for (int i = 0; i < TOKENS * HIDDEN; ++i) {
    const int slot = i / HIDDEN * TOPK;
    const float gain = 0.75f * (float)(ids[slot] + 1) + 0.25f * (float)(ids[slot + 1] + 1);
    REQUIRE(results[i] == gain * tokens[i]);
  }
}

static void* runRank(void* argument) {
  const int rank = *(const int*)argument;
  FENCED(epcclConfig_t, config, EPCCL_CONFIG_INITIALIZER);
  config->device = epcclDeviceHost;
  config->timeoutSeconds = 60;
  epcclComm_t comm;
  CHECK(epcclCommInitRank(&comm, RANKS, id, rank, NULL, config));
  FENCED(epcclCommInfo_t, info, EPCCL_COMM_INFO_INITIALIZER);
  CHECK(epcclCommGetInfo(comm, info));
  REQUIRE(info->size == sizeof *info && info->rank == rank && info->nranks == RANKS);

  step(comm, rank);

  FENCED(epcclCommStats_t, stats, EPCCL_COMM_STATS_INITIALIZER);
  CHECK(epcclCommGetStats(comm, stats));
  REQUIRE(stats->size == sizeof *stats && stats->peerRows > 0 && stats->netRows == 0);
  CHECK(epcclCommDestroy(comm));
  return NULL;
}

int main(void) {
  int version;
  CHECK(epcclGetVersion(&version));
  REQUIRE(version >= EPCCL_VERSION_CODE);
  CHECK(epcclGetUniqueId(&id));
  int ranks[RANKS];
  pthread_t threads[RANKS];
  for (int rank = 0; rank < RANKS; ++rank) {
    ranks[rank] = rank;
    REQUIRE(pthread_create(&threads[rank], NULL, runRank, &ranks[rank]) == 0);
  }
  for (int rank = 0; rank < RANKS; ++rank) REQUIRE(pthread_join(threads[rank], NULL) == 0);
  puts("every element is right");
  return 0;
}
