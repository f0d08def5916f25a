// Dispatch at the destination: each record is pulled once, from its source's ring or from a link or a relay.
#pragma once

#include "gpu/channel/cursors.cuh"
#include "gpu/rows/delivery.cuh"

namespace epccl::gpu {

class DispatchReceiver {
 public:
  __device__ DispatchReceiver(const Block& block, const Pipeline& pipeline, const OutputLayout& layout,
                              const Delivery& delivery)
      : block_(block),
        pipeline_(pipeline),
        tiling_(block.call().tiling),
        layout_(layout),
        delivery_(delivery),
        links_(block) {}

  // One reader warp queues records as they are announced.
  __device__ __forceinline__ void pull(Worker worker, uint32_t* cursors) const {
    const bool keepsRowsTogether = delivery_.needsRowsTogether();
    uint64_t ready = 0;
    uint32_t peerRows = 0;
    uint32_t netRows = 0;
    Streams{worker, cursors, keepsRowsTogether}.drain(
        block_, true, FromTheStart{}, [&](int source) { return layout_.tokensFrom(source) * tiling_.tiles; },
        [&](int source, uint32_t item) {
          if (comesByLink(source)) return links_.hasArrived(source, item);
          const uint32_t entry = block_.isRemote(source) ? links_.slotFor(item) : item;
          ready = block_.acquire(block_.map().ready(block_.step(), source, entry));
          return isReady(ready, block_.step(), item);
        },
        [&](uint32_t lanes, int source, uint32_t item) {
          bool isDue = (lanes >> laneId() & 1) != 0;
          Job job = jobFor(source, item, ready);
          if (block_.isRelayed()) {
            // A relay announces the records of the whole group, and says which are ours.
            if (isDue && block_.isRemote(source) && cellOf(ready) == 0) {
              block_.post(job.credit, item);
              isDue = false;
            }
            lanes = ballot(isDue);
            if (lanes == 0) return;
          }
          if (keepsRowsTogether) {
            job.flags |= kJobPinned;
            job.mover = laneId() % kMoverWarps;
          }
          const bool startsRow = isDue && item % block_.byTiles() == 0;
          peerRows += startsRow && source != block_.rank();
          netRows += startsRow && comesByLink(source);
          pipeline_.push(lanes, job);
        });
    countRows(block_, peerRows, netRows);
  }

  // One relay warp stages again, where its group can read them, the records that its links bring.
  __device__ __forceinline__ void relay(Worker worker, uint32_t* cursors) const {
    uint32_t netRows = 0;
    Streams{worker, cursors, false}.drain(
        block_, true, FromTheStart{},
        [&](int source) { return links_.relaysFor(source) ? layout_.tokensFrom(source) * tiling_.tiles : 0; },
        [&](int source, uint32_t item) {
          return groupHasRead(source, item) && links_.hasArrived(source, item);
        },
        [&](uint32_t lanes, int source, uint32_t item) {
          netRows += (lanes >> laneId() & 1) != 0 && item % block_.byTiles() == 0;
          forEachLane(lanes, [&](int lane) { restage(fromLane(source, lane), fromLane(item, lane)); });
        });
    countRows(block_, 0, netRows);
  }

 private:
  __device__ bool comesByLink(int source) const { return !block_.isRelayed() && block_.isRemote(source); }

  __device__ __forceinline__ Job jobFor(int source, uint32_t item, uint64_t ready) const {
    Job job{};
    job.flags = kJobReads | kJobCredits | kJobShared;
    job.bytes = delivery_.recordBytes(item);
    job.source = source;
    job.item = item;
    if (!block_.isRemote(source)) {
      job.credit = block_.creditAt(source, item);
      job.from = block_.ringOf(source) + uint64_t{cellOf(ready)} * tiling_.recordBytes;
    } else if (block_.isRelayed()) {
      job.credit = links_.atRelay(source, links_.slotFor(item));
      job.from = links_.relayRecord(source, item);
    } else {
      job.credit = block_.creditAt(source, links_.slotFor(item));
      job.from = links_.inbound(block_.link(source).relayShare, item);
    }
    return job;
  }

  // What `item` would overwrite in the relay ring.
  __device__ bool groupHasRead(int source, uint32_t item) const {
    for (int member = 0; item >= links_.depth() && member < links_.members(); ++member) {
      const uint64_t credit = block_.acquire(links_.relayed(source, member, links_.slotFor(item)));
      if (!isCredited(credit, block_.step(), item - links_.depth())) return false;
    }
    return true;
  }

  // This warp copies what precedes the data, since it must read the targets anyway.
  __device__ __forceinline__ void restage(int source, uint32_t item) const {
    const std::byte* from = links_.inbound(block_.link(source).relayShare, item);
    std::byte* to = links_.relayRecord(source, item);
    for (uint32_t offset = laneId() * kVectorBytes; offset < tiling_.dataOffset;
         offset += kLanes * kVectorBytes) {
      *reinterpret_cast<uint4*>(to + offset) = *reinterpret_cast<const uint4*>(from + offset);
    }
    __syncwarp();

    const uint32_t slot = links_.slotFor(item);
    Job job{};
    job.flags = kJobCredits | kJobNotifies;
    job.bytes = delivery_.recordBytes(item) - tiling_.dataOffset;
    job.credit = block_.creditAt(source, slot);
    job.item = item;
    job.from = from + tiling_.dataOffset;
    job.to = to + tiling_.dataOffset;
    job.notice = pipeline_.reserveNotice([&](int member) {
      if (member >= links_.members()) return Post::none();
      const int reader = links_.memberRank(member);
      bool isWanted = false;
      for (uint32_t index = 0; index < block_.call().fields[kFieldTopk]; ++index) {
        isWanted |= rankOf(reinterpret_cast<const RecordSlot*>(to)[index].target) == reader;
      }
      return Post{SignalAddress::of(reader, block_.map().ready(block_.step(), source, slot)),
                  readyValue(item, isWanted)};
    });
    pipeline_.push(1, job);
  }

  const Block& block_;
  const Pipeline& pipeline_;
  const Tiling& tiling_;
  const OutputLayout& layout_;
  const Delivery& delivery_;
  const Links links_;
};

}  // namespace epccl::gpu
