#include "base/nccl_conf.h"

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <vector>

namespace epccl {
namespace {

// A line is NAME=value and nothing else: NCCL knows no spaces, quotes or `export`.
std::optional<std::string> valueIn(const std::string& path, std::string_view name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.ends_with('\r')) line.pop_back();
    if (line.find('=') == name.size() && line.starts_with(name)) return line.substr(name.size() + 1);
  }
  return std::nullopt;
}

std::array<char, PATH_MAX> accountsFile() {
  passwd account{};
  passwd* found = nullptr;
  std::vector<char> texts(1 << 16);
  getpwuid_r(getuid(), &account, texts.data(), texts.size(), &found);
  std::array<char, PATH_MAX> path{};
  if (found != nullptr) (std::string(found->pw_dir) + "/.nccl.conf").copy(path.data(), path.size() - 1);
  return path;
}

}  // namespace

NcclFiles NcclFiles::usual() {
  // Not on the heap: threads may read settings while the process exits, and NCCL unloads the plugin.
  static const auto kAccountsFile = accountsFile();
  const char* home = std::getenv("HOME");
  const std::string inHome = home != nullptr ? std::string(home) + "/.nccl.conf" : "";
  return {access(inHome.c_str(), R_OK) == 0 ? inHome : kAccountsFile.data(), "/etc/nccl.conf"};
}

std::optional<std::string> configuredValue(std::string_view name, const NcclFiles& files) {
  if (const char* value = std::getenv(std::string(name).c_str())) return value;
  const char* named = std::getenv("NCCL_CONF_FILE");
  std::optional<std::string> value = valueIn(named != nullptr && *named != 0 ? named : files.user, name);
  return value ? value : valueIn(files.system, name);
}

}  // namespace epccl
