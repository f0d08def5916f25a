// A relay's role in dispatch: it stages again, where its group can read them, the records that its links
// bring.
#pragma once

#include "gpu/pipelined/pipeline.cuh"
#include "gpu/rows/delivery.cuh"

namespace epccl::gpu {

class DispatchRelay {
 public:
  __device__ DispatchRelay(const DispatchChannel& channel, const Pipeline& pipeline, const Delivery& delivery)
      : step_(channel.step()),
        channel_(channel),
        pipeline_(pipeline),
        delivery_(delivery),
        links_(step_, LinkEnd::kExperts),
        ring_(step_) {}

  // Of the jobs that fill a cell, whether this is a relay's, whose tile is in its final format.
  __device__ static bool owns(const Channel& channel, const Job& job) {
    return channel.hasRelays() && (job.flags & kJobCredits) != 0;
  }

  // One relay warp.
  __device__ __forceinline__ void run(Worker worker) const {
    RowCounts rows;
    pipeline_.cursors(worker).drain(
        step_, true, FromTheStart{}, [&](int source) { return channel_.relayedItems(source); },
        [&](int source, uint32_t item) {
          return ring_.reserve(source, item) && links_.poll(source, item).hasCome;
        },
        [&](uint32_t lanes, int source, uint32_t item) {
          rows.net += (lanes >> laneId() & 1) != 0 && item % step_.byTiles() == 0;
          forEachLane(lanes, [&](int lane) { restage(fromLane(source, lane), fromLane(item, lane)); });
        });
    channel_.publish(rows);
  }

 private:
  // This warp copies what precedes the data, since it must read the targets anyway.
  __device__ __forceinline__ void restage(int source, uint32_t item) const {
    const uint32_t dataOffset = step_.tiling().dataOffset;
    const std::byte* from = links_.inbound(source, item);
    std::byte* to = ring_.outbound(source, item);
    for (uint32_t offset = laneId() * kVectorBytes; offset < dataOffset; offset += kLanes * kVectorBytes) {
      *reinterpret_cast<uint4*>(to + offset) = *reinterpret_cast<const uint4*>(from + offset);
    }
    __syncwarp();

    Job job{};
    job.flags = kJobCredits | kJobCommits;
    job.bytes = delivery_.recordBytes(item) - dataOffset;
    job.credit = links_.release(source, item);
    job.item = item;
    job.from = from + dataOffset;
    job.to = to + dataOffset;
    job.commit = pipeline_.reserveCommit([&](int /*round*/, int member) {
      const RelayGroup group(step_);
      if (member >= group.members()) return PendingSignal::none();
      const int reader = group.memberRank(member);
      bool isWanted = false;
      for (uint32_t slot = 0; slot < step_.call().fields[kFieldTopk]; ++slot) {
        isWanted |= rankOf(reinterpret_cast<const RecordSlot*>(to)[slot].target) == reader;
      }
      return ring_.commit(reader, source, item, isWanted);
    });
    pipeline_.push(1, job);
  }

  const StepContext& step_;
  const DispatchChannel& channel_;
  const Pipeline& pipeline_;
  const Delivery& delivery_;
  const LinkRings links_;
  const RelayRing ring_;
};

}  // namespace epccl::gpu
