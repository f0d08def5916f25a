#include "net/interface/sysfs.h"

#include <fnmatch.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <fstream>

namespace epccl::net {

std::string pciPathOf(const std::string& deviceLink) {
  std::array<char, PATH_MAX> path{};
  if (realpath(deviceLink.c_str(), path.data()) == nullptr) return {};
  const std::string busId(busIdOf(path.data()));
  return fnmatch("????*:??:??.?", busId.c_str(), 0) == 0 ? path.data() : "";
}

std::string_view busIdOf(std::string_view pciPath) { return pciPath.substr(pciPath.rfind('/') + 1); }

std::string firstLineOf(const std::string& path) {
  std::ifstream file(path);
  std::string line;
  std::getline(file, line);
  return line;
}

}  // namespace epccl::net
