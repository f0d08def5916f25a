#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace epccl {

// NCCL's syntax for lists of interfaces and NICs: [^][=]name[:port],... Names are prefixes, or exact after
// "="; "^" inverts the list; an empty list admits everything.
class NameFilter {
 public:
  // `origin` names the list in the error for a malformed one. A `lenient` list is never that: as in NCCL, an
  // entry without a name is passed over, and a port is whatever number its text begins with.
  NameFilter(std::string_view list, std::string_view origin, bool lenient = false);
  static NameFilter ofSetting(std::string_view name);

  [[nodiscard]] bool admits(std::string_view name, int port = kAnyPort) const;

 private:
  static constexpr int kAnyPort = -1;
  struct Entry {
    std::string name;
    int port;
  };

  std::vector<Entry> entries_;
  bool inverted_ = false;
  bool exact_ = false;
};

}  // namespace epccl
