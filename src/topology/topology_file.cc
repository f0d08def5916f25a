#include "topology/topology_file.h"

#include <fstream>
#include <sstream>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/text.h"

namespace epccl::topology {
namespace {

constexpr std::string_view kSetting = "EPCCL_TOPO_FILE";
constexpr const char* kUsualPath = "/var/run/nvidia-topologyd/virtualTopology.xml";

// The format is a subset of XML: elements, comments and quoted attributes, without text or escapes.
struct Tag {
  [[nodiscard]] std::string_view name() const { return text.substr(0, text.find_first_of(" \t\r\n/", 1)); }

  [[nodiscard]] std::string_view attribute(std::string_view wanted) const {
    for (std::string_view rest = text.substr(name().size());;) {
      const size_t open = rest.find_first_of("\"'");
      const size_t close = open != rest.npos ? rest.find(rest[open], open + 1) : open;
      if (close == rest.npos) fail(ncclInvalidArgument, "<{}> has no {}", text, wanted);
      if (trim(rest.substr(0, rest.find('='))) == wanted) return rest.substr(open + 1, close - open - 1);
      rest.remove_prefix(close + 1);
    }
  }

  std::string_view text;  // Between the brackets.
};

TopologyFile parseTopology(std::string_view rest) {
  TopologyFile file;
  Placement current{};
  int elements = 0;
  for (size_t start = 0; (start = rest.find('<')) != rest.npos;) {
    rest.remove_prefix(start + 1);
    const size_t end = rest.find(rest.starts_with("!--") ? "-->" : ">");
    if (end == rest.npos) fail(ncclInvalidArgument, "it ends within a tag");
    const Tag tag{rest.substr(0, end)};
    rest.remove_prefix(end);

    const bool isCpu = tag.name() == "cpu";
    const bool opens = isCpu || tag.name() == "pci";
    const bool closes = opens ? tag.text.ends_with('/') : tag.name() == "/cpu" || tag.name() == "/pci";
    if ((opens || closes) && isCpu != current.path.empty())
      fail(ncclInvalidArgument, "<{}> is out of place", tag.text);
    if (opens) current.path.push_back(++elements);
    if (isCpu) current.numaNode = static_cast<unsigned>(parseInteger(tag.attribute("numaid")).value_or(-1));
    if (opens && !isCpu) file[lowerCase(tag.attribute("busid"))] = current;
    if (closes) current.path.pop_back();
  }
  if (!current.path.empty()) fail(ncclInvalidArgument, "it ends within a <cpu>");
  if (file.empty()) fail(ncclInvalidArgument, "it places no PCI device");
  return file;
}

}  // namespace

TopologyFile readTopologyFile() {
  const bool isNamed = settings::isSet(kSetting);
  const std::ifstream stream(isNamed ? settings::text(kSetting) : kUsualPath);
  if (!stream && !isNamed) return {};
  try {
    if (!stream) failErrno("cannot open it");
    std::ostringstream text;
    text << stream.rdbuf();
    return parseTopology(text.str());
  } catch (const Error& error) {
    const std::string complaint = fmt::format(
        "{} is no topology file: {}", isNamed ? settings::describe(kSetting) : kUsualPath, error.what());
    if (isNamed && !settings::isSetByTwin(kSetting)) throw Error(ncclInvalidArgument, complaint);
    logWarnOnce(complaint + "; without it, GPUs may be given NICs that are far from them");
    return {};
  }
}

}  // namespace epccl::topology
