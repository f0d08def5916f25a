// The queue in shared memory through which every tile of a pipelined kernel passes.
//
//   producer warps    senders and readers: wait for peers, then queue jobs and start their loads
//   consumer warps    take jobs in order: copy, quantise, sum or deliver them
//   the signal warp   fences for what the consumers staged, and posts the ready signals
//
// A job is queued only once it needs nothing from any peer, so the queue always drains, and nobody who
// moves data ever stalls on a link's round trip or on a fence.
//
// A job takes its consumers about as long however short its tile. So where half or a quarter of them can hold
// a tile, they split into two or four queues, which the producers fill in turn. They also split where
// filling a cell takes so long that the jobs which read would lose their time behind it: each kind then has a
// queue of its own. A job that reads is one warp's, so the warps of that queue each have their own stages,
// and never look at the others'.
#pragma once

#include <algorithm>
#include <bit>

#include "gpu/channel/channel.cuh"
#include "gpu/channel/cursors.cuh"
#include "gpu/device/tma.cuh"
#include "gpu/device/vectors.cuh"
#include "gpu/step/scrubbing.cuh"

namespace epccl::gpu {

// A block's warps, in order.
inline constexpr int kConsumerWarps = 8;
inline constexpr int kSignalWarp = kConsumerWarps;
inline constexpr int kFirstProducerWarp = kSignalWarp + 1;
inline constexpr int kProducerWarps = kBlockWarps - kFirstProducerWarp;  // senders, then readers
inline constexpr int kRelayWarps = 2;  // the first readers, where rows pass through a relay
inline constexpr int kConsumerThreads = kConsumerWarps * kLanes;
static_assert(kMaxTileBytes == kConsumerThreads * sizeof(Vectors), "the consumers hold a whole tile");

inline constexpr uint32_t kMaxQueues = 4;
inline constexpr uint32_t kMaxStages = 32;  // of all queues
inline constexpr uint32_t kCommits = 16;    // staged tiles that may await the signal warp

enum JobFlag : uint8_t {
  kJobReads = 1,    // from a ring or a peer's rows, rather than for our ring
  kJobCredits = 2,  // its cell is free once it has landed
  kJobCommits = 4,  // the signal warp announces its result
  kJobLast = 8,     // of a sum
  kJobDirect = 16,  // at an odd address, so it is not loaded: the consumers read it where it is
  kJobStop = 32,
  kJobPinned = 64,  // `consumer` was chosen by the producer; only with a single queue
  kJobShared = 128  // other ranks read the same bytes
};

struct alignas(16) Job {
  uint8_t flags;
  uint8_t consumer : 4;  // the warp that does what only one should
  uint8_t commit : 4;    // with kJobCommits
  uint16_t bytes;        // of data
  SignalAddress credit;
  uint32_t item;
  union {
    float weight;    // of a term
    int32_t source;  // of a dispatch record
  };
  const std::byte* from;
  std::byte* to;
};

struct PipelineState {
  Job jobs[kMaxStages];
  Mbarrier full[kMaxStages];
  Mbarrier empty[kMaxStages];
  Mbarrier commitDue[kCommits];
  uint32_t laps[kMaxStages];  // jobs that each stage has been given
  Wire::Load loads[kMaxStages];
  uint32_t jobsReserved[kMaxQueues];
  uint32_t commitsReserved;
  uint32_t commitsPosted;
  uint32_t producersDone;
};

class Pipeline {
 public:
  struct Params {
    SharedArray<PipelineState> state;
    SharedArray<uint32_t> cursors;       // for each producer warp
    SharedArray<PendingSignal> signals;  // [kCommits, signalsPerCommit]
    SharedArray<std::byte> stages;
    Divisor signalsPerCommit;
    uint32_t stageBytes;
    uint32_t readingStageBytes;  // of the second queue, if it has the jobs that read; else 0
    uint32_t queues;
    uint32_t queueWarps;  // consumers of each
    Divisor queueStages;
    Divisor readingStages;  // in its place for that second queue; a multiple of queueWarps
    int32_t senders;        // producer warps; the rest are readers

    // First, since this part is in use from the kernel's start. Relays take the place of some `senderWarps`.
    void place(const DeviceComm& comm, int senderWarps, SharedArena& arena) {
      senders = senderWarps - (comm.groupRanks > 1 ? kRelayWarps : 0);
      arena.place(state, 1);
      arena.place(cursors, size_t{kProducerWarps} * PeerCursors::perWarp(comm.map.ranks));
    }

    // Last, since the stages take what is left. A job loads up to `loadedBytes`, of which the consumers
    // together handle up to `tileBytes`.
    void placeStages(uint32_t tileBytes, uint32_t loadedBytes, int signalsPerTile, SharedArena& arena) {
      signalsPerCommit = Divisor(signalsPerTile);
      arena.place(signals, size_t{kCommits} * signalsPerTile);
      stageBytes = max(loadedBytes, SharedArena::kStageAlignment);
      const uint32_t count = arena.placeStages(stages, stageBytes, kMaxStages);
      constexpr uint32_t kFewestStages = 4;
      queues = std::bit_floor(
          std::clamp(min(kMaxTileBytes / max(tileBytes, 1U), count / kFewestStages), 1U, kMaxQueues));
      queueWarps = kConsumerWarps / queues;
      queueStages = Divisor(count / queues);
    }

    // In its place, for a queue of each kind, if there is room. Only kernels with kMicroscaling can do so,
    // and their consumers must take a tile in several rounds.
    bool placeStagesByKind(uint32_t fillingBytes, uint32_t readingBytes, int signalsPerTile,
                           SharedArena& arena) {
      constexpr uint32_t kWarps = kConsumerWarps / 2;
      constexpr uint32_t kFewestFilling = 3;
      SharedArena tried = arena;
      tried.place(signals, size_t{kCommits} * signalsPerTile);
      tried.place(stages, 0, SharedArena::kStageAlignment);
      const uint32_t room = tried.room(1);
      const uint32_t reading =
          std::clamp(room / 2 / readingBytes / kWarps * kWarps, kWarps, kMaxStages * 3 / 4);
      if (room < reading * readingBytes + kFewestFilling * fillingBytes) return false;
      const uint32_t filling = min((room - reading * readingBytes) / fillingBytes, kMaxStages - reading);
      arena = tried;
      arena.place(stages, filling * fillingBytes + reading * readingBytes, SharedArena::kStageAlignment);
      signalsPerCommit = Divisor(signalsPerTile);
      stageBytes = fillingBytes;
      readingStageBytes = readingBytes;
      queues = 2;
      queueWarps = kWarps;
      queueStages = Divisor(filling);
      readingStages = Divisor(reading);
      return true;
    }

    // Not after placeStagesByKind().
    uint32_t stagesInAll() const { return queues * queueStages.value(); }
  };

  struct Place {
    uint32_t queue;
    uint32_t index;
  };

  __device__ Pipeline(const Channel& channel, const Params& params)
      : step_(channel.step()), channel_(channel), params_(params) {}

  // A producer warp's. A peer's items go to the workers one by one, or a whole row at a time.
  __device__ PeerCursors cursors(Worker worker, bool wholeRows = false) const {
    return {worker, &params_.cursors[(warpId() - kFirstProducerWarp) * PeerCursors::perWarp(step_.ranks())],
            wholeRows};
  }

  // Once the headers are in, the first readers of a relayed call go on as relays, and the rest as readers.
  __device__ bool isRelay(Readers readers) const { return readers.warp < relayWarps(); }
  __device__ Worker workerOf(Readers readers) const {
    return isRelay(readers) ? Worker::of(readers.warp, kRelayWarps)
                            : Worker::of(readers.warp - relayWarps(), readers.warps - relayWarps());
  }

  // All threads, before a __syncthreads(). Lanes would initialise barriers one after another, so warps do it.
  __device__ __forceinline__ void init() const {
    static_assert(kMaxStages == 2 * kBlockWarps && kCommits == kBlockWarps);
    if (laneId() != 0) return;
    PipelineState& shared = state();
    for (const int stage : {warpId(), warpId() + kBlockWarps}) {
      shared.full[stage].init(1);
      const bool isOneWarps = splitsByKind() && static_cast<uint32_t>(stage) >= params_.queueStages.value();
      shared.empty[stage].init(isOneWarps ? 1 : params_.queueWarps);
      shared.laps[stage] = 0;
    }
    shared.commitDue[warpId()].init(params_.queueWarps);
    shared.jobsReserved[warpId() % kMaxQueues] = 0;
    if (warpId() == 0) shared.commitsReserved = shared.commitsPosted = shared.producersDone = 0;
    fenceSharedForTma();  // TMA copies complete on these barriers
  }

  // A whole producer warp calls the next four. Having reserved something, it waits for no peer until it has
  // pushed the jobs, since the consumers and the signal warp go in order.

  // For a job with kJobCommits, whose signals `signalAt(round, index)` gives: one a lane in each round.
  template <class SignalAt>
  __device__ __forceinline__ uint8_t reserveCommit(SignalAt signalAt) const {
    constexpr int kRounds = kMaxGroupRanks / kLanes;
    static_assert(kRounds >= kSlotRounds);
    const uint8_t commit = takeCommit();
#pragma unroll
    for (int round = 0; round < (step_.has(kWide) ? kRounds : 1); ++round) {
      const uint32_t index = round * kLanes + laneId();
      if (index < params_.signalsPerCommit.value()) signalsOf(commit)[index] = signalAt(round, index);
    }
    return commit;
  }
  // The same where a tile has one signal, which is that of `lane`.
  __device__ __forceinline__ uint8_t reserveCommit(PendingSignal signal, int lane) const {
    const uint8_t commit = takeCommit();
    if (laneId() == lane) *signalsOf(commit) = signal;
    return commit;
  }

  // Consecutive places in one queue.
  __device__ __forceinline__ Place reserve(uint32_t jobs) const { return reserveIn(nextQueue(), jobs); }

  // Queues the jobs of these lanes in lane order, from place `first` on, each as soon as its stage is free.
  __device__ __forceinline__ void push(Place first, uint32_t lanes, Job job) const {
    PipelineState& shared = state();
    uint32_t loaded = (job.flags & kJobCredits) != 0 ? roundUp<uint32_t>(job.bytes, kVectorBytes) : job.bytes;
    if (step_.has(kUnaligned) && !isVectorAligned(job.from, loaded)) {
      job.flags |= kJobDirect;
      loaded = 0;
    }
    const uint32_t place = first.index + __popc(lanes & lanesBelow());
    const Divisor& stages = stagesOf(first.queue);
    const uint32_t lap = place / stages;
    const uint32_t stage = first.queue * params_.queueStages.value() + place % stages;
    if ((job.flags & kJobPinned) == 0)
      job.consumer = first.queue * params_.queueWarps + (place & (params_.queueWarps - 1));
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
      if (!step_.usesTma())
        loadByVectors(going, &shared.full[stage], stageOf(stage), job.from, loaded, policyFor(job));
      if ((going >> laneId() & 1) != 0) {
        start(stage, job, loaded);
        pokeShared(shared.laps[stage], lap + 1);
      }
      lanes &= ~going;
    } while (lanes != 0);
  }

  __device__ __forceinline__ void push(uint32_t lanes, const Job& job) const {
    const uint32_t queue = splitsByKind() ? job.flags & kJobReads : nextQueue();
    push(reserveIn(queue, __popc(lanes)), lanes, job);
  }

  // All threads, after the __syncthreads() that follows init(). Senders run `send(worker)` and
  // readers `read(readers)`; consumers run `consume()`, which calls serve().
  template <class Send, class Read, class Consume>
  __device__ __forceinline__ void run(Send send, Read read, Consume consume) const {
    const int producer = warpId() - kFirstProducerWarp;
    if (warpId() < kConsumerWarps) return consume();
    if (warpId() == kSignalWarp) return signal();
    if (producer < params_.senders) {
      send(Worker::of(producer, params_.senders));
    } else if (step_.call().half != Half::kFirst) {
      read(Readers{producer - params_.senders, kProducerWarps - params_.senders});
    }
    __syncwarp();
    if (take(state().producersDone, 1) == kProducerWarps - 1) stop();
  }

  // Each consumer warp calls `handle(job, stage)` for every job of its queue, or of its own stages.
  template <class Handle>
  __device__ __forceinline__ void serve(Handle handle) const {
    PipelineState& shared = state();
    const uint32_t stride = strideIn(ownQueue());
    const uint32_t firstStage = ownQueue() * params_.queueStages.value() + (warpId() & (stride - 1));
    const uint32_t endStage = firstStage + stagesOf(ownQueue()).value();
    for (uint32_t stage = firstStage, parity = 0;;) {
      shared.full[stage].wait(parity);
      const Job job = shared.jobs[stage];
      shared.loads[stage].finish();
      // No fence: the copy has landed, so nothing that the peer writes next can change it.
      if ((job.flags & kJobCredits) != 0 && threadIdx.x == job.consumer * kLanes)
        channel_.post(job.credit, job.item);
      if ((job.flags & kJobStop) == 0) handle(job, stageOf(stage));
      __syncwarp();
      if (laneId() == 0) {
        shared.empty[stage].arrive();
        if ((job.flags & kJobCommits) != 0) shared.commitDue[job.commit].arrive();
      }
      if ((job.flags & kJobStop) != 0) return;
      stage += stride;
      if (stage == endStage) {
        stage = firstStage;
        parity ^= 1;
      }
    }
  }

  __device__ std::byte* stageOf(uint32_t stage) const {
    const uint32_t reading =
        splitsByKind() ? max(stage, params_.queueStages.value()) - params_.queueStages.value() : 0;
    return &params_.stages[(stage - reading) * params_.stageBytes + reading * params_.readingStageBytes];
  }

  // A consumer's queue, and the threads that serve it.
  __device__ uint32_t ownQueue() const { return warpId() * params_.queues / kConsumerWarps; }
  __device__ Team consumers() const {
    const uint32_t threads = params_.queueWarps * kLanes;
    return {threadIdx.x & (threads - 1), threads};
  }

  // Calls `use(consumers())`. With one queue those are constants, which saves a sum a tenth of its
  // instructions.
  template <class Use>
  __device__ __forceinline__ void withConsumers(Use use) const {
    params_.queues == 1 ? use(Team{threadIdx.x, kConsumerThreads}) : use(consumers());
  }

  // Where a consumer thread's vectors lie in a tile.
  __device__ __forceinline__ static uint32_t offsetOf(Team team, int round) {
    return (round * team.threads + team.thread) * kVectorBytes;
  }

  // Zeros beyond the job's bytes.
  __device__ __forceinline__ uint4 vectorAt(const Job& job, const std::byte* stage, uint32_t offset) const {
    if (offset >= job.bytes) return uint4{};
    if (!step_.has(kUnaligned) || (job.flags & kJobDirect) == 0) [[likely]] {
      return *reinterpret_cast<const uint4*>(stage + offset);
    }
    return loadOdd(job.from + offset, job.bytes - offset);
  }

  // Anything beyond the job's bytes, which is never stored.
  __device__ __forceinline__ Vectors load(Team team, const Job& job, const std::byte* stage) const {
    Vectors vectors;
    if (step_.has(kUnaligned) && (job.flags & kJobDirect) != 0) [[unlikely]] {
#pragma unroll
      for (int round = 0; round < kThreadVectors; ++round)
        vectors.of[round] = vectorAt(job, stage, offsetOf(team, round));
    } else {
#pragma unroll
      for (int round = 0; round < kThreadVectors; ++round)
        vectors.of[round] = loadSharedIf(offsetOf(team, round) < job.bytes, stage + offsetOf(team, round));
    }
    return vectors;
  }

  __device__ __forceinline__ void store(Team team, const Job& job, const Vectors& vectors) const {
    store(job, vectors, [&](int round) { return offsetOf(team, round); });
  }

  // Of vectors that lie at `placeOf(round)`. Cells are padded, so the last vector for one is always stored
  // whole.
  template <class PlaceOf>
  __device__ __forceinline__ void store(const Job& job, const Vectors& vectors, PlaceOf placeOf) const {
    const bool toRing = (job.flags & kJobReads) == 0;
    if (!step_.has(kUnaligned) || toRing || isVectorAligned(job.to, job.bytes)) [[likely]] {
      const uint64_t policy = toRing ? ringPolicy() : rowPolicy();
#pragma unroll
      for (int round = 0; round < kThreadVectors; ++round) {
        if (placeOf(round) < job.bytes) storeVector(job.to + placeOf(round), vectors.of[round], policy);
      }
    } else {
#pragma unroll
      for (int round = 0; round < kThreadVectors; ++round) {
        const uint32_t offset = placeOf(round);
        if (offset < job.bytes) storeOdd(job.to + offset, job.bytes - offset, vectors.of[round]);
      }
    }
  }

  __device__ __forceinline__ void copy(const Job& job, const std::byte* stage) const {
    store(consumers(), job, load(consumers(), job, stage));
  }

 private:
  static constexpr uint32_t kStop = SignalAddress::kNobody - 1;  // ends the signal warp

  __device__ bool splitsByKind() const { return step_.has(kMicroscaling) && params_.readingStageBytes != 0; }
  __device__ bool onlyReads(uint32_t queue) const { return splitsByKind() && queue != 0; }
  __device__ const Divisor& stagesOf(uint32_t queue) const {
    return onlyReads(queue) ? params_.readingStages : params_.queueStages;
  }
  // Between the stages that one warp looks at.
  __device__ uint32_t strideIn(uint32_t queue) const { return onlyReads(queue) ? params_.queueWarps : 1; }
  __device__ uint32_t nextQueue() const { return ++turn_ & (params_.queues - 1); }
  __device__ __forceinline__ Place reserveIn(uint32_t queue, uint32_t jobs) const {
    return {queue, take(state().jobsReserved[queue], jobs)};
  }

  __device__ int relayWarps() const { return channel_.hasRelays() ? kRelayWarps : 0; }
  __device__ PipelineState& state() const { return params_.state[0]; }
  __device__ PendingSignal* signalsOf(uint32_t commit) const {
    return &params_.signals[commit * params_.signalsPerCommit.value()];
  }

  __device__ __forceinline__ uint8_t takeCommit() const {
    const uint32_t count = take(state().commitsReserved, 1);
    while (ballot(count - peekShared(state().commitsPosted) >= kCommits) != 0) relax();
    return count % kCommits;
  }

  __device__ static uint32_t peekShared(const uint32_t& word) {
    return *static_cast<const volatile uint32_t*>(&word);
  }
  __device__ static void pokeShared(uint32_t& word, uint32_t value) {
    *static_cast<volatile uint32_t*>(&word) = value;
  }
  __device__ static uint32_t take(uint32_t& counter, uint32_t amount) {
    return fromLane(laneId() == 0 ? atomicAdd(&counter, amount) : 0, 0);
  }

  __device__ static uint64_t policyFor(const Job& job) {
    return (job.flags & kJobShared) != 0 ? ringPolicy() : rowPolicy();
  }

  // The plain vector path: the whole warp loads each tile.
  __device__ __noinline__ static void loadByVectors(uint32_t lanes, Mbarrier* full, std::byte* to,
                                                    const std::byte* from, uint32_t bytes, uint64_t policy) {
    forEachLane(lanes, [&](int lane) {
      std::byte* theirStage = fromLane(to, lane);
      const std::byte* theirTile = fromLane(from, lane);
      const uint32_t theirBytes = fromLane(bytes, lane);
#pragma unroll 4
      for (uint32_t offset = laneId() * kVectorBytes; offset < theirBytes; offset += kLanes * kVectorBytes)
        cpAsync(theirStage + offset, theirTile + offset, policy);
      fromLane(full, lane)->awaitCpAsync();
    });
    __syncwarp();
  }

  __device__ __forceinline__ void start(uint32_t stage, Job job, uint32_t loaded) const {
    Mbarrier& full = state().full[stage];
    state().loads[stage].start((job.flags & kJobReads) != 0);
    if (step_.usesTma() && loaded != 0) {
      // Ordinary stores wrote the tile, and an ordinary load acquired the peer's signal.
      fenceGlobalForTma();
      fenceSharedForTma();  // and ordinary loads, seen through `empty`, last read the stage
      full.tmaLoad(stageOf(stage), job.from, loaded, policyFor(job));
    }
    state().jobs[stage] = job;
    full.arrive();
  }

  __device__ void stop() const {
    Job job{};
    job.flags = kJobStop | kJobCommits;
    job.commit = reserveCommit({{kStop}, 0}, 0);
#pragma unroll 1
    for (uint32_t queue = 0; queue < params_.queues; ++queue, job.flags = kJobStop)
      push(reserveIn(queue, strideIn(queue)), (1U << strideIn(queue)) - 1, job);
  }

  __device__ void signal() const {
    scrub(step_);
    PipelineState& shared = state();
    for (uint32_t next = 0;;) {
      shared.commitDue[next % kCommits].wait(next / kCommits % 2);
      if (signalsOf(next % kCommits)[0].to.bits == kStop) return;
      // Whatever else is due by now shares the fence. The stop waits for a round of its own.
      const uint32_t mine = next + laneId();
      const bool due = laneId() < static_cast<int>(kCommits) &&
                       shared.commitDue[mine % kCommits].hasEnded(mine / kCommits % 2) &&
                       signalsOf(mine % kCommits)[0].to.bits != kStop;
      const uint32_t count = firstLane(ballot(!due));
      __syncwarp();
      fenceSystem();  // orders the consumers' stores to our ring, seen through the barriers, before the posts
#pragma unroll 1
      for (uint32_t index = laneId(); index < count * params_.signalsPerCommit.value(); index += kLanes) {
        channel_.post(signalsOf((next + index / params_.signalsPerCommit) %
                                kCommits)[index % params_.signalsPerCommit]);
      }
      __syncwarp();
      next += count;
      if (laneId() == 0) pokeShared(shared.commitsPosted, next);
    }
  }

  const StepContext& step_;
  const Channel& channel_;
  const Params& params_;
  mutable uint32_t turn_ = warpId();  // a producer's, among the queues
};

}  // namespace epccl::gpu
