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
  if (bytes.size() < sizeof value) fail(ncclRemoteError, "it sent a note that is too short");
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes.remove_prefix(sizeof value);
}

bool isWellFormed(const Opening& opening) {
  const StreamShape& shape = opening.shape;
  return static_cast<uint32_t>(shape.path) < kNetPaths && shape.fromRelays <= 1 &&
         shape.recordBytes <= kMaxRecordBytes && opening.boxes <= kMaxGroupRanks &&
         (opening.items == 0 || (shape.recordBytes != 0 && shape.depth != 0));
}

}  // namespace

uint32_t Note::boxWord(size_t index) const {
  uint32_t word = 0;
  std::memcpy(&word, boxes.data() + index * sizeof word, sizeof word);
  return word;
}

void writeNote(const Note& note, std::string& bytes) {
  bytes.clear();
  appendValue(bytes, note.kind);
  appendValue(bytes, note.step);
  note.kind == Note::kOpen ? appendValue(bytes, note.opening) : appendValue(bytes, note.count);
  bytes.append(note.boxes);
}

Note parseNote(std::string_view bytes) {
  Note note{};
  takeValue(bytes, note.kind);
  takeValue(bytes, note.step);
  if (note.kind < Note::kOpen || note.kind > Note::kCredit) {
    fail(ncclRemoteError, "it sent a note of unknown kind {}", uint32_t{note.kind});
  }
  note.kind == Note::kOpen ? takeValue(bytes, note.opening) : takeValue(bytes, note.count);
  if (!isWellFormed(note.opening) ||
      bytes.size() != note.opening.boxes * note.opening.boxWords() * sizeof(uint32_t)) {
    fail(ncclRemoteError, "it sent a malformed note of kind {}", uint32_t{note.kind});
  }
  note.boxes = bytes;
  return note;
}

}  // namespace epccl::proxy
