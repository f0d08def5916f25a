#include "base/log.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <climits>
#include <cstdio>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/settings.h"
#include "epccl.h"

namespace epccl {
namespace {

std::atomic<LogSink> customSink{nullptr};

LogLevel configuredLevel() {
  try {
    const std::string level = settings::choice("EPCCL_DEBUG");
    if (level == "trace") return LogLevel::kTrace;
    if (level == "info") return LogLevel::kInfo;
    if (level == "warn") return LogLevel::kWarn;
    return level == "version" ? LogLevel::kVersion : LogLevel::kNone;
  } catch (const Error&) {
    return LogLevel::kWarn;  // settings::checkAll reports the bad value, and that report must be seen.
  }
}

void writeToStandardError(LogLevel level, const std::string& message) {
  constexpr std::array kLabels{"", "VERSION", "WARN", "INFO", "TRACE"};
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size() - 1);
  // One write per line keeps the lines of different ranks apart.
  const std::string line = fmt::format("{}:{}:{} EPCCL {} {}\n", host.data(), getpid(), gettid(),
                                       kLabels.at(static_cast<size_t>(level)), message);
  (void)std::fputs(line.c_str(), stderr);
}

}  // namespace

void setLogSink(LogSink sink) noexcept { customSink.store(sink); }

// The default level, which shows warnings, must be silent while all is well.
void logVersion() noexcept {
  constexpr std::array kParts{EPCCL_MAJOR, EPCCL_MINOR, EPCCL_PATCH};
  detail::log(configuredLevel() == LogLevel::kVersion ? LogLevel::kVersion : LogLevel::kInfo,
              "epccl {}.{}.{}", fmt::make_format_args(kParts[0], kParts[1], kParts[2]));
}

void logWarnOnce(const std::string& message) noexcept {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::lock_guard lock(mutex);
  if (said.insert(message).second) logWarn("{}", message);
}

void detail::log(LogLevel level, fmt::string_view format, fmt::format_args args) noexcept {
  try {
    if (const LogSink sink = customSink.load()) {
      sink(level, fmt::vformat(format, args).c_str());
    } else if (level <= configuredLevel()) {
      writeToStandardError(level, fmt::vformat(format, args));
    }
  } catch (const std::exception&) {
    (void)std::fputs("EPCCL WARN a log message could not be formatted\n", stderr);
  }
}

}  // namespace epccl
