// Dispatch for a small batch, in one trip over the link and with no fence.
//
//   route     some warps route, while the others each load and quantise a strip of a row
//   push      those store their strips into the inbox of every rank that wants the token
//   agree     every block waits for all headers and counts, and works out where rows go
//   deliver   each warp waits for a strip in our inbox, and stores it to every row that wants it
//
// If some rank has not pushed, all go on as a one-shot dispatch does.
#include "gpu/launch/choice.h"
#include "gpu/launch/instances.cuh"
#include "gpu/one_shot/dispatch.cuh"
#include "gpu/push/agreement.cuh"
#include "gpu/push/encoder.cuh"
#include "gpu/push/entry.cuh"
#include "gpu/push/launch.h"
#include "gpu/push/turns.cuh"
#include "gpu/step/scrubbing.cuh"
#include "gpu/step/step.cuh"

namespace epccl::gpu {
namespace {

struct DispatchParams {
  OneShotDispatchParams staged;
  Agreement::Params agreement;
  HeaderWords::Params words;
  InboxCells cells;
  Divisor strips;
  ScaleWords scaleWords;
  bool alsoStages;
  SharedArray<PushedCounts> sources;  // [R]
};

// A slot as it travels, in a packet. A pushed batch is small, so its numbers have 16 bits.
struct PushedSlot {
  RecordSlot slot;
  uint32_t slotIndex;

  __device__ uint4 packet() const {
    return make_uint4(slot.target, slot.expertIndex | slotIndex << 16, __float_as_uint(slot.weight),
                      slot.token);
  }
  __device__ static PushedSlot of(uint4 packet) {
    return {{static_cast<int32_t>(packet.x), static_cast<int32_t>(packet.y & 0xffff),
             __uint_as_float(packet.z), static_cast<int32_t>(packet.w & ~kTagMask)},
            packet.y >> 16};
  }
};

// Of a strip. NVFP4 has more than a warp has lanes, and a wait of their own would be another trip to the L2.
__device__ __forceinline__ uint32_t scaleWordsAtOnce(const StepContext& step) {
  return step.has(kMicroscaling) ? 2 * kLanes : kLanes;
}

// A unit is a strip of one of the block's tokens.
class Pusher {
 public:
  static constexpr int kWarps = 10;  // which take a row of 14 KiB at once; the next ones route

  __device__ Pusher(StepContext& step, const DispatchParams& params, const SinglePassRouter& router)
      : step_(step),
        params_(params),
        call_(params.staged.call),
        router_(router),
        encoder_(step, call_, params.scaleWords) {}

  // Each of its warps has its first strip ready when it calls `enter()`. False if that says to stop.
  template <class Enter>
  __device__ __forceinline__ bool run(int warp, Enter enter) const {
    uint32_t units = call_.common.half != Half::kSecond ? unitsOf(call_.in.tokens) : 0;
#pragma unroll 1
    for (uint32_t unit = warp;; unit += kWarps) {
      const uint32_t token = router_.firstToken() + unit / params_.strips;
      const StripPlace place{unit % params_.strips};
      Encoder::Output output;
      if (unit < units) output = encoder_.encode(token, place);
      if (unit < kWarps) {
        if (!enter()) return false;
        if (units != 0) units = unitsOf(router_.tokens());
      }
      if (unit < units) push(token, place, output);
      if (unit + kWarps >= units) return true;
    }
  }

 private:
  __device__ uint32_t unitsOf(uint32_t tokens) const {
    return router_.ownTokens(tokens) * params_.cells.strips;
  }

  __device__ __forceinline__ void push(uint32_t token, StripPlace place,
                                       const Encoder::Output& output) const {
    const bool hasSlot = laneId() < call_.plan.topk;
    const SinglePassRouter::Slot own = router_.slotAt(token, hasSlot ? laneId() : 0);
    const SlotRoute& route = own.route;
    const uint4 slot = PushedSlot{{route.target, route.expertIndex, own.weight, static_cast<int32_t>(token)},
                                  static_cast<uint32_t>(own.slotIndex)}
                           .packet();
    const TaggedStrip<> strip = tagged(output.strip, tagOf(step_.number()));
    const ScaleWords& scales = params_.scaleWords;
    const uint32_t scale = scales.indexOf(place.strip, laneId());
    const uint32_t laterScale = scales.indexOf(place.strip, kLanes + laneId());
    uint32_t laterScaleWord = output.laterScaleWord;
    if (step_.has(kMicroscaling) && step_.has(kRareFormats) && call_.in.quantize == epcclQuantizeNone &&
        scales.perStrip > kLanes)
      laterScaleWord = encoder_.givenScaleWord(token, laterScale);
    const bool fits = static_cast<uint32_t>(route.pairIndex) < params_.cells.count;
    forEachLane(ballot(hasSlot && route.isLast != 0 && fits), [&](int lane) {
      const int peer = rankOf(fromLane(route.target, lane));
      const InboxCell cell = InboxCell::at(step_, params_.cells, peer, fromLane(route.pairIndex, lane));
      cell.pushExtraPacket(laneId(), slot, hasSlot && place.strip == 0);
      cell.pushExtraWord(scale, output.scaleWord, scale != ScaleWords::kNone);
      if (step_.has(kMicroscaling))
        cell.pushExtraWord(laterScale, laterScaleWord, laterScale != ScaleWords::kNone);
      cell.push(peer, place, strip);
#pragma unroll 1
      for (uint32_t nth = scaleWordsAtOnce(step_) + laneId();
           step_.has(kRareFormats) && nth < scales.perStrip; nth += kLanes) {
        const uint32_t more = scales.indexOf(place.strip, nth);
        if (more != ScaleWords::kNone) cell.pushExtraWord(more, encoder_.givenScaleWord(token, more));
      }
    });
  }

  const StepContext& step_;
  const DispatchParams& params_;
  const DispatchCall& call_;
  const SinglePassRouter& router_;
  const Encoder encoder_;
};

// All threads of block 0. A batch may send some rank more tokens than its inbox holds.
__device__ __forceinline__ void sendHeaders(const StepContext& step, const DispatchParams& params,
                                            const SinglePassRouter& router) {
  const DispatchCall& call = params.staged.call;
  if (routesAnew(call)) router.finish();
  const int32_t* pairs = router.pairCounts();
  const bool fits = router.tokens() <= params.cells.count ||
                    mostOfPeers(step, [&](int peer) { return pairs[peer]; }) <= params.cells.count;
  HeaderWords(step, params.words, true).post([&](int peer, int word) {
    const PushedCounts counts{static_cast<uint16_t>(router.slotsFor(peer)),
                              static_cast<uint16_t>(router.tokens())};
    const uint32_t count = word >= kHeaderStride
                               ? router.counts()[peer * call.plan.localExperts + word - kHeaderStride]
                               : pairs[peer];
    return word == kFieldLow    ? static_cast<uint32_t>(fits ? Pushed::kRows : Pushed::kNothing)
           : word == kFieldHigh ? sameBits<uint32_t>(counts)
                                : count;
  });
  if (routesAnew(call)) router.save({threadIdx.x, kBlockThreads});
  if (threadIdx.x == 0 && call.common.half == Half::kFirst) call.plan.state->splitStep = step.number();
}

class Receiver {
 public:
  __device__ Receiver(const DispatchChannel& channel, const DispatchParams& params,
                      const OutputLayout& layout)
      : step_(channel.step()),
        channel_(channel),
        params_(params),
        call_(params.staged.call),
        layout_(layout) {}

  __device__ void take(int source, int word, uint32_t value) const {
    if (word >= kHeaderStride)
      layout_.takeCount(source * call_.plan.localExperts + word - kHeaderStride, value);
    layout_.takeField(source, word, value);
    if (word == kFieldHigh) params_.sources[source] = sameBits<PushedCounts>(value);
  }

  // The last warps of block 0 tell the caller and the plan what has come.
  __device__ __forceinline__ void publish(int warp) const {
    if (warp == kBlockWarps - 1) {
      layout_.publishExperts();
    } else if (warp == kBlockWarps - 2) {
      const uint32_t most = mostOfPeers(step_, [&](int source) {
        call_.plan.recvSlotCounts[source] = params_.sources[source].slots;
        return params_.sources[source].tokens;
      });
      layout_.publishDemand((call_.in.flags & EPCCL_REUSE_ROUTING) == 0 ? 1 + most : 0);
    } else if (warp == kBlockWarps - 3) {
      layout_.publishRanks();
      const uint32_t rows = layout_.firstPairOf(step_.ranks()) - layout_.pairsFrom(step_.rank());
      if (laneId() == 0) addTo(step_.rankState().peerRows, rows);
    }
  }

  // All threads.
  __device__ __forceinline__ void deliver(int warp) const {
    const uint32_t cells = mostOfPeers(step_, [&](int source) { return layout_.pairsFrom(source); });
    const uint32_t turns = cells * step_.ranks() * params_.cells.strips;
    const Worker worker = workerFor(warp, turns);
#pragma unroll 1
    for (uint32_t number = worker.index; number < turns; number += worker.count) {
      const Turn turn = Turn::at(step_, number, params_.strips);
      if (turn.cell >= static_cast<uint32_t>(layout_.pairsFrom(turn.peer))) continue;
      const Wait wait = deliver(turn);
      if (wait == Wait::kStop) break;
      if (masksRanks(step_) && wait == Wait::kLost) noteLoss(step_, turn.peer);
    }
  }

 private:
  __device__ __forceinline__ Wait deliver(Turn turn) const {
    const InboxCell cell = InboxCell::from(step_, params_.cells, turn.peer, turn.cell);
    const StripPlace place{turn.strip};
    const uint32_t tag = tagOf(step_.number());
    const bool hasSlot = laneId() < call_.plan.topk;
    const uint32_t scale = params_.scaleWords.indexOf(turn.strip, laneId());
    const uint32_t laterScale = step_.has(kMicroscaling)
                                    ? params_.scaleWords.indexOf(turn.strip, kLanes + laneId())
                                    : ScaleWords::kNone;
    const StripReader<> reader(step_, params_.cells, place);
    TaggedStrip<> found;
    uint4 slot;
    uint2 scaleWord;
    uint2 laterScaleWord;
    const Wait wait = awaitPushed(step_, turn.peer, [&] {
      slot = cell.peekExtraPacket(hasSlot ? laneId() : 0);
      scaleWord = scale != ScaleWords::kNone ? cell.peekExtraWord(scale) : make_uint2(0, tag);
      laterScaleWord = laterScale != ScaleWords::kNone ? cell.peekExtraWord(laterScale) : make_uint2(0, tag);
      found = reader.peek(cell.offsets());
      return found.hasCome(tag) && hasTag(slot.w, tag) && hasTag(scaleWord.y, tag) &&
             hasTag(laterScaleWord.y, tag);
    });
    if (wait != Wait::kCame) return wait;

    const PushedSlot mine = PushedSlot::of(slot);
    const int32_t pair = layout_.firstPairOf(turn.peer) + turn.cell;
    const bool isOurs = hasSlot && channel_.isOurs(mine.slot);
    const int32_t slotRow = isOurs ? layout_.rowOf(turn.peer, pair, mine.slot) : kDropped;
    const int32_t row = layout_.isRankMajor() ? layout_.pairRow(pair) : slotRow;
    const uint32_t writers = ballot(row >= 0 && (!layout_.isRankMajor() || laneId() == 0));
    const int64_t firstScale = scaleLayoutOf(step_, call_).firstOf(row, localExpertOf(mine.slot.target));
    const Strip<> strip = reader.untagged(found);
    forEachLane(writers, [&](int lane) {
      std::byte* to = static_cast<std::byte*>(call_.out.rows) +
                      uint64_t{static_cast<uint32_t>(fromLane(row, lane))} * params_.cells.rowBytes;
#pragma unroll
      for (int round = 0; round < kStripRounds; ++round) {
        const uint32_t offset = place.offsetOf(round);
        if (offset < params_.cells.rowBytes) storeVector(to + offset, strip.of[round], rowPolicy());
      }
      const int64_t theirFirst = fromLane(firstScale, lane);
      storeScaleWord(theirFirst, scale, scaleWord.x);
      storeScaleWord(theirFirst, laterScale, laterScaleWord.x);
    });
    // The last strip is the shortest.
    if (hasSlot && turn.strip == params_.cells.strips - 1) {
      layout_.noteSlot(turn.peer, pair, laneId(), mine.slot, slotRow, row);
      if (isOurs && pair < call_.plan.maxRecvTokens)
        call_.plan.recvSlotRows[layout_.firstPairOf(turn.peer) * call_.plan.topk + mine.slotIndex] = slotRow;
    }
    return deliverMoreScales(turn, cell, writers, firstScale);
  }

  // For a strip with more than scaleWordsAtOnce().
  __device__ __forceinline__ Wait deliverMoreScales(Turn turn, const InboxCell& cell, uint32_t writers,
                                                    int64_t firstScale) const {
#pragma unroll 1
    for (uint32_t first = scaleWordsAtOnce(step_);
         step_.has(kRareFormats) && first < params_.scaleWords.perStrip; first += kLanes) {
      const uint32_t scale = params_.scaleWords.indexOf(turn.strip, first + laneId());
      uint2 word{};
      const Wait wait = awaitPushed(step_, turn.peer, [&] {
        return scale == ScaleWords::kNone ||
               hasTag((word = cell.peekExtraWord(scale)).y, tagOf(step_.number()));
      });
      if (wait != Wait::kCame) return wait;
      forEachLane(writers, [&](int lane) { storeScaleWord(fromLane(firstScale, lane), scale, word.x); });
    }
    return Wait::kCame;
  }

  __device__ __forceinline__ void storeScaleWord(int64_t firstScale, uint32_t index, uint32_t word) const {
    const ScaleLayout layout = scaleLayoutOf(step_, call_);
    const int bytes = layout.elementBytes();
    if (step_.has(kMicroscaling) && bytes == kScaleWordBytes) [[likely]] {
      if (index != ScaleWords::kNone)
        storeScale(call_.out.scales, firstScale + index * layout.stride(), bytes, word);
      return;
    }
#pragma unroll 1
    for (int byte = 0; index != ScaleWords::kNone && byte < 4; byte += bytes) {
      const uint32_t element = (4 * index + byte) >> bytes / 2;
      if (element < layout.perRow())
        storeScale(call_.out.scales, firstScale + element * layout.stride(), bytes, word >> 8 * byte);
    }
  }

  const StepContext& step_;
  const DispatchChannel& channel_;
  const DispatchParams& params_;
  const DispatchCall& call_;
  const OutputLayout& layout_;
};

// All threads, if the headers are not simply all there and alike. Unless all ranks have pushed, it does all
// that remains of the call.
template <Traits kTraits>
__device__ __noinline__ Outcome agreeOrStage(const DispatchParams& params, uint32_t number) {
  const DispatchCall& call = params.staged.call;
  StepContext step(params.staged.step, call.common, kTraits);
  step.setNumber(number);
  const DispatchChannel channel(step, call.plan, params.staged.channel);
  const OutputLayout layout(channel, call, params.staged.layout);
  const auto takeField = [&](int source, int field, uint32_t value) {
    Receiver(channel, params, layout).take(source, field, value);
    return false;
  };
  const Outcome outcome = Agreement(channel, params.agreement)
                              .reach(Pushed::kRows, takeField,
                                     [&](uint32_t place, uint32_t value) { layout.takeCount(place, value); });
  if (threadIdx.x == 0) HeaderWords::overrule(step);  // nobody looks before the next barrier
  if (outcome != Outcome::kStage) return outcome;

  SinglePassRouter router(step, call, params.staged.router, true);
  Stager stager(channel, params.staged, router);
  if (!isSignalWarp()) stager.prefetch();
  if (call.common.half == Half::kSecond && !isSignalWarp()) router.route<0>(uniformWarpId());
  layout.sumCounts({warpId(), kBlockWarps});
  stager.stage();
  if (isSignalWarp()) {
    stager.announce();
    if (blockIdx.x == 0) layout.publish();
  } else {
    Puller puller(channel, params.staged, layout);
    puller.init();
    puller.run();
  }
  if (channel.close()) layout.fillUnused();
  return outcome;
}

// All threads. Should the second half have to stage, it writes the same again.
template <Traits kTraits>
__device__ __noinline__ void stageFirstHalf(const DispatchParams& params, uint32_t number) {
  const DispatchCall& call = params.staged.call;
  StepContext step(params.staged.step, call.common, kTraits);
  step.setNumber(number);
  const DispatchChannel channel(step, call.plan, params.staged.channel);
  const SinglePassRouter router(step, call, params.staged.router, true);
  Stager stager(channel, params.staged, router);
  if (!isSignalWarp()) stager.prefetch();
  stager.stage();
  if (isSignalWarp()) stager.announce();
}

// Whether it may have read a peer's memory.
template <Traits kTraits>
__device__ __forceinline__ bool dispatch(StepContext& step, const DispatchParams& params) {
  const DispatchCall& call = params.staged.call;
  const bool sends = call.common.half != Half::kSecond;
  const bool anew = routesAnew(call);
  const int warp = uniformWarpId();
  SinglePassRouter router(step, call, params.staged.router, true);
  const auto enter = [&] {
    return enterTogether(step) && (anew || planIsUsable(step, call.plan, false, call.in.tokens));
  };
  if (warp < Pusher::kWarps) {
    if (!Pusher(step, params, router).run(warp, enter)) return false;
  } else {
    if (warp == kEntryWarp) {
      prepareStep(step, anew ? nullptr : call.plan.state);
    } else if (sends) {
      router.route<Pusher::kWarps>(warp);
    }
    if (!enter()) return false;
  }
  if (sends && blockIdx.x == 0) sendHeaders(step, params, router);
  if (call.common.half == Half::kFirst) {
    if (params.alsoStages) stageFirstHalf<kTraits>(params, step.number());
    return false;
  }

  const DispatchChannel channel(step, call.plan, params.staged.channel);
  const OutputLayout layout(channel, call, params.staged.layout);
  const Receiver receiver(channel, params, layout);
  const auto take = [&](int source, int word, uint32_t value) { receiver.take(source, word, value); };
  Outcome outcome = Outcome::kAllPushed;
  if (!HeaderWords(step, params.words, true).allSay(Pushed::kRows, take))
    outcome = agreeOrStage<kTraits>(params, step.number());
  if (outcome == Outcome::kAllPushed) {
    layout.sumCounts({warp, kBlockWarps});
    if (blockIdx.x == 0) receiver.publish(warp);
    receiver.deliver(warp);
    layout.fillUnused();
  }
  if (warp == kBlockWarps - 4) scrub(step);
  __syncthreads();
  return outcome == Outcome::kStage;
}

template <Traits kTraits>
__global__ void __launch_bounds__(kBlockThreads, 1)
    pushDispatch(const __grid_constant__ DispatchParams params) {
  static_assert((kTraits & (kNetwork | kUnaligned | kRowOptions)) == 0, "it has none of these");
  pinSharedMemory();
  gridDependencyWait();
  StepContext step(params.staged.step, params.staged.call.common, kTraits);
  const bool readPeers = dispatch<kTraits>(step, params);
  leaveStep(step, readPeers);
}

struct DispatchCode {
  template <Traits kTraits>
  static auto kernel() {
    return pushDispatch<kTraits>;
  }
};
using DispatchKernels = Instances<Algorithm::kPushDispatch, DispatchParams, DispatchCode>;

}  // namespace

void preloadPushDispatch(uint32_t sharedBytes) { DispatchKernels::preload(sharedBytes); }

void launchPush(KernelId kernel, const DeviceComm& comm, const DispatchCall& call, const Launch& where) {
  const InboxCells cells = inboxCellsOf(comm, call);
  const Grid grid = Grid::of(comm, where, call.plan, cells.strips);
  SharedArena arena(comm.sharedBytes);
  DispatchParams params{.words = HeaderWords::Params(call.plan.localExperts),
                        .cells = cells,
                        .strips = Divisor(cells.strips),
                        .scaleWords = ScaleWords::make(call, scaleWordsOf(call), cells.strips)};
  params.alsoStages = alsoStages(comm, call);
  params.agreement.place(comm.map, call.plan.localExperts, arena);
  arena.place(params.sources, comm.map.ranks);
  params.staged = OneShotDispatchParams::make(comm, call, grid.blocks, arena);
  DispatchKernels::launch(kernel, params, arena.used(), grid, where.stream, earlyOn(comm));
}

}  // namespace epccl::gpu
