// A block's part in a call: its roles, its step, how it signals, and how it waits and gives up.
#pragma once

#include "gpu/device/divisor.cuh"
#include "gpu/device/warp.cuh"
#include "gpu/launch.h"

namespace epccl::gpu {

// Every kernel's warps, in order. See pipeline.cuh for how they work together.
inline constexpr int kMoverWarps = 8;
inline constexpr int kSignalWarp = kMoverWarps;
inline constexpr int kLoaderWarps = 7;  // senders, then readers
inline constexpr int kRelayWarps = 2;   // of the readers, where rows pass through a relay
inline constexpr int kFirstLoaderWarp = kSignalWarp + 1;
inline constexpr int kBlockWarps = kFirstLoaderWarp + kLoaderWarps;
inline constexpr int kBlockThreads = kBlockWarps * kLanes;
inline constexpr int kMoverThreads = kMoverWarps * kLanes;

enum GroupBarrier : int { kReadersBarrier = 1, kMoversBarrier, kCountersBarrier };

// The threads that share a loop.
struct Team {
  uint32_t thread;
  uint32_t threads;

  // Numbered from the last warp but one downwards: at a call's start those have least to do.
  __device__ static Team lastWarps(uint32_t warps = kBlockWarps) {
    return {(2 * kBlockThreads - kLanes - 1 - threadIdx.x) % kBlockThreads, warps * kLanes};
  }
};

// An array in a block's shared memory, placed by the host.
template <class T>
struct SharedArray {
  uint32_t offset;

  __device__ T* get() const { return reinterpret_cast<T*>(sharedMemory() + offset); }
  __device__ T& operator[](uint32_t index) const { return get()[index]; }
};

// One signal of one rank, in a word.
struct SignalAddress {
  static constexpr uint32_t kPeerShift = 21;
  static constexpr uint32_t kNobody = ~0U;

  __device__ static SignalAddress of(int peer, uint32_t offset) {
    return {static_cast<uint32_t>(peer) << kPeerShift | offset / uint32_t{sizeof(uint64_t)}};
  }
  __device__ int peer() const { return static_cast<int>(bits >> kPeerShift); }
  __device__ uint32_t offset() const {
    return (bits & ((1U << kPeerShift) - 1)) * uint32_t{sizeof(uint64_t)};
  }
  __device__ bool exists() const { return bits != kNobody; }

  uint32_t bits;
};

struct BlockState {
  PlanState plan;                  // as the call found it
  uint32_t fields[kAgreedFields];  // our header
  uint32_t step;
  uint32_t launch;
  uint32_t gaveUp;
  bool mayStart;  // unlike gaveUp it never changes, so all threads branch alike on it
};

// What every kernel is launched with, beside its call.
struct BlockParams {
  DeviceComm comm;
  SharedArray<BlockState> state;
  SharedArray<std::byte*> workspaces;  // [R]
  SharedArray<Link> links;             // [R], across nodes
  Divisor ranks;
  Divisor tiles;
  Divisor depth;
  Divisor scrubRounds;  // steps in which scrubbing visits every signal
};

// Each kernel is compiled twice. An SM's instruction cache is small, and a miss waits behind
// the rows in flight, so the lean kernels leave out what few calls need: addresses that are not multiples
// of 16, more slots or ranks than a warp has lanes, the path without bulk copies, other nodes, masking and
// the rarer options.
enum class Variant : uint8_t { kLean, kLeanAtAnyAddress, kGeneral };

// A token's K slots lie across a warp, in one round or two.
inline constexpr int kSlotRounds = 2;

class Block {
 public:
  __device__ Block(const BlockParams& params, const CallCommon& call, Variant variant)
      : params_(params), call_(call), variant_(variant) {}

  // A constant, once everything is inlined.
  __device__ bool isGeneral() const { return variant_ == Variant::kGeneral; }

  // All-to-all learns its addresses only as it runs.
  __device__ bool takesOddAddresses() const { return variant_ != Variant::kLean; }

  template <class Visit>
  __device__ __forceinline__ void forEachRound(int topk, Visit visit) const {
    visit(0, laneId());
    if (isGeneral() && topk > kLanes) visit(1, kLanes + laneId());
  }

  __device__ const WorkspaceMap& map() const { return params_.comm.map; }
  __device__ const CallCommon& call() const { return call_; }
  __device__ int rank() const { return params_.comm.rank; }
  __device__ int ranks() const { return map().ranks; }
  __device__ bool bulkCopy() const { return !isGeneral() || params_.comm.bulkCopy; }
  __device__ BlockState& state() const { return params_.state[0]; }
  __device__ uint32_t step() const { return step_; }
  __device__ const Divisor& byRanks() const { return params_.ranks; }
  __device__ const Divisor& byTiles() const { return params_.tiles; }
  __device__ const Divisor& byDepth() const { return params_.depth; }
  __device__ RankState& rankState() const { return *reinterpret_cast<RankState*>(own()); }
  __device__ std::byte* own() const { return params_.comm.own; }
  __device__ std::byte* ownRing() const { return own() + map().ring(step()); }
  __device__ const std::byte* ringOf(int peer) const { return params_.workspaces[peer] + map().ring(step()); }
  __device__ bool hasFailed(int peer) const {
    return loadRelaxed(&reinterpret_cast<const RankState*>(params_.workspaces[peer])->failed) != 0;
  }
  __device__ bool gaveUp() const { return *static_cast<volatile uint32_t*>(&state().gaveUp) != 0; }

  __device__ const DeviceComm& comm() const { return params_.comm; }
  __device__ bool spansNodes() const { return isGeneral() && map().spansNodes(); }
  __device__ Link link(int peer) const { return params_.links[peer]; }
  __device__ bool isRemote(int peer) const { return spansNodes() && link(peer).isRemote(); }
  // Whether rows between this rank and other nodes pass through the relays of a group.
  __device__ bool isRelayed() const { return spansNodes() && comm().groupRanks > 1; }
  __device__ std::byte* workspaceOf(int peer) const { return params_.workspaces[peer]; }

  // The index under which we write to `peer`. The port's outbox has a box for each remote rank instead.
  __device__ int boxAt(int peer) const { return isRemote(peer) ? peer : rank(); }
  __device__ SignalAddress readyAt(int peer, uint32_t entry) const {
    return SignalAddress::of(peer, map().ready(step(), boxAt(peer), entry));
  }
  __device__ SignalAddress creditAt(int peer, uint32_t entry) const {
    return SignalAddress::of(peer, map().credit(step(), boxAt(peer), entry));
  }

  __device__ bool masks() const { return isGeneral() && map().masking; }
  __device__ int32_t* maskOf(int peer) const {
    return reinterpret_cast<int32_t*>(own() + map().maskOffset) + peer;
  }
  __device__ bool isEvicted(int peer) const {
    return masks() && peer >= 0 && loadRelaxed(maskOf(peer)) == kMaskEvicted;
  }
  // The call goes on without a rank that had joined it.
  __device__ void noteLoss(int peer) const {
    if (call_.operation() == Operation::kAllToAllv) return fail(FaultKind::kPeerLost, peer);
    if (call_.incomplete != nullptr) *call_.incomplete = 1;
  }
  // One thread.
  __device__ bool failIfEvicted() const {
    const uint32_t by = masks() ? loadAcquire(&rankState().evictedBy) : 0;
    if (by != 0) fail(FaultKind::kEvicted, static_cast<int>(by) - 1);
    return by != 0;
  }

  // All threads: a __syncthreads() after which they all get the same answer. Whoever gave up has voted.
  __device__ bool hasGivenUp() const { return __syncthreads_or(gaveUp()) != 0; }

  // All threads. `plan` is the routing that the call builds on, if any. The last warps do the work, so
  // that its round trips overlap those of `meanwhile()`. False if the communicator has failed.
  template <class Meanwhile>
  __device__ __forceinline__ bool enter(const PlanState* plan, Meanwhile meanwhile) {
    const int thread = kBlockThreads - 1 - static_cast<int>(threadIdx.x);
    if (thread == 0) takeStep(plan);
    if (thread >= kLanes) {
      if (thread - kLanes < kHostFields) state().fields[thread - kLanes] = call_.fields[thread - kLanes];
#pragma unroll 1
      for (int peer = thread - kLanes; peer < ranks(); peer += kBlockThreads - kLanes) {
        params_.workspaces[peer] = params_.comm.workspaces[peer];
        if (spansNodes()) params_.links[peer] = params_.comm.links[peer];
      }
    }
    meanwhile();
    __syncthreads();
    step_ = state().step;
    return state().mayStart;
  }

  // Last. Thread 0 must know by now whether the block gave up.
  __device__ void leave() const {
    if (threadIdx.x != 0) return;
    if (masks()) {
      fenceSystem();  // a peer evicts us before it overwrites anything that we may have read
      failIfEvicted();
    }
    if (gaveUp() && call_.incomplete != nullptr) *call_.incomplete = 1;
    if (call_.half == Half::kSecond && blockIdx.x == 0) atomicAdd(&rankState().completions, 1U);
    add(&rankState().finished, launchShare());
  }

  __device__ static uint64_t add(uint64_t* counter, uint64_t amount) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(counter), static_cast<unsigned long long>(amount));
  }

  // Relaxed: whoever posts about data fences first.
  __device__ void post(int peer, uint32_t offset, uint32_t value) const {
    auto* signal = reinterpret_cast<Signal*>(params_.workspaces[peer] + offset);
#if EPCCL_LINK_DELAY_NS
    storeSignal(signal, {signalWord(step(), value), nanoseconds() + kLinkDelayNs});
#else
    storeRelaxed(&signal->word, signalWord(step(), value));
#endif
  }

  __device__ void post(SignalAddress address, uint32_t value) const {
    post(address.peer(), address.offset(), value);
  }

  // One of our own signals. peek() suits words that are their own message, and several can be in flight.
  __device__ uint64_t peek(uint32_t offset) const { return whenDue(offset, loadRelaxed(wordAt(offset))); }
  __device__ uint64_t acquire(uint32_t offset) const { return whenDue(offset, loadAcquire(wordAt(offset))); }

  // One warp of one block.
  __device__ void scrubSignals() const {
    static_assert(kScrubbedPerStep == kLanes);
    uint64_t* word =
        wordAt(WorkspaceMap::signal((step() & INT32_MAX) % params_.scrubRounds * kLanes + laneId()));
    const uint64_t seen = loadRelaxed(word);
    if (isAncient(seen, step())) swapIfEqual(word, seen, expiredWord(step()));
  }

  // One thread. The first final fault of a communicator is the one that its user sees.
  __device__ void fail(FaultKind kind, int peer, int64_t a = 0, int64_t b = 0) const {
    giveUp();
    if (atomicExch(&rankState().failed, 1U) == 0)
      record(params_.comm.status->final, faultOf(kind, peer, a, b));
  }

  // One thread. A recoverable fault is kept unless an earlier one is still unread.
  __device__ void report(FaultKind kind, int64_t a, int64_t b) const {
    if (atomicExch(&rankState().reportedLaunch, state().launch) == state().launch) return;
    Fault& fault = params_.comm.status->recoverable;
    if (loadAcquire(kindOf(fault)) == static_cast<uint32_t>(FaultKind::kNone))
      record(fault, faultOf(kind, -1, a, b));
  }

  // One thread, now and then during a long wait.
  __device__ bool mustStop(int peer, uint64_t waited) const {
    StatusBlock* link = params_.comm.status;
    if (const uint64_t word = loadRelaxed(&link->request); word != 0) serveRequest(word);
    // With masking, the roll call has the first time-out.
    const uint64_t timeout = loadRelaxed(&link->timeoutNs);
    const bool isOverdue = (masks() ? waited / 2 : waited) > timeout;
    if (failIfEvicted()) return true;
    if (loadRelaxed(&rankState().failed) != 0) {
      giveUp();
    } else if (loadRelaxed(&link->aborted) != 0) {
      fail(FaultKind::kAborted, rank());
    } else if (isOverdue) {
      fail(FaultKind::kTimeout, peer < 0 ? peer : firstAbsentOr(peer), static_cast<int64_t>(waited));
    }
    return gaveUp();
  }

 private:
  __device__ void serveRequest(uint64_t packed) const {
    HostRequest request;
    memcpy(&request, &packed, sizeof request);
    auto* word = reinterpret_cast<uint32_t*>(workspaceOf(request.rank) + request.offset);
    if (request.evicts != 0) storeRelaxed(word, uint32_t{kMaskEvicted});
    storeRelaxed(&params_.comm.status->answer, signalWord(request.ticket, loadRelaxed(word)));
  }

  // A peer that never joined the call holds up innocent ones too, so it takes the blame.
  __device__ int firstAbsentOr(int awaited) const {
#pragma unroll 1
    for (int peer = 0; peer < ranks(); ++peer) {
      if (stepOf(peek(map().header(step(), peer, kFieldOperation))) != step() && !isEvicted(peer))
        return peer;
    }
    return awaited;
  }

  __device__ static uint64_t launchShare() {
    return blockIdx.x == 0 ? (1U << kLaunchShift) - (gridDim.x - 1) : 1;
  }
  __device__ static uint32_t* kindOf(Fault& fault) { return reinterpret_cast<uint32_t*>(&fault.kind); }
  __device__ uint64_t* wordAt(uint32_t offset) const { return reinterpret_cast<uint64_t*>(own() + offset); }
  __device__ void giveUp() const { *static_cast<volatile uint32_t*>(&state().gaveUp) = 1; }

  __device__ uint64_t whenDue([[maybe_unused]] uint32_t offset, uint64_t word) const {
#if EPCCL_LINK_DELAY_NS
    if (stepOf(word) == step() && loadRelaxed(wordAt(offset) + 1) > nanoseconds()) return expiredWord(step());
#endif
    return word;
  }

  __device__ void takeStep(const PlanState* plan) {
    RankState& rank = rankState();
    const uint64_t started = add(&rank.started, launchShare());
    const uint64_t finished = loadRelaxed(&rank.finished);
    const uint32_t completions = loadRelaxed(&rank.completions);
    const uint32_t failed = loadRelaxed(&rank.failed);
    BlockState& block = state();
    block.plan = plan != nullptr ? *plan : PlanState{};
    block.launch = static_cast<uint32_t>(started >> kLaunchShift);
    block.step = step_ = call_.half == Half::kSecond ? block.plan.splitStep : block.launch - completions;
    const bool routes = plan == nullptr && call_.operation() != Operation::kAllToAllv;
    block.fields[kFieldRouting] = routes ? step_ : block.plan.routingStep;
    block.fields[kFieldPlacement] = block.plan.placement;
    block.gaveUp = failed;
    if (blockIdx.x == 0 && call_.incomplete != nullptr) *call_.incomplete = 0;
    if (started >> kLaunchShift != finished >> kLaunchShift) fail(FaultKind::kOverlap, -1);
    block.mayStart = !gaveUp();
  }

  __device__ Fault faultOf(FaultKind kind, int peer, int64_t a, int64_t b) const {
    return {kind, peer, call_.operation(), step(), a, b};
  }

  __device__ __noinline__ static void record(Fault& to, const Fault fault) {
    to.peer = fault.peer;
    to.operation = fault.operation;
    to.step = fault.step;
    to.a = fault.a;
    to.b = fault.b;
    fenceSystem();  // the host reads the details once it sees the kind
    storeRelaxed(kindOf(to), static_cast<uint32_t>(fault.kind));
  }

  const BlockParams& params_;
  const CallCommon& call_;
  Variant variant_;
  uint32_t step_ = 0;
};

// All threads, after enter(): whether to go on. It answers alike on all of them.
__device__ __forceinline__ bool planIsUsable(const Block& block, const PlanView& plan, bool needsDispatch,
                                             int64_t tokens) {
  const PlanState& found = block.state().plan;
  const bool ready =
      found.routedCookie == plan.cookie && (!needsDispatch || found.dispatchedCookie == plan.cookie);
  if (ready && found.tokens <= tokens) return true;
  if (threadIdx.x == 0) {
    block.fail(ready ? FaultKind::kPlanTokens : FaultKind::kPlanNotReady, -1, found.tokens, tokens);
  }
  return false;
}

}  // namespace epccl::gpu
