#include "base/name_filter.h"

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/settings.h"
#include "base/text.h"

namespace epccl {
namespace {

bool takePrefix(std::string_view& text, char prefix) {
  text = trim(text);
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(1);
  return true;
}

}  // namespace

NameFilter::NameFilter(std::string_view list, std::string_view origin, bool lenient)
    : inverted_(takePrefix(list, '^')), exact_(takePrefix(list, '=')) {
  constexpr int kLargestPort = 255;
  for (const std::string_view item : split(list, ',')) {
    const size_t colon = item.find(':');
    Entry entry{std::string(trim(item.substr(0, colon))), kAnyPort};
    // Recent NCCL versions accept further fields after the port; they do not select anything.
    const std::string_view fields = colon == std::string_view::npos ? "" : item.substr(colon + 1);
    if (const std::string_view portText = trim(fields.substr(0, fields.find(':'))); !portText.empty()) {
      const std::optional<int64_t> port =
          lenient ? std::strtol(std::string(portText).c_str(), nullptr, 10) : parseInteger(portText);
      if (!port || (!lenient && (*port < 0 || *port > kLargestPort))) {
        fail(ncclInvalidArgument, "{}: \"{}\" is not of the form name or name:port", origin, item);
      }
      entry.port = static_cast<int>(*port);
    }
    if (entry.name.empty() && lenient) continue;
    if (entry.name.empty()) fail(ncclInvalidArgument, "{}: \"{}\" lacks a name", origin, item);
    entries_.push_back(std::move(entry));
  }
}

NameFilter NameFilter::ofSetting(std::string_view name) {
  return {settings::text(name), settings::describe(name), settings::isSetByTwin(name)};
}

bool NameFilter::admits(std::string_view name, int port) const {
  if (entries_.empty()) return true;
  const bool listed = std::any_of(entries_.begin(), entries_.end(), [&](const Entry& entry) {
    return (exact_ ? name == entry.name : name.starts_with(entry.name)) &&
           (entry.port == kAnyPort || port == kAnyPort || entry.port == port);
  });
  return listed != inverted_;
}

}  // namespace epccl
