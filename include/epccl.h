/* epccl: Mixture-of-Experts dispatch and combine, beside NCCL.
 *
 * There are R ranks and E experts, of which each rank has room for L. This rank has T tokens of H channels
 * (the hidden size), and each token chooses K experts. Each of those K choices is called a slot.
 *
 * Start every struct from its initialiser macro; fields left at zero take their default. "Memory" is
 * device memory on the GPU engine and host memory on the CPU engine, which ignores streams and whose
 * calls return when they are done. All ranks make the same collective calls in the same order. Fields
 * marked [agreed] must be equal on all ranks. A pointer to no elements may be NULL, and no NULL pointer
 * changes what peers must do. Inputs and outputs must not overlap. */
#ifndef EPCCL_H_
#define EPCCL_H_

#include <nccl.h>
#include <stddef.h>
#include <stdint.h>

#define EPCCL_MAJOR 0
#define EPCCL_MINOR 2
#define EPCCL_PATCH 0
#define EPCCL_VERSION_CODE (EPCCL_MAJOR * 10000 + EPCCL_MINOR * 100 + EPCCL_PATCH)

#define EPCCL_MAX_RANKS 1024
#define EPCCL_MAX_EXPERTS 4096
#define EPCCL_MAX_EXPERT_PLACES 8192 /* R x L */
#define EPCCL_MAX_TOPK 64
#define EPCCL_SPLIT_DEPTH 2

#ifdef __cplusplus
extern "C" {
#endif

ncclResult_t epcclGetVersion(int* version);

typedef struct epcclComm* epcclComm_t;
typedef struct epcclPlan* epcclPlan_t;

/* The message of the last error that this thread was given, by any call. If there was none, that of
 * the error that ended `comm` (which may be NULL), else "". Valid until this thread's next error. */
const char* epcclGetLastError(epcclComm_t comm);

/* ---- Communicators: create and destroy them outside NCCL groups and stream capture. ---- */

#define EPCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[EPCCL_UNIQUE_ID_BYTES];
} epcclUniqueId;

typedef enum { epcclDeviceAuto = 0, epcclDeviceCuda = 1, epcclDeviceHost = 2 } epcclDevice_t;

typedef struct {
  size_t size;
  /* [agreed] The automatic choice follows EPCCL_DEVICE, or else takes the current GPU if there is one. */
  epcclDevice_t device;
  /* How many SMs a call may use if it gives no budget of its own. 0 takes EPCCL_SMS, or lets epccl choose. */
  int sms;
  int noNcclReuse; /* If this is not 0, the NCCL communicator is never borrowed. */
  /* How long creation or a call waits for a peer. 0 takes EPCCL_TIMEOUT, as the transports always do. */
  double timeoutSeconds;
  /* [agreed] These two reserve room for the first half of a split call: for this many tokens, with rows of
   * this size. Rows that do not fit are sent by epcclComplete. */
  int64_t splitTokens;
  int64_t splitRowBytes;
  int64_t masking; /* [agreed] If this is not 0, calls go on without ranks that are masked or gone. */
  /* [agreed] With masking, R may be more than nranks. The further ranks are masked until they join. */
  int64_t maxRanks;
  /* [agreed] With masking, set this if all ranks start on one node and others may join from other nodes. */
  int64_t growsAcrossNodes;
} epcclConfig_t;
#define EPCCL_CONFIG_INITIALIZER \
  { sizeof(epcclConfig_t), epcclDeviceAuto, 0, 0, 0.0, 0, 0, 0, 0, 0 }

/* Call this on one rank, and broadcast the id. That process must live until the communicator has been
 * created. */
ncclResult_t epcclGetUniqueId(epcclUniqueId* id);

/* All ranks call this together, each on its current GPU. `ncclComm` and `config` may be NULL on any rank. The
 * NCCL communicator is borrowed only if every rank passes a matching one. */
ncclResult_t epcclCommInitRank(epcclComm_t* comm, int nranks, epcclUniqueId id, int rank, ncclComm_t ncclComm,
                               const epcclConfig_t* config);

/* Creates all ranks from one thread. Rank i runs on GPU devices[i] (NULL: GPU i; a GPU may repeat).
 * `ncclComms`, or any of its entries, may be NULL. */
ncclResult_t epcclCommInitAll(epcclComm_t* comms, int nranks, const int* devices, const ncclComm_t* ncclComms,
                              const epcclConfig_t* config);

/* Waits for this rank's eager calls, then frees the communicator and what epcclMemAlloc gave. It needs no
 * live peer. Its plans can only be destroyed afterwards. */
ncclResult_t epcclCommDestroy(epcclComm_t comm);

/* Any thread may call this. It ends this rank's waits, fails its later calls and tells the peers. Unlike
 * ncclCommAbort it frees nothing, so other threads stay safe; call epcclCommDestroy afterwards. */
ncclResult_t epcclCommAbort(epcclComm_t comm);

/* For a layer above this API that has refused a collective call by itself. As after a call that epccl
 * refuses, peers that wait for it get `reason`, and this rank aborts, unless it makes a call within
 * EPCCL_RETRY_TIMEOUT. */
ncclResult_t epcclCommRefuse(epcclComm_t comm, const char* reason);

/* Errors found while a call ran; the message is in epcclGetLastError. ncclInvalidArgument (a bad id, too
 * small an output) is given once and the communicator goes on. So is the ncclRemoteError of an all-to-all
 * that has lost a rank under masking. Any other error is final. The CPU engine also returns these errors
 * from the call itself. */
ncclResult_t epcclCommGetAsyncError(epcclComm_t comm, ncclResult_t* asyncError);

/* The new time-out also applies to calls that are already waiting or captured. */
ncclResult_t epcclCommSetTimeout(epcclComm_t comm, double seconds);

/* With config->masking, calls that follow in the stream leave `rank` out (-1 means all other ranks): it sends
 * nothing, and its experts give zero. It is local, so make it on every rank that goes on. Ranks that die,
 * fail or hang are masked by themselves. A rank that a call has left out is evicted: its own calls fail, and
 * only epcclCommAdmit clears its mask. */
ncclResult_t epcclCommSetMask(epcclComm_t comm, int rank, int masked, cudaStream_t stream);

/* Writes 1 for each masked rank, and else 0, to `mask` ([R] in memory), in stream order. */
ncclResult_t epcclCommGetMask(epcclComm_t comm, int32_t* mask, cudaStream_t stream);

/* ---- Staying up. Agree, Admit, Suspend and Resume are called by all ranks that are not masked, one thread a
 * rank, outside groups and capture and with no split call open. Those with a stream first wait for it and for
 * this rank's eager calls. Their masks are [R] in host memory, may be NULL, and are equal on all ranks. ----
 */

/* With masking, this gives the verdict on the calls since the last Agree or Admit. `*changed` is 0 if all
 * those calls were complete, on all ranks, and lacked exactly the ranks in `mask`. If it is 1, repeat those
 * calls. */
ncclResult_t epcclCommAgree(epcclComm_t comm, int32_t* mask, int* changed, cudaStream_t stream);

/* With masking, this gives the secret with which a process may join. That of any live rank will do. */
ncclResult_t epcclCommGetToken(epcclComm_t comm, epcclUniqueId* token);

/* This call is local, so the other ranks go on. It makes `rank` of the token's communicator on the current
 * GPU, with all other ranks masked, so that it can warm up and capture graphs. The [agreed] fields of
 * `config` but for `device` come from that communicator. */
ncclResult_t epcclCommJoin(epcclComm_t* comm, epcclUniqueId token, int rank, const epcclConfig_t* config);

/* With masking, this lets in the ranks that ask, waiting up to `seconds` for evicted ones whose processes
 * still answer. A rank from epcclCommJoin asks by this same call, and so does an evicted one unless `seconds`
 * is 0. It waits that long or for its time-out, if longer, and may ask again. Graphs stay valid; routings do
 * not. */
ncclResult_t epcclCommAdmit(epcclComm_t comm, double seconds, int32_t* mask, cudaStream_t stream);

/* Frees the communicator's workspace and link rings, and keeps their addresses. Plans and epcclMemAlloc
 * memory stay. Calls are refused until epcclCommResume, after which earlier graphs replay. Both may be
 * repeated. */
ncclResult_t epcclCommSuspend(epcclComm_t comm, cudaStream_t stream);
ncclResult_t epcclCommResume(epcclComm_t comm);

/* ---- What a communicator has. ---- */

/* All ranks call this together. It gives the borrowed NCCL communicator, or else one that epccl creates once
 * and owns. */
ncclResult_t epcclCommGetNccl(epcclComm_t comm, ncclComm_t* ncclComm);

/* Where rows wait on their way to and from other nodes. */
typedef enum {
  epcclLinkRingsNone = 0, /* there is one node */
  epcclLinkRingsHost = 1,
  epcclLinkRingsGpu = 2 /* GPUDirect RDMA */
} epcclLinkRings_t;

typedef struct {
  size_t size;
  int rank;
  int nranks;
  int nodes;            /* sets of ranks that can map each other's memory */
  epcclDevice_t device; /* cuda or host */
  int cudaDevice;       /* -1 on the CPU engine */
  int sms;              /* the default SM budget */
  int reusesNccl;       /* 1 if the NCCL communicator was borrowed */
  size_t workspaceBytes;
  int64_t node;      /* this rank's, from 0 in the order of the nodes' lowest ranks */
  int64_t linkRings; /* an epcclLinkRings_t */
  const char* nic;   /* its RDMA ports, with commas, or its IP interface, or ""; lives as the communicator */
} epcclCommInfo_t;
#define EPCCL_COMM_INFO_INITIALIZER \
  { sizeof(epcclCommInfo_t), 0, 0, 0, epcclDeviceAuto, 0, 0, 0, 0, 0, 0, NULL }
ncclResult_t epcclCommGetInfo(epcclComm_t comm, epcclCommInfo_t* info);

/* Totals over this rank's finished dispatches and combines, as its engine counted them. */
typedef struct {
  size_t size;
  uint64_t peerRows; /* rows read from other ranks */
  uint64_t netRows;  /* rows received over the network */
  /* What it has sent to other nodes, in calls of any kind, not counting the network's own packet headers. */
  uint64_t wireBytes;
  uint64_t wireMessages;
  /* The name of the kernel that this rank's latest collective call was given, for logs and benchmarks. Names
   * may change between releases. It is "cpu" on the CPU engine, else "" before the first call, and is never
   * freed. */
  const char* kernel;
} epcclCommStats_t;
#define EPCCL_COMM_STATS_INITIALIZER \
  { sizeof(epcclCommStats_t), 0, 0, 0, 0, NULL }
ncclResult_t epcclCommGetStats(epcclComm_t comm, epcclCommStats_t* stats);

/* Allocates memory that peers can reach, so that dispatch can write rows to it and combine can read rows from
 * it without a copy. In the expert layouts they do so only on a few SMs, where that is faster. Allocation is
 * collective (one thread a rank), outside groups and capture; sizes may differ, and 0 gives NULL. Freeing is
 * local, once this rank's calls that use the memory have finished. After a dispatch into it has failed, a
 * late peer may still write there, so it may then only be freed. */
ncclResult_t epcclMemAlloc(epcclComm_t comm, void** pointer, size_t bytes);
ncclResult_t epcclMemFree(epcclComm_t comm, void* pointer);

/* ---- Plans: one routing each. Creation is local; any number may be alive. ---- */

/* Rows are ordered by (source rank, source token, slot), within each expert where there are experts. */
typedef enum {
  epcclRankMajor = 0,   /* [capacity, H]: a row for each (token, rank) */
  epcclExpertMajor = 1, /* [capacity, H]: a row for each slot; experts start at aligned rows; gaps zeroed */
  epcclMasked = 2       /* [L, capacity, H]: a row for each slot */
} epcclLayout_t;

typedef struct {
  size_t size;
  int experts;          /* [agreed] E */
  int topk;             /* [agreed] K */
  epcclLayout_t layout; /* [agreed] */
  /* [agreed] L, which is E / R rounded up by default. A larger one leaves room for a placement table. */
  int localExperts;
  int alignment;         /* In expert-major layout, each expert starts at a multiple of this many rows. */
  int64_t maxTokens;     /* The most tokens that this rank sends in a call. */
  int64_t maxRecvTokens; /* The most tokens that it receives, which is R x maxTokens by default. */
  /* [agreed] By default a token goes once to each other node, where a relay rank passes it on and sums the
   * results. If this is not 0 it goes once to each rank, which suits decode and split calls. Masking implies
   * that. */
  int64_t direct;
} epcclShape_t;
#define EPCCL_SHAPE_INITIALIZER \
  { sizeof(epcclShape_t), 0, 0, epcclRankMajor, 0, 0, 0, 0, 0 }

/* Gives the size of the plan's own memory, and the output capacity that no routing of maxRecvTokens pairs
 * exceeds while the ids within each token are distinct. Either pointer may be NULL. */
ncclResult_t epcclPlanGetSizes(epcclComm_t comm, const epcclShape_t* shape, size_t* planBytes,
                               int64_t* worstCapacity);

ncclResult_t epcclPlanCreate(epcclPlan_t* plan, epcclComm_t comm, const epcclShape_t* shape);

/* Creates a plan in the caller's memory (16-byte aligned, any content). This makes no CUDA call that waits,
 * allocates or touches the memory, so it is legal under capture and while other calls are in flight. */
ncclResult_t epcclPlanCreateIn(epcclPlan_t* plan, epcclComm_t comm, const epcclShape_t* shape, void* memory,
                               size_t bytes);

/* Memory from epcclPlanCreate is freed, so its calls must have finished. */
ncclResult_t epcclPlanDestroy(epcclPlan_t plan);

/* In the expert layouts, this says where the plan's own memory holds [maxRecvTokens, K] output rows, one for
 * each slot of each (token, rank) pair that its latest dispatch received; -1 for dropped and other ranks'
 * slots. */
ncclResult_t epcclPlanGetSlotRows(epcclPlan_t plan, const int32_t** rows);

/* ---- Collective calls. They are legal inside ncclGroupStart/End and under stream capture. ---- */

/* All flags but EPCCL_DROP_OVERFLOW, EPCCL_HOST_COUNTS and EPCCL_SWIZZLE_SCALES are [agreed]. */
#define EPCCL_REUSE_ROUTING 0x01u /* dispatch: keep the plan's routing; ids and placement are ignored */
#define EPCCL_WEIGHTED 0x02u      /* dispatch: carry weights, which the plan keeps; combine: apply them */
#define EPCCL_SCALE_ROWS 0x04u   /* weighted dispatch: multiply rows by their weights (backward of combine) */
#define EPCCL_WEIGHT_GRADS 0x08u /* combine: carry one float a slot back to its token */
#define EPCCL_SPLIT 0x10u        /* send only, waiting for no peer; epcclComplete does the rest */
#define EPCCL_DROP_OVERFLOW 0x20u   /* dispatch: rows beyond the capacity are dropped without an error */
#define EPCCL_HOST_COUNTS 0x40u     /* route, dispatch: answer epcclPlanWaitCounts; not under capture */
#define EPCCL_TOKEN_WEIGHTS 0x80u   /* combine: apply tokenWeights; the plan loses its own weights */
#define EPCCL_SWIZZLE_SCALES 0x100u /* dispatch: lay one-byte scales out as Blackwell's GEMMs read them */

/* A group of channels shares a scale, which follows from the group's largest magnitude, a. Arithmetic is in
 * float32. Conversions round to nearest even and saturate. A power of two is rounded up, to at least 2^-127.
 *
 * In the three FP8 formats a ignores NaN and is at most FLT_MAX, and a NaN becomes 0x7f. With a power-of-two
 * scale s = a / 448, a value x becomes e4m3(x / s). Otherwise it becomes e4m3(x * (448 / a)). */
typedef enum {
  epcclQuantizeNone = 0,
  epcclQuantizeFp8Per128 = 1,   /* Groups have 128 channels, and a is at least 1e-4. */
  epcclQuantizeFp8PerToken = 2, /* The whole row is one group, and a is at least 1e-4. */
  epcclQuantizeMxfp8 = 3,       /* Groups have 32 channels, and a scale is always a power of two. */
  /* Groups have 16 channels, and the even channel takes the low half of a byte. With the global scale g, a
   * group's scale is s = e4m3(a * (g / 6)), and x becomes e2m1(x * min(g / s, FLT_MAX)). A power-of-two scale
   * is s = min(a, FLT_MAX) / 6, without g. A group that holds a NaN has a NaN as its scale (0x7f, or the
   * exponent 0xff). Such a group, and one whose scale is 0, holds only zeros. */
  epcclQuantizeNvfp4 = 4
} epcclQuantize_t;
/* With the first two of these, a scale of MXFP8 or NVFP4 takes one byte and not four. That byte is a biased
 * exponent (UE8M0) for a power of two, and otherwise an e4m3. */
typedef enum {
  epcclScaleFloat32 = 0,
  epcclScalePowerOfTwo = 1, /* float32 */
  epcclScalePackedUe8m0 = 2 /* int32 of four biased exponents, lowest byte first; unused bytes are 0 */
} epcclScaleFormat_t;

typedef struct {
  size_t size;
  unsigned flags;
  int sms; /* The most SMs to use; 0 takes the communicator's budget. */

  int64_t tokens;              /* T */
  const int32_t* deviceTokens; /* optional count in memory, at most T, read when the routing runs */
  const void* ids;             /* [T, K]; -1 is unrouted, and duplicates count twice */
  ncclDataType_t idType;       /* ncclInt32 or ncclInt64; also the type of the output's ids */
  /* [agreed] content; optional [E]: expert e is local expert p % L of rank p / L, p = placement[e].
   * NULL places experts in order, the first E % R ranks taking one more. */
  const int32_t* placement;
  const float* weights; /* [T, K], with EPCCL_WEIGHTED */

  const void* rows;    /* [T, H], copied bit for bit unless quantised or scaled */
  ncclDataType_t type; /* [agreed] */
  int64_t hidden;      /* [agreed] H; may be 0 */

  const void* scales;       /* [T, scaleCount], copied bit for bit */
  ncclDataType_t scaleType; /* [agreed] any type of 1, 2 or 4 bytes */
  int64_t scaleCount;       /* [agreed] 0 if there are no scales */
  int64_t scaleStrides[2];  /* in elements, between tokens and between scales; both 0 if dense */

  epcclQuantize_t quantize;       /* [agreed] from BF16 or FP16 rows without scales */
  epcclScaleFormat_t scaleFormat; /* [agreed] when quantising */
  /* NVFP4's g, as one positive, finite float in memory, which applies to this rank's tokens. NULL means 1.
   * Other formats refuse it. */
  const float* globalScale;
} epcclDispatchIn_t;
#define EPCCL_DISPATCH_IN_INITIALIZER                                                                   \
  {                                                                                                     \
    sizeof(epcclDispatchIn_t), 0, 0, 0, NULL, NULL, ncclInt64, NULL, NULL, NULL, ncclBfloat16, 0, NULL, \
        ncclFloat32, 0, {0, 0}, epcclQuantizeNone, epcclScaleFloat32, NULL                              \
  }

/* Everything but rows and their scales is optional. A "slot array" is [capacity, K] in rank-major
 * layout, where slots of other ranks hold id -1 and zeros, and has one element a row otherwise.
 * Alignment gaps hold ids and sources of -1 and zeros elsewhere. Unused rows are not written, except
 * that their ids are -1 in rank-major and expert-major layout. */
typedef struct {
  size_t size;
  void* rows;
  int64_t capacity; /* rows, or rows an expert when masked. Rows beyond it are dropped and reported. */
  void* scales;
  /* If this is 0, scales are [rows, scaleCount]. Otherwise they are column-major: [scaleCount, scalePitch],
   * or [L, scaleCount, scalePitch] when masked, with scalePitch at least the capacity.
   *
   * With EPCCL_SWIZZLE_SCALES it must be 0. Scales then lie in blocks of 128 rows by 4 scales, aligned to 4
   * bytes, and when masked each expert has blocks of its own. With n = ceil(scaleCount / 4), scale j of row r
   * is byte (r / 128 * n + j / 4) * 512 + r % 32 * 16 + r % 128 / 32 * 4 + j % 4. A row's scales are padded
   * with zeros to 4 * n. Exponents that are packed by fours in 32-bit integers count as one-byte scales. */
  int64_t scalePitch;

  void* ids;             /* slot array of local expert ids */
  float* weights;        /* slot array, with EPCCL_WEIGHTED */
  int32_t* sourceRanks;  /* one a row */
  int32_t* sourceTokens; /* one a row */

  /* Counts. In expert layouts they cover only rows that fit, so a GEMM may trust them. */
  int32_t* expertCounts;  /* [L] slots received by each expert */
  int32_t* expertOffsets; /* [L + 1] each expert's first row, then the end; rank-major: sums of counts */
  int32_t* rankOffsets;   /* [R + 1] (token, rank) pairs received from lower ranks, whether or not they fit */
  int64_t* demand;        /* [1] the capacity that would hold everything */

  /* Backward of a weighted combine, with EPCCL_SCALE_ROWS: each slot's dot product of the unscaled row
   * with its row of `expertRows`, which is laid out as `rows`. */
  const void* expertRows;
  float* weightGrads; /* slot array */

  int64_t* expertLoad;      /* [L] added to: slots routed to each expert */
  int64_t* waitNanoseconds; /* [R] added to: how long this rank waited for each peer to join the call */
  int32_t* incomplete;      /* [1] 1 if a failure or a rank lost halfway has spoilt the output, else 0 */
} epcclDispatchOut_t;
#define EPCCL_DISPATCH_OUT_INITIALIZER                                                                  \
  {                                                                                                     \
    sizeof(epcclDispatchOut_t), NULL, 0, NULL, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, \
        NULL, NULL, NULL, NULL                                                                          \
  }

/* Routes and exchanges counts, for callers who size outputs exactly and then dispatch with
 * EPCCL_REUSE_ROUTING. Reads `in` up to `placement`; writes the counts, as if everything fitted (masked
 * offsets follow `capacity`), `waitNanoseconds` and `incomplete`. `out` may be NULL. */
ncclResult_t epcclRoute(epcclPlan_t plan, const epcclDispatchIn_t* in, const epcclDispatchOut_t* out,
                        cudaStream_t stream);

/* Sends each token to its experts' ranks. An id out of range counts as -1 and is reported. */
ncclResult_t epcclDispatch(epcclPlan_t plan, const epcclDispatchIn_t* in, const epcclDispatchOut_t* out,
                           cudaStream_t stream);

/* Waits on the host for the counts of this plan's latest call with EPCCL_HOST_COUNTS; no other call can
 * satisfy it. Gives the true demand, the (token, rank) pairs and the slots of each expert ([L]), in host
 * memory; any may be NULL. A communicator keeps the answers to its latest 64 such calls. */
ncclResult_t epcclPlanWaitCounts(epcclPlan_t plan, int64_t* demand, int64_t* recvTokens,
                                 int32_t* expertCounts);

typedef struct {
  size_t size;
  unsigned flags;
  int sms;                  /* The most SMs to use; 0 takes the communicator's budget. */
  const void* rows;         /* laid out as the output of the plan's latest dispatch */
  ncclDataType_t type;      /* [agreed] ncclBfloat16, ncclFloat16 or ncclFloat32 */
  int64_t hidden;           /* [agreed] need not be that of the dispatch */
  const float* weightGrads; /* slot array, with EPCCL_WEIGHT_GRADS */
  /* [T, K], with EPCCL_TOKEN_WEIGHTS. For callers who have no weights at dispatch. Unless the batch is small,
   * it costs a trip to the experts, before which a split call can send no rows. */
  const float* tokenWeights;
  /* [agreed] With epcclQuantizeFp8Per128, each rank's rounded sum of BF16 or FP16 rows travels in that
   * format, with float32 scales. The token's rank adds each code times its scale, as a fused multiply-add.
   * A group that holds an infinity has an infinite scale, so none of it comes back finite. */
  epcclQuantize_t quantize;

  /* Optional counters in memory, for rows that are still being written. A row is read only once its counter
   * has reached `counterTarget` (at least 1), and the writer raises the counter with release order. If
   * `counterRows` is 0, each expert has one: [L]. Otherwise each block of that many rows has one:
   * [ceil(capacity / counterRows)], or [L, ceil(capacity / counterRows)] when masked. The rank-major layout
   * needs blocks.
   *
   * With counters, `sms` bounds only the call's first kernel, which sends. A second kernel, such as that of
   * epcclComplete, may take the communicator's budget. */
  int32_t counterTarget;
  const int32_t* counters;
  int64_t counterRows;
} epcclCombineIn_t;
#define EPCCL_COMBINE_IN_INITIALIZER \
  { sizeof(epcclCombineIn_t), 0, 0, NULL, ncclBfloat16, 0, NULL, NULL, epcclQuantizeNone, 0, NULL, 0 }

typedef struct {
  size_t size;
  void* rows;               /* [tokens, H]; rows beyond the routed count are not written */
  int64_t tokens;           /* at least the routed count */
  const void* biases[2];    /* optional, each as `rows` */
  float* weightGrads;       /* optional [tokens, K], with EPCCL_WEIGHT_GRADS; 0 if unrouted or dropped */
  int64_t* waitNanoseconds; /* as in dispatch */
  int32_t* incomplete;      /* as in dispatch */
} epcclCombineOut_t;
#define EPCCL_COMBINE_OUT_INITIALIZER \
  { sizeof(epcclCombineOut_t), NULL, 0, {NULL, NULL}, NULL, NULL, NULL }

/* Sums each token's rows. Each rank adds its own in slot order in float32 (a fused multiply-add when
 * weighted) and rounds once; the token's rank adds the biases, then those sums in the order of each
 * rank's last slot, and rounds. A rank-major row counts once, or, weighted, times the sum of its slots'
 * weights. Dropped rows count as zero. The result never depends on timing, SM budget or the batch. */
ncclResult_t epcclCombine(epcclPlan_t plan, const epcclCombineIn_t* in, const epcclCombineOut_t* out,
                          cudaStream_t stream);

/* Runs the second half of this plan's EPCCL_SPLIT call, whose inputs and outputs must stay valid until then.
 * A split call may be followed by at most EPCCL_SPLIT_DEPTH - 1 other calls, on other plans, before it
 * is completed; more are refused. */
ncclResult_t epcclComplete(epcclPlan_t plan, cudaStream_t stream);

/* Sends sendCounts[r] elements to each rank r. Both buffers are packed in rank order; capacities are in
 * elements; both count arrays are [R] in memory, and `recvCounts` may be NULL. What exceeds
 * `recvCapacity` is dropped and reported, and `recvCounts` holds the true demand. Counts that are
 * negative or exceed `sendCapacity` are reported, and then nothing is sent. `type` is [agreed]. */
ncclResult_t epcclAllToAllv(const void* sendBuffer, int64_t sendCapacity, const int64_t* sendCounts,
                            void* recvBuffer, int64_t recvCapacity, int64_t* recvCounts, ncclDataType_t type,
                            epcclComm_t comm, cudaStream_t stream);

/* This call is local and in stream order. It counts `ids` ([tokens, topk], ncclInt32 or ncclInt64) as a
 * dispatch without a placement table would route them, for load balancers and DeepEP's layout call. Writes
 * each expert's slots ([E]), each rank's tokens ([R]), and 1 or 0 for whether a token goes to a rank
 * ([tokens, R]). An id out of range counts nowhere. */
ncclResult_t epcclCountIds(const void* ids, ncclDataType_t idType, int64_t tokens, int topk, int experts,
                           int32_t* expertSlots, int32_t* rankTokens, uint8_t* tokenInRank, epcclComm_t comm,
                           cudaStream_t stream);

/* ---- Balancing. A rank has L places for the experts that it owns, then S spare ones for replicas. Place i
 * of rank r is numbered r * (L + S) + i, and a plan with `experts` = R * (L + S) takes places as its ids.
 * These calls can be captured, and all but epcclReroute are collective. A bad entry of a table is reported
 * and counts as -1, as does the higher of two experts in one place. An ownerless expert is unrouted. ---- */

typedef struct {
  size_t size;
  int experts;      /* [agreed] E */
  int localExperts; /* [agreed] L, which is E / R rounded up by default */
  int spares;       /* [agreed] S; R * (L + S) is at most EPCCL_MAX_EXPERTS */
  int sms;          /* The most SMs to use; 0 takes the communicator's budget. */
  /* [agreed] content; optional [E]: the owners, as in a dispatch with L places a rank. */
  const int32_t* placement;
  int32_t* table;  /* [agreed] content; [R, S]: the expert in each spare place, or -1 */
  int32_t* quotas; /* optional [R, L + S]: each place's part of its expert's rows */
} epcclReplicas_t;
#define EPCCL_REPLICAS_INITIALIZER \
  { sizeof(epcclReplicas_t), 0, 0, 0, 0, NULL, NULL, NULL }

typedef struct {
  size_t size;
  int64_t tokens;              /* T */
  const int32_t* deviceTokens; /* as in dispatch */
  const void* ids;             /* [T, K] experts; -1 is unrouted */
  ncclDataType_t idType;       /* ncclInt32 or ncclInt64, for `ids` and `places` */
  int topk;                    /* K */
  void* places;                /* [T, K], written: where each slot goes, or -1 */
  int64_t* load;               /* optional [E], added to: this rank's slots for each expert */
} epcclSlots_t;
#define EPCCL_SLOTS_INITIALIZER \
  { sizeof(epcclSlots_t), 0, NULL, NULL, ncclInt64, 0, NULL, NULL }

/* Chooses replicas, within each node, for all ranks' slots of this step, and writes the table, the quotas and
 * the places. An expert's slots, ordered by (rank, token, slot), fill its owner's quota and then its
 * replicas' in the table's order. Only with masking is the table read first: replicas of a lost rank's
 * experts stay. */
ncclResult_t epcclBalance(const epcclReplicas_t* replicas, const epcclSlots_t* slots, epcclComm_t comm,
                          cudaStream_t stream);

/* Updates the table, across nodes too, for the sum of all ranks' `load` ([E] in memory), and writes the
 * quotas. It changes few entries, and none if the table still serves. */
ncclResult_t epcclRebalance(const epcclReplicas_t* replicas, const int64_t* load, epcclComm_t comm,
                            cudaStream_t stream);

/* This call is local. It writes the places for a given table. An expert's slots are split in proportion to
 * the quotas, or evenly if it has none. As far as that allows they stay in this rank's node. They avoid
 * masked ranks. */
ncclResult_t epcclReroute(const epcclReplicas_t* replicas, const epcclSlots_t* slots, epcclComm_t comm,
                          cudaStream_t stream);

typedef struct {
  void* owned;         /* [L, count] */
  void* spare;         /* [S, count]; in epcclMemAlloc memory, the GPUs of a node reach it without staging */
  int64_t count;       /* [agreed] elements an expert */
  ncclDataType_t type; /* [agreed] */
} epcclExpertTensor_t;

/* Copies each tensor from the owners to the table's replicas. `held` ([agreed] content) is NULL, or a
 * table of what the spare places hold already, which is not copied again. */
ncclResult_t epcclCopyToReplicas(const epcclReplicas_t* replicas, const int32_t* held,
                                 const epcclExpertTensor_t* tensors, int tensorCount, epcclComm_t comm,
                                 cudaStream_t stream);

/* Adds each replica to its owner, in the table's order, rounding after each. It takes combine's types. */
ncclResult_t epcclAddFromReplicas(const epcclReplicas_t* replicas, const epcclExpertTensor_t* tensors,
                                  int tensorCount, epcclComm_t comm, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif /* EPCCL_H_ */
