#include "base/text.h"

#include <algorithm>
#include <array>

#include "base/name_filter.h"
#include "base/settings.h"
#include "fuzz/target.h"

namespace epccl::fuzz {
namespace {

std::string shouted(std::string_view text) {
  std::string loud(text);
  std::transform(loud.begin(), loud.end(), loud.begin(),
                 [](char c) { return c >= 'a' && c <= 'z' ? c - 'a' + 'A' : c; });
  return " " + loud + "\t";
}

void readValue(std::string_view text) {
  const std::string loud = shouted(text);
  EXPECT(parseFlag(text) == parseFlag(loud) && parseInteger(text) == parseInteger(loud));
  EXPECT(parseBytes(text) == parseBytes(loud) && parseSeconds(text) == parseSeconds(loud));
  if (const auto number = parseInteger(text)) EXPECT(parseInteger(std::to_string(*number)) == number);
  if (const auto bytes = parseBytes(text)) EXPECT(*bytes >= 0 && parseBytes(std::to_string(*bytes)) == bytes);
  if (const auto seconds = parseSeconds(text)) EXPECT(*seconds >= 0);
}

// A byte that chooses the variable, and its value.
void readSetting(std::string_view bytes) {
  if (bytes.empty()) return;
  const char* name = settings::table()[static_cast<uint8_t>(bytes[0]) % settings::table().size()].name;
  // Not setenv, which keeps every value for good.
  std::string assignment = name + ("=" + std::string(bytes.substr(1)));
  putenv(assignment.data());
  std::string complaint;
  try {
    settings::checkAll();
  } catch (const Error& error) {
    complaint = error.what();
  }
  unsetenv(name);
  EXPECT(complaint.empty() || complaint.starts_with(name));
  if (!complaint.empty()) throw Error(ncclInvalidArgument, complaint);
}

Seeds defaultSettings() {
  Seeds seeds;
  for (const settings::Setting& setting : settings::table()) {
    seeds.push_back(static_cast<char>(seeds.size()) + std::string(setting.fallback));
  }
  return seeds;
}

void readList(std::string_view list) {
  const NameFilter filter(list, "the list");
  if (trim(list).starts_with('^')) return;
  const NameFilter opposite("^" + std::string(list), "the list");
  const bool empty = filter.admits("") && opposite.admits("");
  for (const std::string_view name : {"mlx5_0", "eth0", "lo"}) {
    for (const int port : {1, 2}) EXPECT(empty || filter.admits(name, port) != opposite.admits(name, port));
  }
}

constexpr std::array kTextParsers{
    Parser{"values", readValue,
           [] { return Seeds{"yes", "-12", "0x6a", "1.5 GiB", "64M", "250ms", "1e3h"}; }},
    Parser{"settings", readSetting, defaultSettings},
    Parser{"device lists", readList, [] {
             return Seeds{"mlx5", "=mlx5_0:1,mlx5_1:2:0", "^docker, lo", "^=eth0"};
           }}};

}  // namespace

const Target kText{"text", kTextParsers};

}  // namespace epccl::fuzz
