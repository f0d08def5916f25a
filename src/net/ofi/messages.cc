#include "net/ofi/messages.h"

#include <bit>

#include "base/error.h"
#include "net/interface/rma.h"

namespace epccl::net::ofi {

std::optional<std::string_view> Reassembly::take(const FragmentHeader& header, std::string_view bytes) {
  constexpr size_t kEach = Fragment::kMostBytes;
  static_assert(kLargestControlMessage / kEach < 32);
  const auto require = [](bool holds) {
    if (!holds) fail(ncclRemoteError, "it sent a malformed message");
  };
  require(header.messageBytes <= kLargestControlMessage && header.offset % kEach == 0 &&
          header.offset <= header.messageBytes &&
          bytes.size() == std::min<size_t>(header.messageBytes - header.offset, kEach));
  if (bytes.size() == header.messageBytes) return bytes;

  Partial& partial =
      partials_.try_emplace(header.message, Partial{std::string(header.messageBytes, '\0')}).first->second;
  const uint32_t bit = 1U << header.offset / kEach;
  require(!bytes.empty() && partial.bytes.size() == header.messageBytes && (partial.seen & bit) == 0);
  bytes.copy(partial.bytes.data() + header.offset, bytes.size());
  partial.seen |= bit;
  if (std::popcount(partial.seen) * kEach < header.messageBytes) return std::nullopt;
  whole_ = std::move(partials_.extract(header.message).mapped().bytes);
  return whole_;
}

}  // namespace epccl::net::ofi
