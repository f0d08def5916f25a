#include "proxy/control_message.h"

#include <cstring>

#include "base/error.h"
#include "protocol/tiling.h"

namespace epccl::proxy {
namespace {

template <class T>
void appendValue(std::string& bytes, const T& value) {
  static_assert(std::has_unique_object_representations_v<T>);
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class T>
void takeValue(std::string_view& bytes, T& value) {
  if (bytes.size() < sizeof value) fail(ncclRemoteError, "it sent a control message that is too short");
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes.remove_prefix(sizeof value);
}

bool isWellFormed(const StepStart& start) {
  const RingShape& shape = start.shape;
  return static_cast<uint32_t>(shape.path) < kNetPaths && shape.fromRelays <= 1 &&
         shape.recordBytes <= kMaxRecordBytes && start.boxes <= kMaxGroupRanks &&
         (start.items == 0 || (shape.recordBytes != 0 && shape.depth != 0));
}

}  // namespace

uint32_t ControlMessage::boxWord(size_t index) const {
  uint32_t word = 0;
  std::memcpy(&word, boxes.data() + index * sizeof word, sizeof word);
  return word;
}

void writeControl(const ControlMessage& message, std::string& bytes) {
  bytes.clear();
  appendValue(bytes, message.kind);
  appendValue(bytes, message.step);
  message.kind == ControlMessage::kStart ? appendValue(bytes, message.start)
                                         : appendValue(bytes, message.count);
  bytes.append(message.boxes);
}

ControlMessage parseControl(std::string_view bytes) {
  ControlMessage message{};
  takeValue(bytes, message.kind);
  takeValue(bytes, message.step);
  if (message.kind < ControlMessage::kStart || message.kind > ControlMessage::kCredit) {
    fail(ncclRemoteError, "it sent a control message of unknown kind {}", uint32_t{message.kind});
  }
  message.kind == ControlMessage::kStart ? takeValue(bytes, message.start) : takeValue(bytes, message.count);
  if (!isWellFormed(message.start) ||
      bytes.size() != message.start.boxes * message.start.boxWords() * sizeof(uint32_t)) {
    fail(ncclRemoteError, "it sent a malformed control message of kind {}", uint32_t{message.kind});
  }
  message.boxes = bytes;
  return message;
}

}  // namespace epccl::proxy
