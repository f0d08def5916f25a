// Checks of what callers pass. Each throws ncclInvalidArgument with the argument's name, and costs nothing
// but comparisons while the argument is good.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/enum_number.h"
#include "base/error.h"
#include "engine/engine.h"

namespace epccl::api {

// Engines index tokens, slots, rows and items with 32 bits.
inline constexpr int64_t kMaxIndex = INT32_MAX;

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(ncclInvalidArgument, "{} is NULL", name);
  return *pointer;
}

// `why`, if given, says where a bound comes from.
void checkRange(int64_t value, int64_t least, int64_t most, const char* name, const char* why = nullptr);

template <class Enum>
void checkEnum(const Enum& value, Enum last, const char* name) {
  checkRange(numberIn(value), 0, last, name);
}

void checkFlags(unsigned flags, unsigned allowed);

int typeBytes(const ncclDataType_t& type, const char* name);
int idTypeBytes(const ncclDataType_t& type, const char* name);
bool isSummable(ncclDataType_t type);

// The size of a size-versioned struct, or of the part that this version knows, once it is found sound.
size_t knownBytes(const void* given, size_t ownBytes, const char* name);

// The caller's struct, with `defaults` for the fields that its version lacks.
template <class T>
T readStruct(const T* given, T defaults, const char* name) {
  std::memcpy(&defaults, given, knownBytes(given, sizeof(T), name));
  defaults.size = sizeof(T);
  return defaults;
}

template <class T>
void writeStruct(T* given, T value, const char* name) {
  const size_t bytes = knownBytes(given, sizeof(T), name);
  value.size = given->size;
  std::memcpy(given, &value, bytes);
}

void checkAddress(const void* pointer, const char* name, size_t alignment);

// Checks a call's buffers, and sets those that hold nothing for it to null, so that engines see no stray one.
class Buffers {
 public:
  Buffers(const Engine& engine, cudaStream_t stream) : engine_(engine), stream_(stream) {}

  template <class T>
  void need(T*& pointer, bool inUse, const char* name, size_t alignment = alignof(T)) const {
    if (inUse) {
      check(pointer, name, alignment);
    } else {
      pointer = nullptr;
    }
  }

  template <class T>
  void allow(T*& pointer, bool inUse, const char* name, size_t alignment = alignof(T)) const {
    need(pointer, inUse && pointer != nullptr, name, alignment);
  }

 private:
  void check(const void* pointer, const char* name, size_t alignment) const;

  const Engine& engine_;
  cudaStream_t stream_;
};

void checkApart(const void* input, uint64_t inputBytes, const void* output, uint64_t outputBytes,
                const char* names);

}  // namespace epccl::api
