#include "base/nccl_conf.h"

#include <cstdlib>
#include <fstream>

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

std::string userFile() {
  if (const char* named = std::getenv("NCCL_CONF_FILE"); named != nullptr && *named != 0) return named;
  const char* home = std::getenv("HOME");
  return home != nullptr ? std::string(home) + "/.nccl.conf" : "";
}

}  // namespace

std::optional<std::string> configuredValue(std::string_view name, const char* systemFile) {
  if (const char* value = std::getenv(std::string(name).c_str())) return value;
  std::optional<std::string> value = valueIn(userFile(), name);
  return value ? value : valueIn(systemFile, name);
}

}  // namespace epccl
