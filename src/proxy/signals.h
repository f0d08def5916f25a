#pragma once

#include <atomic>
#include <optional>

#include "protocol/proxy_channel.h"

namespace epccl::proxy {

// The proxy's side of a proxy channel's signals.
class ProxySignals {
 public:
  // Starts every signal as expired.
  ProxySignals(const ProxyMap& layout, std::byte* memory, uint32_t firstStep)
      : memory_(memory), signals_((layout.bytes() - WorkspaceMap::kSignalsOffset) / sizeof(Signal)) {
    for (uint32_t index = 0; index < signals_; ++index) {
      signal(WorkspaceMap::signal(index)).word = expiredWord(firstStep);
    }
  }

  [[nodiscard]] uint64_t load(uint32_t offset) const { return at(offset).load(std::memory_order_acquire); }

  [[nodiscard]] std::optional<uint32_t> valueAt(uint32_t offset, uint32_t step) const {
    const uint64_t word = load(offset);
    return stepOf(word) == step ? std::optional(valueOf(word)) : std::nullopt;
  }

  void post(uint32_t offset, uint32_t step, uint32_t value) const {
    at(offset).store(signalWord(step, value), std::memory_order_release);
  }

  // Once a step.
  void scrub(uint32_t step) {
    for (uint32_t done = 0; done < kScrubbedPerStep; ++done, scrubbed_ = (scrubbed_ + 1) % signals_) {
      const std::atomic_ref word = at(WorkspaceMap::signal(scrubbed_));
      uint64_t seen = word.load(std::memory_order_relaxed);
      if (isAncient(seen, step)) word.compare_exchange_strong(seen, expiredWord(step));
    }
  }

 private:
  [[nodiscard]] Signal& signal(uint32_t offset) const { return *reinterpret_cast<Signal*>(memory_ + offset); }
  [[nodiscard]] std::atomic_ref<uint64_t> at(uint32_t offset) const {
    return std::atomic_ref(signal(offset).word);
  }

  std::byte* memory_;
  uint32_t signals_;
  uint32_t scrubbed_ = 0;
};

}  // namespace epccl::proxy
