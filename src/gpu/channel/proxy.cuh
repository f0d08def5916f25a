// The channel to a rank on another node: link rings that the proxy carries over (protocol/proxy_channel.h).
#pragma once

#include "gpu/channel/peers.cuh"

namespace epccl::gpu {

// The words in host memory that the kernel and the proxy give each other.
class ProxyWords {
 public:
  __device__ explicit ProxyWords(const StepContext& step) : step_(step) {}

  __device__ ProxyMap map() const { return {step_.map()}; }
  __device__ uint64_t* at(uint32_t offset) const {
    return reinterpret_cast<uint64_t*>(step_.comm().proxySignals + offset);
  }
  __device__ void tell(uint32_t offset, uint32_t value) const {
    storeRelaxed(at(offset), signalWord(step_.number(), value));
  }
  __device__ bool hasTold(uint32_t offset) const { return isCurrent(step_, loadAcquire(at(offset))); }

  // One thread, with the headers.
  __device__ void describeCall(uint32_t counts) const {
    const Tiling& tiling = step_.tiling();
    const uint32_t words[kCallWords] = {tiling.recordBytes, tiling.linkDepth,
                                        static_cast<uint32_t>(tiling.path), counts,
                                        step_.call().operation() == Operation::kCombine};
#pragma unroll
    for (int word = 0; word < kCallWords; ++word) tell(map().call(step_.number(), word), words[word]);
  }

 private:
  const StepContext& step_;
};

// The rings of a link are numbered differently at its two ends (protocol/topology.h). A rank is at the
// tokens' end when it sends in dispatch or reads in combine. All-to-all goes as combine does.
enum class LinkEnd : bool { kTokens, kExperts };

class LinkRings {
 public:
  __device__ LinkRings(const StepContext& step, LinkEnd end) : step_(step), proxy_(step), end_(end) {}

  __device__ uint32_t depth() const { return step_.tiling().linkDepth; }
  __device__ uint32_t cellFor(uint32_t item) const { return item % depth(); }

  __device__ bool reserve(int peer, uint32_t item) const {
    return item < depth() ||
           exceeds(proxy_.map().credited(step_.number(), peer), peer, kCreditedCopy, item - depth());
  }
  __device__ std::byte* outbound(int peer, uint32_t item) const {
    return cellIn(proxy_.map().outbound(step_.number()), peer, item);
  }
  // The outbox stands in for the peer's workspace, and has a mailbox for each peer.
  __device__ PendingSignal commit(int peer, uint32_t item) const {
    return {SignalAddress::of(peer, step_.map().ready(step_.number(), peer, cellFor(item))),
            readyValue(item, cellFor(item))};
  }

  __device__ Arrival poll(int peer, uint32_t item) const {
    return {exceeds(proxy_.map().arrived(step_.number(), peer), peer, kArrivedCopy, item)};
  }
  __device__ const std::byte* inbound(int peer, uint32_t item, Arrival /*arrival*/ = {}) const {
    return cellIn(proxy_.map().inbound(step_.number()), peer, item);
  }
  __device__ SignalAddress release(int peer, uint32_t item) const {
    return SignalAddress::of(peer, step_.map().credit(step_.number(), peer, cellFor(item)));
  }

 private:
  enum Copy : int { kArrivedCopy = 0, kCreditedCopy = 2 };  // each is followed by its lock

  __device__ std::byte* cellIn(uint64_t bank, int peer, uint32_t item) const {
    const Link link = linkTo(step_, peer);
    const int share = end_ == LinkEnd::kTokens ? link.viaShare : link.relayShare;
    return step_.comm().linkRings + bank + step_.tiling().linkCell(share, cellFor(item));
  }

  // Whether one of the proxy's counts is above `least`. Reads of one host word queue up, a microsecond or
  // more each, so one thread at a time goes there and leaves a copy for the others.
  __device__ bool exceeds(uint32_t offset, int peer, Copy which, uint32_t least) const {
    const uint32_t number = step_.number();
    const auto suffices = [&](uint64_t word) { return stepOf(word) == number && valueOf(word) > least; };
    const uint32_t copy = step_.map().linkCopy(number, peer, which);
    const uint64_t known = loadAcquire(ownSignal(step_, copy));
    if (suffices(known)) return true;

    auto* lock = reinterpret_cast<unsigned long long*>(
        ownSignal(step_, step_.map().linkCopy(number, peer, which + 1)));
    const unsigned long long taken = signalWord(number, 1);
    if (loadRelaxed(lock) == taken || atomicExch(lock, taken) == taken) return false;
    const uint64_t fresh = loadAcquire(proxy_.at(offset));
    if (fresh != known && stepOf(fresh) == number) {
      fenceSystem();  // hands on what that load acquired
      postToSelf(step_, copy, valueOf(fresh));
    }
    atomicExch(lock, static_cast<unsigned long long>(signalWord(number, 0)));
    return suffices(fresh);
  }

  const StepContext& step_;
  const ProxyWords proxy_;
  LinkEnd end_;
};

}  // namespace epccl::gpu
