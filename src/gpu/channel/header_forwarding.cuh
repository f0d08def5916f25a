// Hands our group the headers and counts that the proxy has received from the ranks that we relay for.
#pragma once

#include "gpu/channel/relay.cuh"
#include "gpu/step/timeout.cuh"

namespace epccl::gpu {

class HeaderForwarder {
 public:
  // One of the warps that do so. It waits for all its sources at once, or a late one would make the others
  // look late.
  __device__ __noinline__ static void run(const StepContext step, Worker worker, uint32_t counts) {
    const HeaderForwarder forwarder(step);
    const ProxyWords& proxy = forwarder.proxy_;
    const auto sourceOf = [&](int bit) {
      return static_cast<int>((bit * kLanes + laneId()) * worker.count + worker.index);
    };
    uint32_t pending = 0;
    for (int bit = 0; sourceOf(bit) < step.ranks(); ++bit)
      pending |= forwarder.group_.relaysFor(sourceOf(bit)) ? 1U << bit : 0;
    for (SpinTimeout timeout;;) {
      int due = -1;
      for (uint32_t left = pending; left != 0 && due < 0; left &= left - 1) {
        const int source = sourceOf(firstLane(left));
        if (proxy.hasTold(proxy.map().header(step.number(), source, kFieldHigh))) due = source;
        if (due >= 0 || isEvicted(step, source)) pending &= ~(1U << firstLane(left));
      }
      const uint32_t lanes = ballot(due >= 0);
      __syncwarp();
      forEachLane(lanes, [&](int lane) { forwarder.forward(fromLane(due, lane), counts); });
      const uint32_t late = ballot(pending != 0);
      if (late == 0 || timeout.runsOut(step, late, pending != 0 ? sourceOf(firstLane(pending)) : -1)) return;
    }
  }

 private:
  __device__ explicit HeaderForwarder(const StepContext& step) : step_(step), proxy_(step), group_(step) {}

  // The whole warp. A source that disagrees on the call may have sent other words than we expect.
  __device__ void forward(int source, uint32_t counts) const {
    constexpr int kBatch = 4;  // loads from the host in flight
    const uint32_t number = step_.number();
    const int members = group_.members();
    const uint32_t each = kHeaderStride + counts;
    uint32_t difference = ~0U;  // our box's first field that is not as ours
    uint32_t theirs = 0;
#pragma unroll 1
    for (uint32_t first = laneId(); first < members * each; first += kBatch * kLanes) {
      uint64_t words[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int member = (first + i * kLanes) / each;
        const int word = (first + i * kLanes) % each;
        const int box = member == step_.comm().member
                            ? source
                            : step_.ranks() + relayPair(linkTo(step_, source), members, member);
        const bool exists = member < members && (word < kHeaderFields || word >= kHeaderStride);
        words[i] =
            exists ? loadRelaxed(proxy_.at(proxy_.map().header(number, box, word))) : expiredWord(number);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (stepOf(words[i]) != number) continue;
        const int member = (first + i * kLanes) / each;
        const int word = (first + i * kLanes) % each;
        Wire::post(step_, group_.memberRank(member),
                   word < kHeaderStride ? step_.map().header(number, source, word)
                                        : step_.map().count(number, source, word - kHeaderStride),
                   valueOf(words[i]));
        if (member == step_.comm().member && word < kHostFields &&
            valueOf(words[i]) != step_.state().fields[word]) {
          difference = word;
          theirs = valueOf(words[i]);
        }
      }
    }
    // Ranks that differ in their path send some headers where nobody looks, so a relay cannot wait for
    // all before it compares. With masking all go directly.
    if (difference == __reduce_min_sync(kAllLanes, difference) && difference != ~0U && !masksRanks(step_))
      failOnMismatch(step_, source, difference, step_.state().fields[difference], theirs);
  }

  const StepContext& step_;
  const ProxyWords proxy_;
  const RelayGroup group_;
};

}  // namespace epccl::gpu
