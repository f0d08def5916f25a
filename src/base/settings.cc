#include "base/settings.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/log.h"
#include "base/nccl_conf.h"
#include "base/text.h"

namespace epccl::settings {
namespace {

const Setting* lookUp(std::string_view name) {
  const auto all = table();
  const auto found = std::find_if(all.begin(), all.end(), [&](const Setting& s) { return s.name == name; });
  return found == all.end() ? nullptr : &*found;
}

struct Value {
  const Setting& setting;
  const char* variable;
  std::string text;
  bool isSet;
  std::string doubt;  // Why `text` is not what a twin says.

  [[noreturn]] void reject(std::string_view expected) const {
    fail(ncclInvalidArgument, "{}=\"{}\" is not valid: expected {}", variable, text, expected);
  }
};

std::pair<std::string_view, std::string_view> rangeOf(const Setting& setting) {
  const std::string_view range = setting.allowed;
  const size_t dots = range.find("..");
  return {range.substr(0, dots), range.substr(dots + 2)};
}

bool isChoice(const Setting& setting, std::string_view word) {
  const std::vector<std::string_view> choices = split(setting.allowed, '|');
  return std::ranges::find(choices, word) != choices.end();
}

// NCCL reads a number as strtoll does, in any base and up to the first character that makes no sense.
Value fromTwin(const Setting& setting, const std::string& text) {
  Value value{setting, setting.ncclTwin, text, true};
  char* end = nullptr;
  const int64_t number = std::strtoll(text.c_str(), &end, 0);
  bool isClear = *end == 0;
  if (setting.kind == Kind::kFlag && !parseFlag(text)) {
    value.text = std::to_string(number != 0 ? 1 : 0);
  } else if (setting.kind == Kind::kInteger) {
    const auto [low, high] = rangeOf(setting);
    if (setting.saturates && number > parseInteger(high)) {
      value.text = std::string(high);
    } else if (number < parseInteger(low) || number > parseInteger(high)) {
      value.text = setting.fallback;
      isClear = false;
    } else {
      value.text = std::to_string(number);
    }
  } else if (setting.kind == Kind::kChoice && !isChoice(setting, lowerCase(text))) {
    value.text = setting.fallback;
    isClear = false;
  } else {
    return value;
  }
  if (!isClear) value.doubt = fmt::format("{}=\"{}\" is taken as {}", value.variable, text, value.text);
  return value;
}

Value read(std::string_view name) {
  const Setting* setting = lookUp(name);
  if (setting == nullptr) fail(ncclInternalError, "{} is not in the table of settings", name);
  const auto textOf = [](const char* variable) {
    return std::string(variable != nullptr ? trim(configuredValue(variable).value_or("")) : "");
  };
  if (std::string text = textOf(setting->name); !text.empty())
    return {*setting, setting->name, std::move(text), true};
  if (const std::string text = textOf(setting->ncclTwin); !text.empty()) return fromTwin(*setting, text);
  return {*setting, setting->name, setting->fallback, false};
}

Value read(std::string_view name, Kind kind) {
  Value value = read(name);
  if (value.setting.kind != kind) fail(ncclInternalError, "{} was read as the wrong kind of value", name);
  return value;
}

template <typename Number>
Number inRange(const Value& value, std::optional<Number> (*parse)(std::string_view), std::string_view what) {
  const auto [low, high] = rangeOf(value.setting);
  const std::optional<Number> number = parse(value.text);
  if (!number || number < parse(low) || number > parse(high)) {
    value.reject(fmt::format("{} from {} to {}", what, low, high));
  }
  return *number;
}

}  // namespace

bool flag(std::string_view name) {
  const Value value = read(name, Kind::kFlag);
  const std::optional<bool> on = parseFlag(value.text);
  if (!on) value.reject("1, true, on or yes, or 0, false, off or no");
  return *on;
}

int64_t integer(std::string_view name) {
  return inRange(read(name, Kind::kInteger), parseInteger, "a whole number");
}

size_t bytes(std::string_view name) {
  return static_cast<size_t>(inRange(read(name, Kind::kBytes), parseBytes, "a size such as 4096 or 64M,"));
}

double seconds(std::string_view name) { return inRange(read(name, Kind::kSeconds), parseSeconds, "seconds"); }

std::string choice(std::string_view name) {
  const Value value = read(name, Kind::kChoice);
  std::string word = lowerCase(value.text);
  if (!isChoice(value.setting, word)) value.reject(fmt::format("one of {}", value.setting.allowed));
  return word;
}

std::string text(std::string_view name) { return read(name, Kind::kText).text; }

std::string describe(std::string_view name) {
  const Value value = read(name);
  return fmt::format("{}={}", value.variable, value.text);
}

bool isSet(std::string_view name) { return read(name).isSet; }

bool isSetByTwin(std::string_view name) { return read(name).variable != name; }

std::vector<std::string> checkAll() {
  std::vector<std::string> doubts;
  for (const Setting& setting : table()) {
    switch (setting.kind) {
      case Kind::kFlag: flag(setting.name); break;
      case Kind::kInteger: integer(setting.name); break;
      case Kind::kBytes: bytes(setting.name); break;
      case Kind::kSeconds: seconds(setting.name); break;
      case Kind::kChoice: choice(setting.name); break;
      case Kind::kText: break;
    }
    if (const std::string doubt = read(setting.name).doubt; !doubt.empty())
      logWarnOnce(doubts.emplace_back(doubt));
  }
  return doubts;
}

int warnOfUnknownNames() {
  int unknown = 0;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view assignment = *entry;
    const std::string_view name = assignment.substr(0, assignment.find('='));
    // EPCCL_TEST_ names steer the test suite, and EPCCL_DEPS the build, which runs it.
    if (name.starts_with("EPCCL_TEST_") || name == "EPCCL_DEPS") continue;
    if (!name.starts_with("EPCCL_") || lookUp(name) != nullptr) continue;
    logWarn("{} is not a setting and has no effect; docs/settings.md lists them", name);
    ++unknown;
  }
  return unknown;
}

}  // namespace epccl::settings
