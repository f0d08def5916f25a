// The combine kernel.
//
//   senders   at the experts: wait for room in a source's ring, and queue the rows of one of its tokens
//   relays    across nodes: wait for their group's sums of a token, and queue them for its link
//   readers   at the source: wait for a token's partial sums, and queue them behind its biases
//   movers    add up any of these lists (combine_terms.cuh), and store it to a ring or to the output
#pragma once

#include "gpu/channel/cursors.cuh"
#include "gpu/pipelined/terms.cuh"
#include "gpu/rows/combine_rows.cuh"

namespace epccl::gpu {

struct CombineParams {
  BlockParams block;
  PipelineParams pipeline;
  CombineCall call;
  CombineTables tables;
  SharedArray<uint32_t> cursors;  // for each loader
};

class Combiner {
 public:
  __device__ Combiner(const Block& block, const Pipeline& pipeline, const CombineParams& params,
                      const CombineRows& rows)
      : block_(block),
        pipeline_(pipeline),
        params_(params),
        call_(params.call),
        tiling_(call_.common.tiling),
        rows_(rows),
        rings_(block),
        links_(block) {}

  __device__ __forceinline__ void send(int sender, int senders) const {
    const auto atOnce = [&](int source) { return rows_.stagedAtOnce(rings_.depthFor(source)); };
    streams(Worker::of(sender, senders))
        .drain(
            block_, false, [&](int source) { return firstStaged(call_.common, atOnce(source)); },
            [&](int source) {
              const uint32_t items = block_.isRemote(source) ? rows_.linkItemsOf(source)
                                                             : rows_.pairsFrom(source) * tiling_.tiles;
              return rows_.isReadInPlaceBy(source) ? 0 : endStaged(call_.common, atOnce(source), items);
            },
            [&](int source, uint32_t item) { return rings_.hasRoom(source, item); },
            [&](uint32_t lanes, int source, uint32_t item) {
              auto pair = static_cast<int32_t>(rows_.firstPairOf(source) + item / block_.byTiles());
              if (block_.isRelayed()) {
                const bool isDue = (lanes >> laneId() & 1) != 0;
                if (isDue && block_.isRemote(source)) pair = findPair(source, item);
                lanes = ballot(isDue && pair >= 0);
              }
              forEachLane(lanes, [&](int lane) {
                stage(fromLane(source, lane), fromLane(item, lane), fromLane(pair, lane));
              });
            });
  }

  __device__ __forceinline__ void read(Readers readers) const {
    if (!rows_.learnWhoIsInPlace(readers)) return;
    const Worker worker = readers.worker(block_);
    if (readers.isRelay(block_)) return relay(worker);
    const uint32_t items = block_.state().plan.tokens * tiling_.tiles;
    RowCounts counts;
    for (uint32_t item = worker.index; item < items; item += worker.count) {
      if (!collect(item / block_.byTiles(), item % block_.byTiles(), counts)) break;
    }
    countRows(block_, counts.peer, counts.net);
  }

 private:
  struct RowCounts {
    uint32_t peer = 0;
    uint32_t net = 0;
  };
  static constexpr int kBiasRound = 0;
  static constexpr int kFirstSlotRound = 1;

  __device__ int topk() const { return call_.plan.topk; }
  __device__ bool carriesGrads() const { return block_.isGeneral() && rows_.hasFlag(EPCCL_WEIGHT_GRADS); }
  __device__ Streams streams(Worker worker) const {
    return {worker, &params_.cursors[(warpId() - kFirstLoaderWarp) * Streams::cursorsPerWarp(block_.ranks())],
            false};
  }

  __device__ Job blankJob(uint32_t tile, std::byte* to, uint8_t flags) const {
    Job job{};
    job.flags = flags;
    job.bytes = shareOf(call_.rowBytes, tiling_.tileBytes, tile);
    job.from = rows_.zeros();
    job.to = to;
    return job;
  }

  __device__ __forceinline__ void pushForRing(Terms& terms, uint32_t tile, std::byte* record,
                                              Post announcement) const {
    Job blank = blankJob(tile, record + tiling_.dataOffset, 0);
    blank.notice = pipeline_.reserveNotice();
    if (laneId() == 0) pipeline_.postsOf(blank.notice)[0] = announcement;
    terms.push(pipeline_, blank, kJobLast | kJobNotifies);
  }

  // Our pair for one of the items that `source` sent to our group. If there is none, the relay is told.
  __device__ int32_t findPair(int source, uint32_t item) const {
    const auto index = static_cast<int32_t>(item / block_.byTiles());
    int32_t low = rows_.firstPairOf(source);
    for (int32_t high = min(rows_.firstPairOf(source + 1), call_.plan.maxRecvTokens); low < high;) {
      const int32_t middle = low + (high - low) / 2;
      const int32_t found = call_.plan.recvLinkIndices[middle];
      if (found == index) return middle;
      if (found < index) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    const Post nothing = rings_.announcement(source, item, false);
    block_.post(nothing.to, nothing.value);
    return -1;
  }

  // Queues the sum of our rows for one tile of one of `source`'s tokens.
  __device__ __forceinline__ void stage(int source, uint32_t item, int32_t pair) const {
    const uint32_t tile = item % block_.byTiles();
    const bool rankMajor = call_.plan.layout == epcclRankMajor;
    const bool weightsRow = block_.isGeneral() && rows_.hasFlag(EPCCL_WEIGHTED | EPCCL_TOKEN_WEIGHTS);
    const auto* rows = static_cast<const std::byte*>(call_.in.rows);
    std::byte* record = rings_.record(source, item);
    Terms terms;
    bool hasRow = false;
    bool hasWeights = true;
    float rowWeight = weightsRow ? -0.0F : 1.0F;
    block_.forEachRound(topk(), [&](int round, int slot) {
      CombineRows::Slot ours = rows_.slotOf(pair, slot);
      if (block_.isGeneral() && rows_.hasFlag(EPCCL_TOKEN_WEIGHTS))
        hasWeights &= rows_.awaitWeight(source, pair, slot, ours);
      if (carriesGrads() && tile == 0 && slot < topk()) {
        reinterpret_cast<float*>(record)[slot] =
            ours.row >= 0
                ? call_.in.weightGrads[rankMajor ? static_cast<uint32_t>(pair) * topk() + slot : ours.row]
                : 0.0F;
      }
      if (!rankMajor)
        return terms.add(kFirstSlotRound + round, ours.row >= 0,
                         {rows + rows_.offsetOf(ours.row, tile), ours.weight});
      // One row stands for all its slots.
      const uint32_t lanes = ballot(ours.row >= 0);
      hasRow |= lanes != 0;
      if (weightsRow) forEachLane(lanes, [&](int lane) { rowWeight += fromLane(ours.weight, lane); });
    });
    if (!hasWeights) return;
    if (hasRow) terms.add(kFirstSlotRound, laneId() == 0, {rows + rows_.offsetOf(pair, tile), rowWeight});
    pushForRing(terms, tile, record, rings_.announcement(source, item));
  }

  __device__ __forceinline__ void relay(Worker worker) const {
    streams(worker).drain(
        block_, false, FromTheStart{},
        [&](int source) { return links_.relaysFor(source) ? rows_.linkItemsOf(source) : 0; },
        [&](int source, uint32_t item) {
          for (int member = 0; member < links_.members(); ++member) {
            if (!isReady(heardFrom(member, source, item), block_.step(), item)) return false;
          }
          return links_.hasRoom(source, item);
        },
        [&](uint32_t lanes, int source, uint32_t item) {
          forEachLane(lanes, [&](int lane) { sumGroup(fromLane(source, lane), fromLane(item, lane)); });
        });
  }

  __device__ uint64_t heardFrom(int member, int source, uint32_t item) const {
    return block_.acquire(links_.relayed(source, member, rings_.slotFor(item)));
  }

  // Queues the sum of our group's sums for one of the items of `source`.
  __device__ __forceinline__ void sumGroup(int source, uint32_t item) const {
    const uint32_t tile = item % block_.byTiles();
    const uint32_t ringSlot = rings_.slotFor(item);
    std::byte* record = links_.outbound(block_.link(source).relayShare, item);
    Terms terms;
    uint32_t grads[kSlotRounds] = {};  // one member has a slot's, and the others +0
#pragma unroll
    for (int round = 0; round < Terms::kRounds; ++round) {
      const int member = round * kLanes + laneId();
      const bool exists = member < links_.members();
      const bool hasTerm = exists && cellOf(heardFrom(member, source, item)) != 0;
      const int peer = exists ? links_.memberRank(member) : block_.rank();
      const std::byte* theirs = block_.ringOf(peer) + tiling_.pairCell(source, ringSlot);
      const SignalAddress credit =
          SignalAddress::of(peer, block_.map().credit(block_.step(), source, ringSlot));
      if (exists && !hasTerm) block_.post(credit, item);
      terms.add(round, hasTerm, {theirs + tiling_.dataOffset, 1.0F, credit, item});
      if (!carriesGrads() || tile != 0) continue;
      forEachLane(ballot(hasTerm), [&](int lane) {
        const auto* prefix = reinterpret_cast<const uint32_t*>(fromLane(theirs, lane));
        block_.forEachRound(topk(), [&](int slotRound, int slot) {
          if (slot < topk()) grads[slotRound] |= loadRelaxed(prefix + slot);
        });
      });
    }
    block_.forEachRound(topk(), [&](int round, int slot) {
      if (carriesGrads() && tile == 0 && slot < topk())
        reinterpret_cast<uint32_t*>(record)[slot] = grads[round];
    });
    const uint32_t linkCell = links_.slotFor(item);
    pushForRing(terms, tile, record, {block_.readyAt(source, linkCell), readyValue(item, linkCell)});
  }

  // Whose sum holds one of our slots: its rank's, or its link's.
  struct Sum {
    int sender;
    int32_t index;  // among that sender's
    bool isLast;    // this slot stands for it
  };

  __device__ __forceinline__ Sum sumOf(const SlotRoute& route, uint32_t token, int slot) const {
    const int peer = rankOf(route.target);
    if (peer < 0 || !block_.isRemote(peer)) return {peer, route.pairIndex, route.isLast != 0};
    // Only the link's last slot has its index.
    const int via = block_.link(peer).via;
    const uint32_t first = token * topk();
    int last = slot;
    while (carriesGrads() && (call_.plan.linkIndices[first + last] < 0 ||
                              block_.link(rankOf(call_.plan.routes[first + last].target)).via != via))
      ++last;
    const int32_t index = call_.plan.linkIndices[first + last];
    return {via, index, last == slot && index >= 0};
  }

  // Whether `sender` has been evicted, which spoils the call if it had joined.
  __device__ bool goesWithout(int sender) const {
    if (!block_.isEvicted(sender)) return false;
    if (!RollCall::isAbsent(block_, sender)) block_.noteLoss(sender);
    return true;
  }

  // Queues the final sum for one tile of one of our tokens.
  __device__ __forceinline__ bool collect(uint32_t token, uint32_t tile, RowCounts& counts) const {
    const uint64_t offset = rows_.offsetOf(token, tile);
    const Job blank = blankJob(tile, static_cast<std::byte*>(call_.out.rows) + offset, kJobReads);
    Terms terms;
    const auto* bias =
        static_cast<const std::byte*>(laneId() == 0 ? call_.out.biases[0] : call_.out.biases[1]);
    const bool addsBias = laneId() < 2 && bias != nullptr;
    if (block_.isGeneral()) terms.add(kBiasRound, addsBias, {addsBias ? bias + offset : nullptr});

    Sum sums[kSlotRounds] = {};
    bool arrived = true;
    block_.forEachRound(topk(), [&](int round, int slot) {
      const SlotRoute route =
          slot < topk() ? call_.plan.routes[token * topk() + slot] : SlotRoute{kUnrouted, 0, 0, 0};
      const Sum sum = sums[round] = sumOf(route, token, slot);
      const uint32_t item = sum.index * tiling_.tiles + tile;
      const bool staged = sum.isLast && !rows_.isInPlaceAt(sum.sender);
      arrived =
          arrived && await(block_, staged, sum.sender, [&] { return rings_.hasArrived(sum.sender, item); });

      Terms::Term term{nullptr};
      const bool hasTerm = sum.isLast && !goesWithout(sum.sender);
      if (hasTerm && staged) {
        term = {rings_.recordFrom(sum.sender, item) + tiling_.dataOffset, 1.0F,
                rings_.creditFor(sum.sender, item), item};
      } else if (hasTerm) {
        term.from = rows_.inPlaceTile(route, tile);
      }
      const bool startsRow = term.from != nullptr && tile == 0;
      counts.peer += startsRow && sum.sender != block_.rank();
      counts.net += startsRow && block_.isRemote(sum.sender);
      if (term.from == nullptr) term.from = rows_.zeros();
      terms.add(kFirstSlotRound + round, sum.isLast, term);
    });
    if (!arrived) return false;

    if (block_.isGeneral() && call_.out.weightGrads != nullptr && tile == 0) {
      block_.forEachRound(topk(), [&](int round, int slot) {
        if (slot >= topk()) return;
        const Sum& sum = sums[round];
        float grad = 0.0F;
        if (sum.sender >= 0 && !goesWithout(sum.sender)) {
          grad = loadRelaxed(
              reinterpret_cast<const float*>(rings_.recordFrom(sum.sender, sum.index * tiling_.tiles)) +
              slot);
        }
        call_.out.weightGrads[token * topk() + slot] = grad;
      });
    }
    terms.push(pipeline_, blank, kJobLast);
    return true;
  }

  const Block& block_;
  const Pipeline& pipeline_;
  const CombineParams& params_;
  const CombineCall& call_;
  const Tiling& tiling_;
  const CombineRows& rows_;
  const PairRings rings_;
  const Links links_;
};

template <Variant kVariant>
__global__ void __launch_bounds__(kBlockThreads, 1)
    combineKernel(const __grid_constant__ CombineParams params) {
  const CombineCall& call = params.call;
  Block block(params.block, call.common, kVariant);
  const Pipeline pipeline(block, params.pipeline);
  const CombineRows rows(block, call, params.tables);
  const auto prepare = [&] {
    rows.readOffsets();
    pipeline.init();
  };
  if (block.enter(call.plan.state, prepare) && planIsUsable(block, call.plan, true, call.out.tokens)) {
    const Combiner combiner(block, pipeline, params, rows);
    rows.greet();
    pipeline.run([&](int sender, int senders) { combiner.send(sender, senders); },
                 [&](Readers readers) { combiner.read(readers); },
                 [&] { withFloats(call.in.type, [&]<class Row>(Row) { addTerms<Row>(pipeline); }); });
    rows.finish();
  }
  block.leave();
}

}  // namespace epccl::gpu
