#include "api/arguments.h"

#include <algorithm>
#include <array>

namespace epccl::api {

void checkRange(int64_t value, int64_t least, int64_t most, const char* name, const char* why) {
  if (value >= least && value <= most) return;
  fail(ncclInvalidArgument, "{} is {}; it must be from {} to {}{}", name, value, least, most,
       why != nullptr ? fmt::format(" ({})", why) : "");
}

void checkFlags(unsigned flags, unsigned allowed) {
  if ((flags & ~allowed) != 0) {
    fail(ncclInvalidArgument, "in->flags holds {:#x}, which this call does not take", flags & ~allowed);
  }
}

int typeBytes(const ncclDataType_t& type, const char* name) {
  // By value, because older NCCL headers lack the last two, ncclFloat8e4m3 and ncclFloat8e5m2.
  constexpr std::array kBytes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  const auto index = static_cast<uint32_t>(numberIn(type));
  if (index >= kBytes.size()) {
    fail(ncclInvalidArgument, "{} is {}, which is no ncclDataType_t", name, static_cast<int32_t>(index));
  }
  return kBytes[index];
}

int idTypeBytes(const ncclDataType_t& type, const char* name) {
  const int bytes = typeBytes(type, name);
  if (type != ncclInt32 && type != ncclInt64)
    fail(ncclInvalidArgument, "{} must be ncclInt32 or ncclInt64", name);
  return bytes;
}

bool isSummable(ncclDataType_t type) {
  return type == ncclBfloat16 || type == ncclFloat16 || type == ncclFloat32;
}

size_t knownBytes(const void* given, size_t ownBytes, const char* name) {
  constexpr size_t kLongestStruct = 4096;
  const size_t size = required(static_cast<const size_t*>(given), name);
  if (size < sizeof size || size > kLongestStruct || size % alignof(int) != 0) {
    fail(ncclInvalidArgument, "{}->size is {}; start the struct from its initialiser macro", name, size);
  }
  const auto* bytes = static_cast<const char*>(given);
  if (size > ownBytes && std::any_of(bytes + ownBytes, bytes + size, [](char byte) { return byte != 0; })) {
    fail(ncclInvalidArgument, "{}->size is {}, and it sets fields past the {} bytes that this epccl knows",
         name, size, ownBytes);
  }
  return std::min(size, ownBytes);
}

void checkAddress(const void* pointer, const char* name, size_t alignment) {
  if (pointer == nullptr) fail(ncclInvalidArgument, "{} is NULL", name);
  if ((reinterpret_cast<uintptr_t>(pointer) & (alignment - 1)) != 0) {
    fail(ncclInvalidArgument, "{} ({}) must be aligned to {} bytes", name, pointer, alignment);
  }
}

void Buffers::check(const void* pointer, const char* name, size_t alignment) const {
  checkAddress(pointer, name, alignment);
  try {
    engine_.checkPointer(pointer, name);
  } catch (const UnmappedError&) {
    // What cudaMallocAsync gives under capture is only an address until the graph runs.
    if (!engine_.isCapturing(stream_)) throw;
  }
}

void checkApart(const void* input, uint64_t inputBytes, const void* output, uint64_t outputBytes,
                const char* names) {
  const auto from = reinterpret_cast<uintptr_t>(input);
  const auto to = reinterpret_cast<uintptr_t>(output);
  if (inputBytes != 0 && outputBytes != 0 && (to - from < inputBytes || from - to < outputBytes)) {
    fail(ncclInvalidArgument, "{} overlap", names);
  }
}

}  // namespace epccl::api
