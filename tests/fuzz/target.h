// A fuzz target takes any bytes. It may reject them with an epccl::Error; any other exception is a fault.
#pragma once

#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "bootstrap/frames.h"

#define EXPECT(condition) \
  if (!(condition)) throw std::logic_error(__FILE__ ": false: " #condition)

namespace epccl::fuzz {

using bootstrap::toBytes;
using Seeds = std::vector<std::string>;

template <class T>
T padded(std::string_view bytes) {
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

template <class Event>
std::vector<Event> eventsIn(std::string_view bytes) {
  std::vector<Event> events;
  for (size_t at = 0; at < bytes.size(); at += sizeof(Event))
    events.push_back(padded<Event>(bytes.substr(at)));
  return events;
}

// The first byte of an input chooses one of its target's parsers.
struct Parser {
  const char* name;
  void (*run)(std::string_view bytes);
  Seeds (*seeds)();                            // which it accepts
  Seeds (*flawed)() = [] { return Seeds{}; };  // which it must reject
};

struct Target {
  const char* name;
  std::span<const Parser> parsers;
};

extern const Target kText;  // what people type
extern const Target kWire;  // ids, handles, the bootstrap and TCP connections
extern const Target kProxy;
extern const Target kVerbs;

}  // namespace epccl::fuzz
