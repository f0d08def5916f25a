#include "topology/cpu_quota.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "base/text.h"
#include "net/interface/sysfs.h"

namespace epccl::topology {
namespace {

// Without a limit the quota is "max" or -1.
std::optional<CpuQuota> quotaIn(const std::string& folder) {
  const std::string line = net::firstLineOf(folder + "/cpu.max") + " " +
                           net::firstLineOf(folder + "/cpu.cfs_quota_us") + " " +
                           net::firstLineOf(folder + "/cpu.cfs_period_us");
  const std::vector<std::string_view> words = split(line, ' ');
  struct stat status {};
  if (words.size() != 2 || stat(folder.c_str(), &status) != 0) return std::nullopt;
  const int64_t quota = parseInteger(words[0]).value_or(0);
  const int64_t period = parseInteger(words[1]).value_or(0);
  if (quota <= 0 || period <= 0) return std::nullopt;
  return CpuQuota{static_cast<double>(quota) / static_cast<double>(period), status.st_ino};
}

}  // namespace

std::optional<CpuQuota> cpuQuota(const std::string& root) {
  std::optional<CpuQuota> tightest;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {  // number:controllers:path
    const size_t first = line.find(':') + 1;
    const size_t second = line.find(':', first);
    if (second == std::string::npos) continue;
    const std::vector<std::string_view> controllers =
        split(std::string_view(line).substr(first, second - first), ',');
    if (!controllers.empty() && std::ranges::count(controllers, "cpu") == 0) continue;
    const std::string mount = root + (controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    for (std::filesystem::path path = line.substr(second + 1);; path = path.parent_path()) {
      const std::optional<CpuQuota> quota = quotaIn(mount + path.string());
      if (quota && (!tightest || quota->cores < tightest->cores)) tightest = quota;
      if (!path.has_relative_path()) break;
    }
  }
  return tightest;
}

}  // namespace epccl::topology
