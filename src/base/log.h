#pragma once

#include <fmt/core.h>

#include <string>

namespace epccl {

enum class LogLevel { kNone, kVersion, kWarn, kInfo, kTrace };

using LogSink = void (*)(LogLevel level, const char* message);

// Sends every message to `sink`, which does its own filtering. Null restores the default: standard error,
// filtered by EPCCL_DEBUG.
void setLogSink(LogSink sink) noexcept;

// At the level `version`, which logs nothing else, and from `info` up.
void logVersion() noexcept;

// For what holds of the whole process, which each of its communicators would otherwise repeat.
void logWarnOnce(const std::string& message) noexcept;

namespace detail {
void log(LogLevel level, fmt::string_view format, fmt::format_args args) noexcept;
}  // namespace detail

// These never throw, so destructors may call them. They read the environment: keep them off data paths.
template <typename... Args>
void logWarn(fmt::format_string<Args...> format, Args&&... args) noexcept {
  detail::log(LogLevel::kWarn, format, fmt::make_format_args(args...));
}

template <typename... Args>
void logInfo(fmt::format_string<Args...> format, Args&&... args) noexcept {
  detail::log(LogLevel::kInfo, format, fmt::make_format_args(args...));
}

template <typename... Args>
void logTrace(fmt::format_string<Args...> format, Args&&... args) noexcept {
  detail::log(LogLevel::kTrace, format, fmt::make_format_args(args...));
}

}  // namespace epccl
