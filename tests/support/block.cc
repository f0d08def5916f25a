#include "support/block.h"

#include <algorithm>
#include <cstdio>

#include "reference/numbers.h"
#include "support/require.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace epccl::test {
namespace {

constexpr size_t kGuardBytes = 256;

std::string show(const std::byte* element, ncclDataType_t type) {
  const int bytes = reference::elementBytes(type);
  int64_t bits = 0;
  std::memcpy(&bits, element, bytes);
  char text[64];
  if (reference::isSummable(type)) {
    float value = 0;
    reference::toFloats(element, type, {&value, 1});
    std::snprintf(text, sizeof text, "%g (0x%lx)", value, bits);
  } else {
    std::snprintf(text, sizeof text, "%ld (0x%lx)", bytes == 4 ? static_cast<int32_t>(bits) : bits, bits);
  }
  const bool poison = std::count(element, element + bytes, std::byte{Block::kPoison}) == bytes;
  return join({text, poison ? " = untouched" : ""});
}

}  // namespace

void Buffer::set(int64_t index, const void* element) {
  if (bytes() == 0) return;
  REQUIRE(index >= 0 && index < rows_ * columns_);
  std::memcpy(image() + index * elementBytes_, element, elementBytes_);
}

std::string Buffer::complaint() const {
  std::string text;
  if (std::memcmp(image() - kGuardBytes, found() - kGuardBytes, kGuardBytes) != 0)
    text += " written before its start;";
  if (std::memcmp(image(rows_), found(rows_), kGuardBytes) != 0) text += " written past its end;";
  const ncclDataType_t unit = computed ? type_ : ncclUint8;
  const int64_t unitsInElement = computed ? 1 : static_cast<int64_t>(elementBytes_);
  const auto differenceIn = [&](int64_t row, int64_t rows) {
    return reference::compare(image(row), found(row), unit, rows * columns_ * unitsInElement);
  };
  if (const auto whole = differenceIn(0, rows_); whole.count != 0) {
    const int64_t first = whole.first / unitsInElement;
    const int64_t row = first / columns_;
    int64_t wrongRows = 0;
    std::string listed;
    for (int64_t other = row; other < rows_; ++other) {
      if (differenceIn(other, 1).count != 0 && ++wrongRows <= 8) listed += join({" ", other});
    }
    text +=
        join({" ", wrongRows, " wrong rows (from", listed, "); in row ", row, explain ? explain(row) : "",
              " ", differenceIn(row, 1).count, computed ? " elements" : " bytes", " differ, first at column ",
              first % columns_, ": expected ", show(image() + first * elementBytes_, type_), ", found ",
              show(found() + first * elementBytes_, type_)});
  }
  return text.empty() ? text : join({"\n  ", name_, " [", rows_, ", ", columns_, "]:", text});
}

Block::~Block() {
  if (mirrored_.memory == nullptr) return;
  fenceGuards(false);
  engine_.release(acquired_);
}

Buffer& Block::add(const char* name, ncclDataType_t type, int64_t rows, int64_t columns) {
  Buffer& buffer = buffers_.emplace_back();
  buffer.block_ = &mirrored_;
  buffer.name_ = name;
  buffer.type_ = type;
  buffer.elementBytes_ = reference::elementBytes(type);
  buffer.rows_ = rows;
  buffer.columns_ = columns;
  if (buffer.bytes() == 0) return buffer;
  buffer.offset_ = (bytes_ / kGuardBytes + 2) * kGuardBytes + misalignment_ * buffer.elementBytes_;
  bytes_ = buffer.offset_ + buffer.bytes() + kGuardBytes;
  return buffer;
}

void Block::reset() {
  if (mirrored_.memory == nullptr) {
    mirrored_ = acquired_ = engine_.acquire(bytes_);
    if (!place_.empty() && bytes_ <= place_.size()) mirrored_.memory = place_.data();
  }
  std::memset(mirrored_.image, kPoison, bytes_);
}

void Block::upload() {
  fenceGuards(false);
  engine_.copy(mirrored_.memory, mirrored_.image, bytes_);
  fenceGuards(true);
}

void Block::uploadInOrder(cudaStream_t stream) {
  fenceGuards(false);
  copyInOrder(mirrored_.memory, mirrored_.image, bytes_, stream);
}

void Block::download() {
  fenceGuards(false);
  engine_.copy(mirrored_.found, mirrored_.memory, bytes_);
}

void Block::verify(const char* call) const {
  std::string complaints;
  for (const Buffer& buffer : buffers_) {
    if (buffer.bytes() != 0) complaints += buffer.complaint();
  }
  if (!complaints.empty()) throw Failure(join({"after ", call, ":", complaints}));
}

void Block::checkGuards() {
  download();
  for (const Buffer& buffer : buffers_) std::memcpy(buffer.image(), buffer.found(), buffer.bytes());
  verify("a step");
}

void Block::poisonMemory() {
  fenceGuards(false);
  std::memset(mirrored_.found, kPoison, bytes_);
  engine_.copy(mirrored_.memory, mirrored_.found, bytes_);
}

// Lets AddressSanitizer catch reads of a guard too.
void Block::fenceGuards([[maybe_unused]] bool fenced) const {
#ifdef __SANITIZE_ADDRESS__
  for (const Buffer& buffer : buffers_) {
    if (buffer.bytes() == 0) continue;
    const auto mark = fenced ? __asan_poison_memory_region : __asan_unpoison_memory_region;
    mark(buffer.address<std::byte>() - kGuardBytes, kGuardBytes);
    mark(buffer.address<std::byte>() + buffer.bytes(), kGuardBytes);
  }
#endif
}

}  // namespace epccl::test
