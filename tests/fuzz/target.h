// A fuzz target takes any bytes. It may refuse them with an epccl::Error; any other exception is a fault.
#pragma once

#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

#define EXPECT(condition) \
  if (!(condition)) throw std::logic_error(__FILE__ ": false: " #condition)

namespace epccl::fuzz {

// The first byte of an input chooses one of its target's parsers.
struct Parser {
  const char* name;
  void (*run)(std::string_view bytes);
  std::vector<std::string> (*seeds)();  // which it accepts
};

struct Target {
  const char* name;
  std::span<const Parser> parsers;
};

extern const Target kText;  // what people type
extern const Target kWire;  // what other processes send

}  // namespace epccl::fuzz
