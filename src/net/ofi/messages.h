// What endpoints send each other besides writes, in fragments that may arrive in any order.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace epccl::net::ofi {

struct FragmentHeader {
  enum Kind : uint32_t {
    kControl = 1,
    kTags  // Of puts that have been delivered.
  };

  uint64_t secret;  // The receiver's, since anyone may send to an endpoint.
  int32_t rank;
  Kind kind;
  uint32_t message;  // A number that its fragments share.
  uint32_t offset;
  uint32_t messageBytes;
  uint32_t unused;
};

// Within EFA's MTU, which limits a send on its direct path.
struct alignas(4096) Fragment {
  static constexpr size_t kMostBytes = 4096 - sizeof(FragmentHeader);

  FragmentHeader header;
  std::array<char, kMostBytes> bytes;
};

// One peer's messages of which some fragments have come.
class Reassembly {
 public:
  // Gives the message that this fragment ends, until the next call. Throws if it is malformed.
  std::optional<std::string_view> take(const FragmentHeader& header, std::string_view bytes);

 private:
  struct Partial {
    std::string bytes;
    uint32_t seen = 0;  // A bit for each fragment.
  };

  std::map<uint32_t, Partial> partials_;
  std::string whole_;
};

}  // namespace epccl::net::ofi
