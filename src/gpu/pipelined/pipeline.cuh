// The queue in shared memory through which every tile passes, in every kernel.
//
//   loaders (senders and readers)   wait for peers, then queue jobs and start their loads
//   movers                          take jobs in order: copy, quantise, sum or deliver them
//   the signaller                   fences for what the movers staged, and posts the ready signals
//
// A job is queued only once it needs nothing from any peer, so the queue always drains, and nobody who
// moves data ever stalls on a link's round trip or on a fence.
#pragma once

#include "gpu/device/vectors.cuh"
#include "gpu/step/header_exchange.cuh"

namespace epccl::gpu {

inline constexpr uint32_t kMaxStages = 32;
inline constexpr uint32_t kNotices = 16;
inline constexpr int kTileRounds = kMaxTileBytes / kVectorBytes / kMoverThreads;  // vectors a mover thread

enum JobFlag : uint8_t {
  kJobReads = 1,     // from a ring or a peer's rows, rather than for our ring
  kJobCredits = 2,   // its ring slot is free once it has landed
  kJobNotifies = 4,  // the signaller announces its result
  kJobLast = 8,      // of a sum
  kJobDirect = 16,   // at an odd address, so it is not loaded: the movers read it where it is
  kJobStop = 32,
  kJobPinned = 64,  // `mover` was chosen by the loader
  kJobShared = 128  // other ranks read the same bytes
};

struct alignas(16) Job {
  uint8_t flags;
  uint8_t mover : 4;   // the warp that does what only one should
  uint8_t notice : 4;  // with kJobNotifies
  uint16_t bytes;      // of data
  SignalAddress credit;
  uint32_t item;
  union {
    float weight;    // of a term
    int32_t source;  // of a dispatch record
  };
  const std::byte* from;
  std::byte* to;
#if EPCCL_LINK_DELAY_NS
  uint64_t due;
#endif
};

// A ready signal that waits for its data.
struct Post {
  static constexpr uint32_t kStop = SignalAddress::kNobody - 1;

  __device__ static Post none() { return {{SignalAddress::kNobody}, 0}; }

  SignalAddress to;
  uint32_t value;
};

struct PipelineState {
  Job jobs[kMaxStages];
  PhaseBarrier full[kMaxStages];
  PhaseBarrier empty[kMaxStages];
  PhaseBarrier noticeDue[kNotices];
  uint32_t laps[kMaxStages];  // jobs that each stage has been given
  uint32_t jobsReserved;
  uint32_t noticesReserved;
  uint32_t noticesPosted;
  uint32_t loadersDone;
};

struct PipelineParams {
  SharedArray<PipelineState> state;
  SharedArray<Post> posts;  // [kNotices, postsPerNotice]
  SharedArray<std::byte> stages;
  Divisor postsPerNotice;
  uint32_t stageBytes;
  Divisor stageCount;
  int32_t senders;  // loader warps; the rest are readers
};

// A mover thread's share of a tile.
struct Vectors {
  uint4 of[kTileRounds];
};

class Pipeline {
 public:
  __device__ Pipeline(const Block& block, const PipelineParams& params) : block_(block), params_(params) {}

  // All threads, before a __syncthreads(). Lanes would initialise barriers one after another, so warps do it.
  __device__ __forceinline__ void init() const {
    static_assert(kMaxStages == 2 * kBlockWarps && kNotices == kBlockWarps);
    if (laneId() != 0) return;
    PipelineState& shared = state();
    for (const int stage : {warpId(), warpId() + kBlockWarps}) {
      shared.full[stage].init(1);
      shared.empty[stage].init(kMoverWarps);
      shared.laps[stage] = 0;
    }
    shared.noticeDue[warpId()].init(kMoverWarps);
    if (warpId() == 0)
      shared.jobsReserved = shared.noticesReserved = shared.noticesPosted = shared.loadersDone = 0;
    fenceSharedForBulk();  // bulk copies complete on these barriers
  }

  // A whole loader warp calls these three. Having reserved something, it waits for no peer until it has
  // pushed the jobs, since the movers and the signaller go in order.

  // For a job with kJobNotifies. The caller fills all its posts.
  __device__ __forceinline__ uint8_t reserveNotice() const {
    const uint32_t count = take(state().noticesReserved, 1);
    while (ballot(count - peekShared(state().noticesPosted) >= kNotices) != 0) relax();
    return count % kNotices;
  }
  __device__ Post* postsOf(uint32_t notice) const {
    return &params_.posts[notice * params_.postsPerNotice.value()];
  }
  // Both at once, with `postFor(index)` giving each post.
  template <class PostFor>
  __device__ __forceinline__ uint8_t reserveNotice(PostFor postFor) const {
    const uint8_t notice = reserveNotice();
#pragma unroll 1
    for (uint32_t index = laneId(); index < params_.postsPerNotice.value(); index += kLanes)
      postsOf(notice)[index] = postFor(index);
    return notice;
  }

  // Consecutive places in the queue.
  __device__ __forceinline__ uint32_t reserve(uint32_t jobs) const {
    return take(state().jobsReserved, jobs);
  }

  // Queues the jobs of these lanes in lane order, from place `first` on, each as soon as its stage is free.
  __device__ __forceinline__ void push(uint32_t first, uint32_t lanes, Job job) const {
    PipelineState& shared = state();
    uint32_t loaded = (job.flags & kJobCredits) != 0 ? roundUp<uint32_t>(job.bytes, kVectorBytes) : job.bytes;
    if (block_.takesOddAddresses() && !isVectorAligned(job.from, loaded)) {
      job.flags |= kJobDirect;
      loaded = 0;
    }
    const uint32_t place = first + __popc(lanes & lanesBelow());
    const uint32_t lap = place / params_.stageCount;
    const uint32_t stage = place % params_.stageCount;
    if ((job.flags & kJobPinned) == 0) job.mover = place % kMoverWarps;
    __syncwarp();  // each pushing lane's arrival then covers what all lanes wrote
#pragma unroll 1
    do {
      // A barrier's parity tells only neighbouring laps apart, so the lap before must have begun.
      const auto mayGo = [&] {
        return (lanes >> laneId() & 1) != 0 && peekShared(shared.laps[stage]) == lap &&
               shared.empty[stage].hasEnded(~lap % 2);
      };
      uint32_t going = 0;
      while ((going = ballot(mayGo())) == 0) relax();
      if (!block_.bulkCopy()) loadByVectors(going, &shared.full[stage], stageOf(stage), job.from, loaded);
      if ((going >> laneId() & 1) != 0) {
        start(stage, job, loaded);
        pokeShared(shared.laps[stage], lap + 1);
      }
      lanes &= ~going;
    } while (lanes != 0);
  }

  __device__ __forceinline__ void push(uint32_t lanes, const Job& job) const {
    push(reserve(__popc(lanes)), lanes, job);
  }

  // All threads, after the __syncthreads() that follows init(). Senders run `send(warp, warps)` and
  // readers `read(readers)`; movers run `move()`, which calls serve().
  template <class Send, class Read, class Move>
  __device__ __forceinline__ void run(Send send, Read read, Move move) const {
    const int loader = warpId() - kFirstLoaderWarp;
    if (warpId() < kMoverWarps) return move();
    if (warpId() == kSignalWarp) return signal();
    if (loader < params_.senders) {
      send(loader, params_.senders);
    } else if (block_.call().half != Half::kFirst) {
      read(Readers{loader - params_.senders, kLoaderWarps - params_.senders});
    }
    __syncwarp();
    if (take(state().loadersDone, 1) == kLoaderWarps - 1) stop();
  }

  // Each mover warp calls `handle(job, stage)` for every job.
  template <class Handle>
  __device__ __forceinline__ void serve(Handle handle) const {
    PipelineState& shared = state();

    for (uint32_t stage = 0, parity = 0;;) {
      shared.full[stage].wait(parity);
      const Job job = shared.jobs[stage];
#if EPCCL_LINK_DELAY_NS
      while (nanoseconds() < job.due) relax();
      __syncwarp();
#endif
      // No fence: the copy has landed, so nothing that the peer writes next can change it.
      if ((job.flags & kJobCredits) != 0 && threadIdx.x == job.mover * kLanes)
        block_.post(job.credit, job.item);
      if ((job.flags & kJobStop) == 0) handle(job, stageOf(stage));
      __syncwarp();
      if (laneId() == 0) {
        shared.empty[stage].arrive();
        if ((job.flags & kJobNotifies) != 0) shared.noticeDue[job.notice].arrive();
      }
      if ((job.flags & kJobStop) != 0) return;
      if (++stage == params_.stageCount.value()) {
        stage = 0;
        parity ^= 1;
      }
    }
  }

  // Where a mover thread's vectors lie in a tile.
  __device__ __forceinline__ static uint32_t offsetOf(int round) {
    return (round * kMoverThreads + threadIdx.x) * kVectorBytes;
  }

  // Zeros beyond the job's bytes.
  __device__ __forceinline__ uint4 vectorAt(const Job& job, const std::byte* stage, uint32_t offset) const {
    if (offset >= job.bytes) return uint4{};
    if (!block_.takesOddAddresses() || (job.flags & kJobDirect) == 0) [[likely]] {
      return *reinterpret_cast<const uint4*>(stage + offset);
    }
    return loadOdd(job.from + offset, job.bytes - offset);
  }

  // Anything beyond the job's bytes, which is never stored.
  __device__ __forceinline__ Vectors load(const Job& job, const std::byte* stage) const {
    Vectors vectors;
    if (block_.takesOddAddresses() && (job.flags & kJobDirect) != 0) [[unlikely]] {
#pragma unroll
      for (int round = 0; round < kTileRounds; ++round)
        vectors.of[round] = vectorAt(job, stage, offsetOf(round));
    } else {
#pragma unroll
      for (int round = 0; round < kTileRounds; ++round)
        vectors.of[round] = loadSharedIf(offsetOf(round) < job.bytes, stage + offsetOf(round));
    }
    return vectors;
  }

  // Ring slots are padded, so the last vector for one is always stored whole.
  __device__ __forceinline__ void store(const Job& job, const Vectors& vectors) const {
    const bool toRing = (job.flags & kJobReads) == 0;
    if (!block_.takesOddAddresses() || toRing || isVectorAligned(job.to, job.bytes)) [[likely]] {
      const uint64_t policy = toRing ? ringPolicy() : rowPolicy();
#pragma unroll
      for (int round = 0; round < kTileRounds; ++round) {
        if (offsetOf(round) < job.bytes) storeVector(job.to + offsetOf(round), vectors.of[round], policy);
      }
    } else {
#pragma unroll
      for (int round = 0; round < kTileRounds; ++round) {
        const uint32_t offset = offsetOf(round);
        if (offset < job.bytes) storeOdd(job.to + offset, job.bytes - offset, vectors.of[round]);
      }
    }
  }

  __device__ __forceinline__ void copy(const Job& job, const std::byte* stage) const {
    store(job, load(job, stage));
  }

 private:
  __device__ PipelineState& state() const { return params_.state[0]; }
  __device__ std::byte* stageOf(uint32_t stage) const { return &params_.stages[stage * params_.stageBytes]; }

  __device__ static uint32_t peekShared(const uint32_t& word) {
    return *static_cast<const volatile uint32_t*>(&word);
  }
  __device__ static void pokeShared(uint32_t& word, uint32_t value) {
    *static_cast<volatile uint32_t*>(&word) = value;
  }
  __device__ static uint32_t take(uint32_t& counter, uint32_t amount) {
    return fromLane(laneId() == 0 ? atomicAdd(&counter, amount) : 0, 0);
  }

  // The plain vector path: the whole warp loads each tile.
  __device__ __noinline__ static void loadByVectors(uint32_t lanes, PhaseBarrier* full, std::byte* to,
                                                    const std::byte* from, uint32_t bytes) {
    forEachLane(lanes, [&](int lane) {
      std::byte* theirStage = fromLane(to, lane);
      const std::byte* theirTile = fromLane(from, lane);
      const uint32_t theirBytes = fromLane(bytes, lane);
      for (uint32_t offset = laneId() * kVectorBytes; offset < theirBytes; offset += kLanes * kVectorBytes) {
        vectorLoad(theirStage + offset, theirTile + offset);
      }
      fromLane(full, lane)->awaitVectorLoads();
    });
    __syncwarp();
  }

  __device__ __forceinline__ void start(uint32_t stage, Job job, uint32_t loaded) const {
    PhaseBarrier& full = state().full[stage];
#if EPCCL_LINK_DELAY_NS
    // When a load lands cannot be seen from here, so it is allowed as long again as the link adds.
    job.due = (job.flags & kJobReads) != 0 ? nanoseconds() + 2 * kLinkDelayNs : 0;
#endif
    if (block_.bulkCopy() && loaded != 0) {
      // Ordinary stores wrote the tile, and an ordinary load acquired the peer's signal.
      fenceGlobalForBulk();
      full.bulkLoad(stageOf(stage), job.from, loaded,
                    (job.flags & kJobShared) != 0 ? ringPolicy() : rowPolicy());
    }
    state().jobs[stage] = job;
    full.arrive();
  }

  __device__ void stop() const {
    Job job{};
    job.flags = kJobStop | kJobNotifies;
    job.notice = reserveNotice();
    if (laneId() == 0) postsOf(job.notice)[0].to.bits = Post::kStop;
    push(1, job);
  }

  __device__ void signal() const {
    if (blockIdx.x == 0) block_.scrubSignals();
    PipelineState& shared = state();
    for (uint32_t next = 0;;) {
      shared.noticeDue[next % kNotices].wait(next / kNotices % 2);
      if (postsOf(next % kNotices)[0].to.bits == Post::kStop) return;
      // Whatever else is due by now shares the fence. The stop waits for a round of its own.
      const uint32_t mine = next + laneId();
      const bool due = laneId() < static_cast<int>(kNotices) &&
                       shared.noticeDue[mine % kNotices].hasEnded(mine / kNotices % 2) &&
                       postsOf(mine % kNotices)[0].to.bits != Post::kStop;
      const uint32_t count = firstLane(ballot(!due));
      __syncwarp();
      fenceSystem();  // orders the movers' stores to our ring, seen through the barriers, before the posts
#pragma unroll 1
      for (uint32_t index = laneId(); index < count * params_.postsPerNotice.value(); index += kLanes) {
        const Post post =
            postsOf((next + index / params_.postsPerNotice) % kNotices)[index % params_.postsPerNotice];
        if (post.to.exists()) block_.post(post.to, post.value);
      }
      __syncwarp();
      next += count;
      if (laneId() == 0) pokeShared(shared.noticesPosted, next);
    }
  }

  const Block& block_;
  const PipelineParams& params_;
};

}  // namespace epccl::gpu
